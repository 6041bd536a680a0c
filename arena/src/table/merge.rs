//! Merging partitioned tables in parallel, by sub-table.
//!
//! Equal keys have equal hashes, so they are in the same sub-table of every source. Sixteen merges,
//! each of one sub-table into a target of its own, thus share nothing that they write, and their
//! results have no key in common. This crate starts no thread: the host runs them where it likes.

use memweir_tracker::MemoryError;

use super::{Bucket, Entry, PartitionedHashTable};

impl<B: Bucket> PartitionedHashTable<B> {
    /// The buckets that belong to sub-table `index`. Before the split, this scans the whole table.
    pub fn sub_table(&self, index: usize) -> impl Iterator<Item = &B> + Clone {
        self.tables[index & self.table_mask].iter().filter(move |bucket| {
            self.is_split() || Self::sub_table_of(bucket.hash(self.hasher())) == index
        })
    }

    /// Calls `merge` with each bucket of `source`'s [`sub_table`](Self::sub_table) `index`, in that
    /// order, and the entry for its key in this table. `same_key` gets this table's bucket first.
    ///
    /// The table grows first, as if all those keys were new, so a refused growth merges nothing.
    /// An error from `merge` ends the call, and keeps the buckets merged so far.
    ///
    /// # Panics
    /// If `source` has a different hasher, or `index` is not below [`SUB_TABLES`](super::SUB_TABLES).
    pub fn try_merge_sub_table(
        &mut self,
        source: &Self,
        index: usize,
        same_key: impl Fn(&B, &B) -> bool,
        mut merge: impl FnMut(Entry<'_, B>, &B) -> Result<(), MemoryError>,
    ) -> Result<(), MemoryError> {
        assert!(source.hasher() == self.hasher(), "tables with different hashers cannot merge");
        assert!(index < self.tables.len(), "there is no sub-table {index}");
        let keys = source.sub_table(index).count();
        if !self.is_split() && !self.stays_whole(keys) {
            self.try_split()?;
        }
        // Buckets arrive in slot order, and would form long probe runs in a table that is too small.
        let target = &mut self.tables[index & self.table_mask];
        target.try_reserve(keys)?;
        source.sub_table(index).try_for_each(|theirs| {
            let hash = theirs.hash(source.hasher());
            merge(target.try_entry(hash, |ours| same_key(ours, theirs))?, theirs)
        })
    }
}
