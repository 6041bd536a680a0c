//! Finds the build rows of a key.
//!
//! A key has a *link*. For a unique key that is its row. The rows of any other lie together in one
//! list, from the last to the first, and the link points into it.

use memweir::MemoryError;
use memweir::containers::{HashIndex, RowChains, prefetch};

use super::bound::BoundJoin;
use super::build_rows::BuildRows;
use super::keys::Key;
use super::rank_index::{END, Link, RankIndex};
use super::side::NULL_KEY;

/// Set in a link that points into the list, and in an entry of the list that is not its key's last.
const LISTED: u32 = 1 << 31;

/// Rows hashed, and their buckets prefetched, before any of them is inserted.
const INSERT_BATCH: usize = 64;

pub(super) struct Index {
    links: Links,
    duplicates: Vec<u32>,
}

enum Links {
    Hashed(HashIndex),
    Ranked(RankIndex),
}

/// The duplicates while an index is built.
struct Chains {
    chains: RowChains,
    /// Zero if one row for each key is enough.
    most_rows: usize,
    prepended: usize,
}

impl Chains {
    #[inline(always)]
    fn prepend(&mut self, row: u32, head: &mut Link) -> Result<(), MemoryError> {
        if self.most_rows > 0 {
            if self.prepended == 0 {
                // Reserved in one piece at the first duplicate, so that it never doubles.
                self.chains.try_reserve(self.most_rows)?;
            }
            self.prepended += 1;
            *head = self.chains.try_prepend(row, *head)?;
        }
        Ok(())
    }

    /// Copies the chains to one list, and points their `heads` into it.
    fn pack<'a>(self, heads: impl Iterator<Item = &'a mut Link>) -> Vec<u32> {
        let mut list = Vec::with_capacity(self.most_rows.min(2 * self.prepended));
        if self.prepended > 0 {
            for head in heads.filter(|head| self.chains.follow(**head).1 != END) {
                let mut link = std::mem::replace(head, LISTED | list.len() as u32);
                while link != END {
                    let row;
                    (row, link) = self.chains.follow(link);
                    list.push(if link == END { row } else { LISTED | row });
                }
            }
        }
        list
    }
}

impl Index {
    /// The most that building one takes.
    pub(super) fn bytes_for(join: &BoundJoin, rows: usize) -> usize {
        let duplicate_bytes =
            if join.visits_pairs() { RowChains::bytes_for(rows) + 5 * rows } else { 0 };
        HashIndex::bytes_for(rows) + duplicate_bytes + 64 * INSERT_BATCH
    }

    /// It may take `spare_bytes` more than [`bytes_for`](Self::bytes_for) to avoid hashing.
    pub(super) fn build(
        join: &BoundJoin,
        rows: &BuildRows,
        spare_bytes: usize,
    ) -> Result<Self, MemoryError> {
        let has_flags = join.join_type.flags_build_matches();
        let entries = || {
            let keyed = rows.iter().filter(|(_, record)| !has_flags || record.value[0] != NULL_KEY);
            keyed.map(|(row, record)| (row, record.key))
        };
        let most_rows = if join.visits_pairs() { rows.count } else { 0 };
        let mut chains = Chains { chains: RowChains::default(), most_rows, prepended: 0 };
        if !join.build.has_integer_keys() {
            return Self::hashed::<&[u8]>(join, rows, entries(), chains);
        }
        let keys = || entries().map(|(_, key)| i64::read(key));
        let most_bytes = HashIndex::bytes_for(rows.count) + spare_bytes;
        let Some(mut index) = RankIndex::of(keys, rows.count, most_bytes)? else {
            return Self::hashed::<i64>(join, rows, entries(), chains);
        };
        for (row, key) in entries() {
            match index.link_mut(i64::read(key)) {
                link @ &mut END => *link = row,
                head => chains.prepend(row, head)?,
            }
        }
        let duplicates = chains.pack(index.links_mut().iter_mut());
        Ok(Self { links: Links::Ranked(index), duplicates })
    }

