//! One array of buckets, and how it is probed and grown.
//!
//! The table knows nothing of keys. Callers pass a hash and a test for their key, and a bucket
//! gives its own hash back when the table grows. Growing builds a new array beside the old one,
//! so a refusal leaves the table as it was.

use std::hint::select_unpredictable;
use std::{fmt, iter, mem};

use bytemuck::Zeroable;
use memweir_alloc::prefetch;
use memweir_tracker::MemoryError;

use super::peak::GrowthStep;
use super::slots::Slots;
use crate::{KeyHasher, growth};

/// What a [`HashTable`] stores in each slot.
pub trait Bucket: Copy + Zeroable {
    /// Whether the slot is unused. It must be true for the zeroed bucket, and false for every
    /// bucket that is inserted, for as long as it is in the table.
    fn is_vacant(&self) -> bool;

    /// The hash that this bucket was inserted with. `hasher` is the table's, for buckets that
    /// hash their key again rather than store the hash.
    fn hash(&self, hasher: &KeyHasher) -> u64;
}

/// An open-addressing table over any [`Bucket`].
///
/// [`IntMap`](crate::IntMap) and [`BytesMap`](crate::BytesMap) cover the usual keys.
/// Use this to choose the bucket's layout yourself.
///
/// ```
/// use std::hash::BuildHasher;
/// use memweir_arena::{Bucket, Entry, HashTable, KeyHasher};
///
/// #[derive(Clone, Copy, bytemuck::Zeroable)]
/// struct Count {
///     key: u32,
///     rows: u32,
/// }
///
/// impl Bucket for Count {
///     fn is_vacant(&self) -> bool {
///         self.rows == 0
///     }
///     fn hash(&self, hasher: &KeyHasher) -> u64 {
///         hasher.hash_one(self.key)
///     }
/// }
///
/// let mut table = HashTable::<Count>::new();
/// for key in [7_u32, 0, 7] {
///     match table.try_entry(table.hasher().hash_one(key), |count| count.key == key)? {
///         Entry::Occupied(count) => count.rows += 1,
///         Entry::Vacant(slot) => _ = slot.insert(Count { key, rows: 1 }),
///     }
/// }
/// assert_eq!(table.iter().map(|count| count.rows).max(), Some(2));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct HashTable<B> {
    /// Empty, or a power of two in length with at least one slot vacant.
    slots: Slots<B>,
    len: usize,
    capacity: usize,
    /// A bucket's size for the growth rules. In a sub-table it is multiplied by their number.
    weight_bytes: usize,
    hasher: KeyHasher,
}

/// The slot for a key: the bucket that has it, or the place for a new one.
#[derive(Debug)]
pub enum Entry<'a, B> {
    /// The key is present. Changes to the bucket must keep its key and hash.
    Occupied(&'a mut B),
    /// The key is absent, and the table has room for it.
    Vacant(VacantEntry<'a, B>),
}

/// The place for a new bucket. Dropping it inserts nothing.
#[derive(Debug)]
pub struct VacantEntry<'a, B> {
    slot: &'a mut B,
    len: &'a mut usize,
}

impl<'a, B: Bucket> VacantEntry<'a, B> {
    /// Stores `bucket`, whose hash must be the one that was looked up.
    #[inline]
    pub fn insert(self, bucket: B) -> &'a mut B {
        debug_assert!(!bucket.is_vacant(), "inserted a vacant bucket");
        *self.slot = bucket;
        *self.len += 1;
        self.slot
    }
}

impl<B: Bucket> HashTable<B> {
    /// An empty table with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty table with the given hasher. It allocates nothing.
    pub const fn with_hasher(hasher: KeyHasher) -> Self {
        Self::one_of(1, hasher)
    }

    /// An empty table that grows as one of `tables` equal parts of a larger one.
    pub(super) const fn one_of(tables: usize, hasher: KeyHasher) -> Self {
        const { assert!(size_of::<B>() > 0, "a bucket needs a byte to tell that it is vacant") };
        let weight_bytes = tables * size_of::<B>();
        Self { slots: Slots::empty(), len: 0, capacity: 0, weight_bytes, hasher }
    }

