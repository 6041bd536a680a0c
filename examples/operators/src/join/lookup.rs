//! Looks one batch of probe rows up in the tables of their partitions.

use std::ops::Range;

use arrow::buffer::NullBuffer;
use memweir::spill::Partitioning;

use super::keys::{Key, KeyValues, Keys, Routing};
use super::rank_index::{END, Link};
use super::table::JoinTable;

/// The prefetch distance, in rows.
pub(super) const STRIDE: usize = 32;

/// A probe row that may have a match in the table of its partition.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub(super) row: u32,
    pub(super) partition: u32,
    pub(super) link: Link,
}

impl Lookup {
    #[inline(always)]
    pub(super) fn new(row: usize, partition: usize) -> Self {
        Self { row: row as u32, partition: partition as u32, link: END }
    }
}

/// The table of each partition that is in memory.
pub(super) struct Tables<'a>(pub(super) Vec<Option<&'a JoinTable>>);

impl<'a> Tables<'a> {
    #[inline(always)]
    pub(super) fn of(&self, lookup: &Lookup) -> &'a JoinTable {
        self.0[lookup.partition as usize].expect("a row whose table is gone is deferred")
    }

    pub(super) fn resident(&self) -> impl Iterator<Item = &'a JoinTable> {
        self.0.iter().copied().flatten()
    }

    /// Sorts the `valid` rows into lookups, and rows whose partitions are on disk.
    #[inline(never)]
    pub(super) fn route(
        &self,
        (routing, partitioning): (Routing, Partitioning),
        keys: &Keys<'_>,
        valid: Option<&NullBuffer>,
    ) -> (Vec<Lookup>, Vec<u32>) {
        let mut lookups: Vec<Lookup> = match routing {
            Routing::Single => (0..keys.len()).map(|row| Lookup::new(row, 0)).collect(),
            _ => {
                let lookup = |(row, &hash)| Lookup::new(row, partitioning.of(hash));
                routing.hashes(keys).iter().enumerate().map(lookup).collect()
            }
        };
        if let Some(valid) = valid {
            valid.valid_indices().enumerate().for_each(|(at, row)| lookups[at] = lookups[row]);
            lookups.truncate(valid.len() - valid.null_count());
        }
        let deferred = self.defer(&mut lookups, 0);
        (lookups, deferred)
    }

    /// Takes the rows whose tables are gone out of the lookups from `first` on.
    pub(super) fn defer(&self, lookups: &mut Vec<Lookup>, first: usize) -> Vec<u32> {
        if self.0.iter().all(Option::is_some) {
            return Vec::new();
        }
        // Which of the two a row is cannot be predicted, so it is written to both and counted in one.
        let (mut deferred, mut kept) = (vec![0; lookups.len() - first], first);
        for at in first..lookups.len() {
            let lookup = lookups[at];
            (lookups[kept], deferred[at - kept]) = (lookup, lookup.row);
            kept += usize::from(self.0[lookup.partition as usize].is_some());
        }
        deferred.truncate(lookups.len() - kept);
        lookups.truncate(kept);
        deferred
    }

    /// Gives each lookup the link of its key, and drops those that have none.
    #[inline(never)]
    pub(super) fn find(&self, lookups: &mut Vec<Lookup>, keys: &Keys<'_>) {
        let is_ranked = |table: &JoinTable| table.is_empty() || table.index.as_ranked().is_some();
        match &keys.values {
            _ if lookups.is_empty() => {}
            KeyValues::Integers(values)
                if let [Some(JoinTable { index, rows, .. })] = self.0[..]
                    && let (Some(hashed), stored @ [_, ..]) =
                        (index.as_hashed(), rows.listed_keys()) =>
            {
                let hashes = keys.hashes();
                update_links(
                    lookups,
                    #[inline(always)]
                    |ahead| hashed.prefetch(hashes[ahead.row as usize]),
                    #[inline(always)]
                    |&Lookup { row, .. }| {
                        let key = values[row as usize];
                        let has_key = |link| stored[index.follow(link).0 as usize] == key;
                        hashed.find(hashes[row as usize], has_key).unwrap_or(END)
                    },
                );
            }
            KeyValues::Integers(values) if self.resident().all(is_ranked) => {
                let indexes: Vec<_> =
                    self.0.iter().map(|table| (*table)?.index.as_ranked()).collect();
                for lookup in lookups.iter_mut() {
                    let key = values[lookup.row as usize];
                    lookup.link = indexes[lookup.partition as usize].map_or(END, |it| it.find(key));
                }
                let rows = 0..lookups.len();
                let kept = keep_found(lookups, 0, rows);
                lookups.truncate(kept);
            }
            KeyValues::Integers(values) => self.find_by_hash(lookups, values, keys.hashes()),
            KeyValues::Bytes(values) => self.find_by_hash(lookups, values, keys.hashes()),
        }
    }

    fn find_by_hash<'k>(&self, lookups: &mut Vec<Lookup>, keys: &[impl Key<'k>], hashes: &[u64]) {
        let probed = |lookup: &Lookup| (hashes[lookup.row as usize], keys[lookup.row as usize]);
        update_links(
            lookups,
            #[inline(always)]
            |ahead| self.of(ahead).index.prefetch_bucket(hashes[ahead.row as usize]),
            #[inline(always)]
            |lookup| {
                let (hash, key) = probed(lookup);
                self.of(lookup).index.candidate(hash, key)
            },
        );
        update_links(
            lookups,
            #[inline(always)]
            |ahead| self.of(ahead).index.prefetch_link(&self.of(ahead).rows, ahead.link),
            #[inline(always)]
            |lookup| {
                let (JoinTable { index, rows, .. }, (hash, key)) =
                    (self.of(lookup), probed(lookup));
                index.confirm(rows, lookup.link, hash, key)
            },
        );
    }
}

/// Each stride prefetches what the next one reads, so cache misses overlap.
#[inline(always)]
fn update_links(
    lookups: &mut Vec<Lookup>,
    prefetch: impl Fn(&Lookup),
    update: impl Fn(&Lookup) -> Link,
) {
    let mut kept = 0;
    for start in (0..lookups.len()).step_by(STRIDE) {
        let end = lookups.len().min(start + STRIDE);
        for ahead in lookups[end..].iter().take(STRIDE) {
            prefetch(ahead);
        }
        for lookup in &mut lookups[start..end] {
            lookup.link = update(lookup);
        }
        kept = keep_found(lookups, kept, start..end);
    }
    lookups.truncate(kept);
}

/// Moves those of `rows` that have a link down to follow the first `kept`, and returns the new count.
#[inline(always)]
fn keep_found(lookups: &mut [Lookup], mut kept: usize, rows: Range<usize>) -> usize {
    if kept == rows.start
        && lookups[rows.clone()].iter().fold(true, |all, lookup| all & (lookup.link != END))
    {
        return rows.end;
    }
    for at in rows {
        lookups[kept] = lookups[at];
        kept += usize::from(lookups[at].link != END);
    }
    kept
}
