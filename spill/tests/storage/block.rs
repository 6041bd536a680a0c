//! The buffer on its own.

use memweir_spill::Block;
use memweir_testing::seeded_rng;
use memweir_tracker::MemoryError;

use crate::support::*;

#[test]
fn parts_of_every_short_length_are_copied_exactly() {
    let source = noise(&mut seeded_rng(), 256);
    let mut block = Block::try_with_capacity(1).unwrap();
    for first in 0..=130 {
        for second in 0..=70 {
            let parts = [&source[1..][..first], &source[140..][..second], b"end"];
            block.clear();
            assert!(block.append(parts));
            assert_eq!(*block, *parts.concat());
        }
    }
}

#[test]
fn an_append_that_does_not_fit_changes_nothing() {
    let mut block = Block::try_with_capacity(4 * KIB).unwrap();
    assert!(block.append([&[7; 4090]]));
    assert!(!block.append([b"abc", b"defg"]));
    assert_eq!((block.len(), block.remaining()), (4090, 6));
    assert!(block.append([b"abc", b"def"]));
    assert!(block.ends_with(b"\x07abcdef") && block.remaining() == 0);
}

#[test]
fn capacity_is_aligned_and_equals_the_footprint() {
    for (bytes, capacity) in [(0, 0), (1, 4096), (4097, 8192), (40_000, 65536), (65536, 65536)] {
        let block = Block::try_with_capacity(bytes).unwrap();
        assert_eq!((block.capacity(), Block::footprint(bytes)), (capacity, capacity));
        assert!(block.is_empty() && block.as_ptr().addr().is_multiple_of(4096));
    }
}

#[test]
fn the_default_block_takes_only_empty_parts() {
    let mut block = Block::default();
    assert!(block.append([b""]));
    assert!(!block.append([b"x"]));
}

#[test]
fn truncating_never_lengthens() {
    let mut block = block(b"abcdef");
    block[0] = b'A';
    block.truncate(3);
    block.truncate(100);
    assert_eq!(*block, *b"Abc");
}

#[test]
fn absurd_sizes_are_errors() {
    for bytes in [usize::MAX, isize::MAX as usize] {
        assert!(matches!(Block::try_with_capacity(bytes), Err(MemoryError::CapacityOverflow)));
    }
    assert_eq!(Block::footprint(usize::MAX), usize::MAX);
}