    /// The smallest table that holds `keys` without growing, with the process's hasher.
    pub fn try_with_capacity(keys: usize) -> Result<Self, MemoryError> {
        let mut table = Self::new();
        table.try_grow_to(growth::presized_table_buckets(keys, size_of::<B>()))?;
        Ok(table)
    }

    /// The bytes that [`try_with_capacity`](Self::try_with_capacity) allocates.
    pub fn bytes_for(keys: usize) -> usize {
        growth::presized_table_buckets(keys, size_of::<B>())
            .map_or(usize::MAX, Slots::<B>::bytes_for)
    }

    /// The hasher that is passed to [`Bucket::hash`].
    #[inline]
    pub fn hasher(&self) -> &KeyHasher {
        &self.hasher
    }

    /// The number of keys.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no keys.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The keys that fit without growing.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes that the table is charged for.
    pub fn allocated_bytes(&self) -> usize {
        Slots::<B>::bytes_for(self.slots.len())
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `keys` new keys
    /// are added: the last array, and the one that it replaces.
    pub fn bytes_to_add(&self, keys: usize) -> usize {
        if self.buckets_to_add(keys).is_none() {
            return usize::MAX;
        }
        self.growth_steps(keys).last().map_or(0, |step| step.peak_bytes())
    }

    /// Makes room for `keys` new keys, in one step.
    pub fn try_reserve(&mut self, keys: usize) -> Result<(), MemoryError> {
        self.try_grow_to(self.buckets_to_add(keys))
    }

    /// Starts loading the slot where a lookup of `hash` begins.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.slots.as_ptr().wrapping_add(self.wrap(hash as usize)).cast());
    }

    /// The bucket with this hash for which `eq` is true. `eq` also sees buckets of other hashes.
    #[inline]
    pub fn find(&self, hash: u64, eq: impl FnMut(&B) -> bool) -> Option<&B> {
        self.probe(hash, eq).ok().map(|slot| &self.slots[slot])
    }

    /// Like [`find`](Self::find). Changes to the bucket must keep its key and hash.
    #[inline]
    pub fn find_mut(&mut self, hash: u64, eq: impl FnMut(&B) -> bool) -> Option<&mut B> {
        self.probe(hash, eq).ok().map(|slot| &mut self.slots[slot])
    }

