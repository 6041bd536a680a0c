//! How many partitions there are, how large their blocks are, and which one a hash falls in.

/// The sizes of one operator instance's spill buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpillLayout {
    bits: u32,
    block_bytes: usize,
}

/// A read costs about as much processor time as copying this much, so larger blocks gain little.
const LARGEST_BLOCK_BYTES: usize = 256 << 10;
const SMALLEST_BLOCK_BYTES: usize = 4 << 10;
/// Blocks are smaller than this only when that is needed to reach eight partitions.
const PREFERRED_BLOCK_BYTES: usize = 32 << 10;
/// A partition and its open block, in a partitioner's lists.
const LIST_BYTES_PER_PARTITION: usize = 256;

impl SpillLayout {
    /// The limit on a record's offset in its block. A larger record has a block to itself.
    pub const MAX_OFFSET: usize = LARGEST_BLOCK_BYTES;

    /// The layout whose open blocks, one for each of at most `max_partitions`, fill `buffer_bytes`.
    ///
    /// Counts and sizes are powers of two. Blocks are from 4 KiB to 256 KiB.
    pub fn new(buffer_bytes: usize, max_partitions: usize) -> Self {
        let partitions =
            (buffer_bytes / PREFERRED_BLOCK_BYTES).max(8).min(max_partitions.clamp(1, 1 << 12));
        let bits = partitions.ilog2();
        let block_bytes = (buffer_bytes >> bits).clamp(SMALLEST_BLOCK_BYTES, LARGEST_BLOCK_BYTES);
        Self { bits, block_bytes: 1 << block_bytes.ilog2() }
    }

    /// A layout with about `partitions` that fits in this one's workspace.
    pub fn narrowed(self, partitions: usize) -> Self {
        let bits = partitions.clamp(1, self.partitions()).next_power_of_two().ilog2();
        let mut narrowed = Self { bits, block_bytes: LARGEST_BLOCK_BYTES };
        while narrowed.workspace_bytes() > self.workspace_bytes() {
            narrowed.block_bytes /= 2;
        }
        narrowed
    }

    /// How many partitions there are.
    pub fn partitions(self) -> usize {
        1 << self.bits
    }

    /// The size of a full block.
    pub fn block_bytes(self) -> usize {
        self.block_bytes
    }

    /// The most that is allocated between two reservations.
    pub(crate) fn step_bytes(self) -> usize {
        self.block_bytes * (self.partitions() / 8).clamp(1, 8)
    }

    /// How much may be on its way to disk before a writer waits.
    pub(crate) fn in_flight_bytes(self) -> usize {
        self.block_bytes * (self.partitions() / 4).clamp(3, 32)
    }

    /// What a [`Partitioner`](super::Partitioner) needs to go on once everything is spilled.
    pub fn workspace_bytes(self) -> usize {
        let list_bytes = self.block_bytes.max(self.partitions() * LIST_BYTES_PER_PARTITION);
        self.block_bytes * self.partitions()
            + self.in_flight_bytes()
            + self.step_bytes()
            + list_bytes
    }

    /// What a [`PartitionReader`](super::PartitionReader) is given to read ahead in.
    pub fn reader_bytes(self) -> usize {
        self.block_bytes * (self.partitions() / 8).clamp(4, 16)
    }

    /// The partition function at a depth of splitting. Each depth uses fresh bits.
    pub fn partitioning(self, depth: u32) -> Partitioning {
        // Odd multipliers that share no structure: the outputs of splitmix64.
        let mut multiplier = u64::from(depth + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        multiplier = (multiplier ^ (multiplier >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        multiplier = (multiplier ^ (multiplier >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Partitioning { multiplier: (multiplier ^ (multiplier >> 31)) | 1, shift: 32 - self.bits }
    }
}

/// Maps hashes to partitions. Both sides of a join use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partitioning {
    multiplier: u64,
    shift: u32,
}

impl Partitioning {
    /// The partition of `hash`. It depends on all 64 bits, so hash tables may use any of them.
    #[inline(always)]
    pub fn of(self, hash: u64) -> usize {
        (hash.wrapping_mul(self.multiplier) >> 32 >> self.shift) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_grow_before_blocks_do() {
        let sizes = |bytes, most| {
            let layout = SpillLayout::new(bytes, most);
            (layout.partitions(), layout.block_bytes() >> 10)
        };
        assert_eq!(sizes(0, 64), (8, 4));
        assert_eq!(sizes(256 << 10, 64), (8, 32));
        assert_eq!(sizes(3 << 20, 256), (64, 32));
        assert_eq!(sizes(8 << 20, 64), (64, 128));
        assert_eq!(sizes(usize::MAX, 64), (64, 256));
        assert_eq!(sizes(64 << 10, 1), (1, 64));
    }

    #[test]
    fn a_narrowed_layout_fits_the_workspace() {
        for layout in [0, 1 << 20, 1 << 30].map(|bytes| SpillLayout::new(bytes, 256)) {
            for partitions in [0, 1, 3, 16, 10_000] {
                let narrowed = layout.narrowed(partitions);
                assert!(narrowed.workspace_bytes() <= layout.workspace_bytes());
                assert!(narrowed.block_bytes() >= layout.block_bytes());
            }
        }
    }

    #[test]
    fn each_depth_splits_what_the_last_one_kept_together() {
        let layout = SpillLayout::new(0, 8);
        let mut rng = memweir_testing::seeded_rng();
        let mut hashes: Vec<u64> = (0..1 << 18).map(|_| rng.u64(..)).collect();
        for depth in 0..3 {
            let before = hashes.len();
            hashes.retain(|&hash| layout.partitioning(depth).of(hash) == 3);
            assert!((before / 10..before / 6).contains(&hashes.len()), "depth {depth}");
        }
    }
}
