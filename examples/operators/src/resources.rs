//! How many drivers a plan has, and the sizes that follow from its memory.

use memweir::containers::KeyHasher;
use memweir::spill::{Partition, Sorter, SpillLayout};

use crate::rows::Encoded;

/// What a plan may expect to have. It sizes batches and spill buffers, and so the plan's minimum.
/// It is no limit: operators take more while their task can get it, and spill when it cannot.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    drivers: usize,
    driver_bytes: usize,
    most_batch_rows: usize,
    least_batch_bytes: usize,
    hasher: KeyHasher,
    /// Tests clear most bits of this, to make keys collide.
    pub(crate) hash_mask: u64,
}

impl Resources {
    /// Each pipeline runs on `drivers` drivers, which share about `memory_bytes`.
    pub fn new(drivers: usize, memory_bytes: usize) -> Self {
        let drivers = drivers.max(1);
        Self {
            drivers,
            driver_bytes: memory_bytes / drivers,
            most_batch_rows: usize::MAX,
            least_batch_bytes: 0,
            hasher: KeyHasher::default(),
            hash_mask: u64::MAX,
        }
    }

    /// No batch has more than `rows` rows. Memory may make them smaller still.
    pub fn with_batch_rows(self, rows: usize) -> Self {
        Self { most_batch_rows: rows.max(1), ..self }
    }

    /// Batches shrink later than spill buffers do. It is for long plans, which get little memory for
    /// each operator, and pay for each batch many times.
    pub fn with_large_batches(self) -> Self {
        Self { least_batch_bytes: (self.driver_bytes / 16).min(128 << 10), ..self }
    }

    /// One driver's part of these.
    pub fn of_one_driver(self) -> Self {
        Self { drivers: 1, ..self }
    }

    /// How many drivers run a pipeline whose rows have no order.
    pub fn drivers(&self) -> usize {
        self.drivers
    }

    /// What all drivers share.
    pub fn memory_bytes(&self) -> usize {
        self.driver_bytes * self.drivers
    }

    pub(crate) fn driver_bytes(&self) -> usize {
        self.driver_bytes
    }

    /// The most data in a batch. The largest size leaves room for a few in a core's own cache.
    pub(crate) fn batch_bytes(&self) -> usize {
        1 << (self.driver_bytes / 64).max(self.least_batch_bytes).clamp(8 << 10, 256 << 10).ilog2()
    }

    pub(crate) fn batch_rows(&self) -> usize {
        (self.batch_bytes() / 64).min(self.most_batch_rows)
    }

    /// What an operator needs to encode and hash one batch, and to build one.
    pub(crate) fn scratch_bytes(&self) -> usize {
        4 * self.batch_bytes()
    }

    /// The largest runtime filter. It is a power of two.
    pub(crate) fn runtime_filter_bytes(&self) -> usize {
        1 << (self.memory_bytes() / 8).clamp(4 << 10, 16 << 20).ilog2()
    }

    /// The layout whose open blocks take one part in `share` of a driver's memory.
    pub(crate) fn layout(&self, share: usize, max_partitions: usize) -> SpillLayout {
        SpillLayout::new(self.driver_bytes / share, max_partitions)
    }

    /// Buffers that are held and not used cost a join partitions in memory, so it takes blocks of
    /// over 64 KiB only where memory is plentiful.
    pub(crate) fn join_layout(&self) -> SpillLayout {
        SpillLayout::new((self.driver_bytes / 8).min((self.driver_bytes / 64).max(4 << 20)), 64)
    }

    /// The layout of a single sequence of blocks.
    pub(crate) fn sequence_layout(&self) -> SpillLayout {
        self.layout(256, 1)
    }

    /// How long a sorted run may get: a driver's share, or what its minimum holds.
    pub(crate) fn run_bytes(&self, share: usize, layout: SpillLayout) -> usize {
        (self.driver_bytes / share).max(Sorter::minimum_bytes(layout) / 2)
    }

    #[inline(always)]
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_bytes(key) & self.hash_mask
    }

    /// The hash of each row.
    pub(crate) fn hashes(&self, keys: &Encoded) -> Vec<u64> {
        // With its length known, a hash is two loads and two multiplications.
        fn of_width<const WIDTH: usize>(resources: Resources, keys: &[u8]) -> Vec<u64> {
            keys.as_chunks::<WIDTH>().0.iter().map(|key| resources.hash(key)).collect()
        }
        match keys.as_fixed() {
            Some((4, keys)) => of_width::<4>(*self, keys),
            Some((8, keys)) => of_width::<8>(*self, keys),
            Some((16, keys)) => of_width::<16>(*self, keys),
            _ => self.hash_each(keys.len(), |row| keys.get(row)),
        }
    }

    #[inline(never)]
    pub(crate) fn hash_each<'k>(self, rows: usize, key_at: impl Fn(usize) -> &'k [u8]) -> Vec<u64> {
        (0..rows).map(|row| self.hash(key_at(row))).collect()
    }
}

/// The layout in which a partition of `layout` is split into about `parts`. Its blocks are at most
/// twice as large, so that two of them still fit in what is held for a reader.
pub(crate) fn split_layout(layout: SpillLayout, parts: usize) -> SpillLayout {
    let narrowed = layout.narrowed(parts.max(4));
    let block_bytes = narrowed.block_bytes().min(2 * layout.block_bytes());
    SpillLayout::new(narrowed.partitions() * block_bytes, narrowed.partitions())
}

/// The longest row of `partition` if it outgrew the blocks of `layout` and its splits, or else zero.
pub(crate) fn huge_row_bytes(partition: &Partition, layout: SpillLayout) -> usize {
    Some(partition.largest_block_bytes())
        .filter(|&bytes| bytes > 2 * layout.block_bytes())
        .unwrap_or(0)
}