    /// Finds a key or the place for it. The table grows only if the key is absent.
    #[inline]
    pub fn try_entry(
        &mut self,
        hash: u64,
        eq: impl FnMut(&B) -> bool,
    ) -> Result<Entry<'_, B>, MemoryError> {
        Ok(match self.probe(hash, eq) {
            Ok(slot) => self.occupied(slot),
            Err(slot) if !self.is_full() => self.vacant(slot),
            Err(_) => {
                self.try_reserve(1)?;
                self.vacant(self.vacant_slot(hash))
            }
        })
    }

    /// The buckets in use, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &B> + Clone {
        // Half the slots are vacant, at random, so a branch on each would often be mispredicted.
        self.slots.chunks(u64::BITS as usize).flat_map(|slots| {
            let mut in_use =
                slots.iter().rfold(0, |bits, slot| bits << 1 | u64::from(!slot.is_vacant()));
            iter::from_fn(move || {
                let bucket = slots.get(in_use.trailing_zeros() as usize)?;
                in_use &= in_use - 1;
                Some(bucket)
            })
        })
    }

    /// Like [`iter`](Self::iter). Changes to a bucket must keep its key and hash.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut B> {
        self.slots.iter_mut().filter(|bucket| !bucket.is_vacant())
    }

    /// Removes every key and keeps the capacity.
    pub fn clear(&mut self) {
        if mem::take(&mut self.len) > 0 {
            bytemuck::fill_zeroes(&mut self.slots);
        }
    }

    /// Wraps `slot` around the array. If that is empty, the result is out of bounds.
    #[inline(always)]
    fn wrap(&self, slot: usize) -> usize {
        slot & self.slots.len().wrapping_sub(1)
    }

    /// The slot that has the key, or else the vacant one that ended the search.
    #[inline(always)]
    pub(super) fn probe(&self, hash: u64, mut eq: impl FnMut(&B) -> bool) -> Result<usize, usize> {
        let mut slot = self.wrap(hash as usize);
        loop {
            match self.slots.get(slot) {
                Some(bucket) if !bucket.is_vacant() => {
                    if eq(bucket) {
                        return Ok(slot);
                    }
                }
                _ => return Err(slot),
            }
            slot = self.wrap(slot + 1);
        }
    }

    /// The slot where a lookup of `hash` begins, vacant or not.
    #[inline(always)]
    pub(super) fn first_slot(&self, hash: u64) -> Option<&B> {
        self.slots.get(self.wrap(hash as usize))
    }

    /// The slot where a lookup of `hash` begins, if it matches or can take a new key. A vacant
    /// slot is counted as used, so the caller must fill it.
    #[inline(always)]
    pub(super) fn claim(&mut self, hash: u64, is_match: impl FnOnce(&B) -> bool) -> Option<&mut B> {
        let slot = self.wrap(hash as usize);
        let bucket = self.slots.get_mut(slot)?;
        let is_new = bucket.is_vacant();
        let len = self.len + usize::from(is_new);
        // One predictable branch replaces a branch on whether the key is new. If the slot holds
        // another key, `len` is at least 1 and is compared with 0, so the claim fails.
        if len > select_unpredictable(is_new | is_match(bucket), self.capacity, 0) {
            return None;
        }
        self.len = len;
        Some(bucket)
    }

    /// The first two slots of a lookup of `hash`, vacant or not. Most keys are in one of them.
    #[inline(always)]
    pub(crate) fn first_slots(&self, hash: u64) -> Option<[&B; 2]> {
        let slot = self.wrap(hash as usize);
        Some([self.slots.get(slot)?, self.slots.get(self.wrap(slot + 1))?])
    }

    #[inline]
    pub(super) fn vacant_slot(&self, hash: u64) -> usize {
        let (Ok(slot) | Err(slot)) = self.probe(hash, |_| false);
        slot
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    #[inline(always)]
    pub(super) fn occupied(&mut self, slot: usize) -> Entry<'_, B> {
        Entry::Occupied(&mut self.slots[slot])
    }

    #[inline(always)]
    pub(super) fn vacant(&mut self, slot: usize) -> Entry<'_, B> {
        Entry::Vacant(VacantEntry { slot: &mut self.slots[slot], len: &mut self.len })
    }

    /// Adds a bucket whose key is absent to a table that has room.
    #[inline]
    pub(super) fn place(&mut self, hash: u64, bucket: B) {
        let slot = self.vacant_slot(hash);
        self.slots[slot] = bucket;
        self.len += 1;
    }

    /// The buckets that the table has once `keys` more are in it.
    pub(super) fn buckets_to_add(&self, keys: usize) -> Option<usize> {
        let keys = self.len.checked_add(keys)?;
        growth::grown_table_buckets(self.slots.len(), keys, self.weight_bytes)
    }

    /// The steps by which the table grows while `keys` more are inserted one by one.
    pub(super) fn growth_steps(&self, keys: usize) -> impl Iterator<Item = GrowthStep> {
        let mut buckets = self.slots.len();
        iter::from_fn(move || {
            let room = growth::table_capacity(buckets, self.weight_bytes) - self.len;
            if keys <= room {
                return None;
            }
            let old_bytes = Slots::<B>::bytes_for(buckets);
            buckets = growth::next_table_buckets(buckets, self.weight_bytes)?;
            let added_bytes = Slots::<B>::bytes_for(buckets) - size_of_val(&*self.slots);
            Some(GrowthStep { keys: room + 1, added_bytes, old_bytes })
        })
    }

    #[cold]
    #[inline(never)]
    fn try_grow_to(&mut self, buckets: Option<usize>) -> Result<(), MemoryError> {
        let buckets = buckets.ok_or(MemoryError::CapacityOverflow)?;
        if buckets <= self.slots.len() {
            return Ok(());
        }
        let capacity = growth::table_capacity(buckets, self.weight_bytes);
        let mut grown = Self { slots: Slots::try_zeroed(buckets)?, len: 0, capacity, ..*self };
        // In slot order, the writes form two or four ascending streams and need no prefetch.
        self.iter().for_each(|bucket| grown.place(bucket.hash(&self.hasher), *bucket));
        *self = grown;
        Ok(())
    }
}

impl<B: Bucket> Default for HashTable<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> fmt::Debug for HashTable<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HashTable")
            .field("len", &self.len)
            .field("buckets", &self.slots.len())
            .finish_non_exhaustive()
    }
}
