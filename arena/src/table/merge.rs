//! Merging partitioned tables in parallel.
//!
//! Equal keys have equal hashes, so they meet in the same sub-table. A merge is thus sixteen jobs
//! that share nothing they write. This crate starts no thread: the host runs the jobs where it
//! likes, and each job's growth is charged to the scope that it runs in.

use std::iter::Peekable;

use memweir_tracker::MemoryError;

use super::{Bucket, Entry, HashTable, PartitionedHashTable};

/// One sub-table's share of a merge. [`IntMap::try_merge_jobs`](crate::IntMap::try_merge_jobs)
/// has an example.
#[must_use = "a job merges nothing until it is run"]
pub trait MergeJob {
    /// The most extra bytes that [`run`](Self::run) holds: what it needs if no keys are equal.
    fn bytes_to_add(&self) -> usize;

    /// Merges the sub-table. After a refusal, running it again goes on where it stopped, so no
    /// bucket is lost or combined twice.
    fn run(&mut self) -> Result<(), MemoryError>;
}

impl<B: Bucket> PartitionedHashTable<B> {
    /// Splits this table, and returns one job per sub-table that merges `sources` into it.
    ///
    /// A source's bucket is copied in if `same_key` finds no match for it, and is otherwise passed
    /// to `combine` with its match. The jobs are `Send` if the arguments can be shared.
    ///
    /// # Panics
    /// If a source has a different hasher.
    pub fn try_merge_jobs<'a>(
        &'a mut self,
        sources: impl IntoIterator<Item = &'a Self, IntoIter: Clone>,
        same_key: impl Fn(&B, &B) -> bool + Clone,
        combine: impl Fn(&mut B, &B) + Clone,
    ) -> Result<impl ExactSizeIterator<Item = impl MergeJob>, MemoryError> {
        let sources = sources.into_iter();
        assert!(
            sources.clone().all(|source| source.hasher() == self.hasher()),
            "tables with different hashers cannot merge by sub-table"
        );
        self.try_split()?;
        Ok(self.tables.iter_mut().enumerate().map(move |(index, target)| {
            let lens = sources.clone().map(|source| source.share_len(index));
            Job {
                target,
                pending: sources.clone().flat_map(move |source| source.share(index)).peekable(),
                pending_len: lens.clone().sum(),
                least_keys: lens.max().unwrap_or(0),
                same_key: same_key.clone(),
                combine: combine.clone(),
            }
        }))
    }

    /// The buckets that belong in sub-table `index`. A table that has not split is small, so each
    /// job can afford to scan all of it.
    fn share(&self, index: usize) -> impl Iterator<Item = &B> {
        self.tables[if self.is_split() { index } else { 0 }].iter().filter(move |bucket| {
            self.is_split() || Self::sub_table_of(bucket.hash(self.hasher())) == index
        })
    }

    fn share_len(&self, index: usize) -> usize {
        if self.is_split() { self.tables[index].len() } else { self.share(index).count() }
    }
}

struct Job<'a, B, I: Iterator, E, C> {
    target: &'a mut HashTable<B>,
    pending: Peekable<I>,
    pending_len: usize,
    /// The largest source's keys, which the result has at least.
    least_keys: usize,
    same_key: E,
    combine: C,
}

impl<'a, B, I, E, C> MergeJob for Job<'a, B, I, E, C>
where
    B: Bucket,
    I: Iterator<Item = &'a B>,
    E: Fn(&B, &B) -> bool,
    C: Fn(&mut B, &B),
{
    fn bytes_to_add(&self) -> usize {
        self.target.bytes_to_add(self.pending_len)
    }

    fn run(&mut self) -> Result<(), MemoryError> {
        // Buckets arrive in slot order, and would pile up in a table smaller than their own.
        self.target.try_reserve(self.least_keys.saturating_sub(self.target.len()))?;
        while let Some(&bucket) = self.pending.peek() {
            let hash = bucket.hash(self.target.hasher());
            match self.target.try_entry(hash, |found| (self.same_key)(found, bucket))? {
                Entry::Occupied(found) => (self.combine)(found, bucket),
                Entry::Vacant(slot) => _ = slot.insert(*bucket),
            }
            self.pending.next();
            self.pending_len -= 1;
        }
        Ok(())
    }
}