    fn hashed<'a, K: Key<'a>>(
        join: &BoundJoin,
        rows: &BuildRows,
        mut entries: impl Iterator<Item = (u32, &'a [u8])>,
        mut chains: Chains,
    ) -> Result<Self, MemoryError> {
        let mut index = HashIndex::try_with_capacity(rows.count)?;
        let mut pending = Vec::with_capacity(INSERT_BATCH);
        loop {
            pending.extend(entries.by_ref().take(INSERT_BATCH).map(|(row, stored)| {
                let key = K::read(stored);
                let hash = key.hash(&join.resources);
                index.prefetch(hash);
                (hash, row, key)
            }));
            if pending.is_empty() {
                let duplicates = chains.pack(index.values_mut());
                return Ok(Self { links: Links::Hashed(index), duplicates });
            }
            for (hash, row, key) in pending.drain(..) {
                let has_key =
                    |link| key.is_stored_as(rows.record(chains.chains.follow(link).0).key);
                if let Some(head) = index.try_find_or_insert(hash, has_key, row)? {
                    chains.prepend(row, head)?;
                }
            }
        }
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        let link_bytes = match &self.links {
            Links::Hashed(index) => index.allocated_bytes(),
            Links::Ranked(index) => index.allocated_bytes(),
        };
        link_bytes + 4 * self.duplicates.capacity()
    }

    pub(super) fn has_duplicates(&self) -> bool {
        !self.duplicates.is_empty()
    }

    #[inline(always)]
    pub(super) fn as_ranked(&self) -> Option<&RankIndex> {
        if let Links::Ranked(index) = &self.links { Some(index) } else { None }
    }

    #[inline(always)]
    pub(super) fn as_hashed(&self) -> Option<&HashIndex> {
        if let Links::Hashed(index) = &self.links { Some(index) } else { None }
    }

    #[inline(always)]
    pub(super) fn prefetch_bucket(&self, hash: u64) {
        if let Links::Hashed(index) = &self.links {
            index.prefetch(hash);
        }
    }

    /// A link that is nearly always that of `key`, or [`END`] if it has none.
    #[inline(always)]
    pub(super) fn candidate<'a>(&self, hash: u64, key: impl Key<'a>) -> Link {
        match &self.links {
            Links::Hashed(index) => index.find(hash, |_| true).unwrap_or(END),
            Links::Ranked(index) => key.as_integer().map_or(END, |key| index.find(key)),
        }
    }

    /// The link of `key`, given that it has a [`candidate`](Self::candidate).
    #[inline(always)]
    pub(super) fn confirm<'a>(
        &self,
        rows: &BuildRows,
        candidate: Link,
        hash: u64,
        key: impl Key<'a>,
    ) -> Link {
        #[cold]
        fn search(index: &HashIndex, hash: u64, has_key: impl Fn(Link) -> bool) -> Link {
            index.find(hash, has_key).unwrap_or(END)
        }
        match &self.links {
            Links::Hashed(index) if !self.has_key(rows, candidate, key) => {
                search(index, hash, |link| self.has_key(rows, link, key))
            }
            _ => candidate,
        }
    }

    #[inline(always)]
    fn has_key<'a>(&self, rows: &BuildRows, link: Link, key: impl Key<'a>) -> bool {
        key.is_stored_as(rows.record(self.follow(link).0).key)
    }

    /// The row that a link stands for, and the link after it. A key's rows come in falling order.
    #[inline(always)]
    pub(super) fn follow(&self, link: Link) -> (u32, Link) {
        let Some(at) = link.checked_sub(LISTED) else { return (link, END) };
        let entry = self.duplicates[at as usize];
        (entry & !LISTED, if entry & LISTED == 0 { END } else { link + 1 })
    }

    /// Starts to load what `link` leads to.
    #[inline(always)]
    pub(super) fn prefetch_link(&self, rows: &BuildRows, link: Link) {
        match link.checked_sub(LISTED) {
            Some(at) => prefetch(self.duplicates.as_ptr().wrapping_add(at as usize).cast()),
            None => rows.prefetch(link),
        }
    }
}
