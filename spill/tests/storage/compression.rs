//! Which blocks are compressed, and that any of them comes back.

use std::task::{Context, Waker};

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

fn with(mode: Mode, compression: Compression) -> Fixture {
    Fixture::with(mode, SpillConfig { compression, ..plain() })
}

#[test]
fn by_default_blocks_are_compressed_only_after_a_wait_for_a_slow_disk() {
    let blocks = patterns(&mut seeded_rng(), 4, 256 * KIB);
    for (mode, is_slow) in [(Mode::IoUring, true), (Mode::Cached, false)] {
        let fixture = with(mode, Compression::default());
        fixture.faults.throttle(20_000_000);
        let (space, pause) = (fixture.space(), is_slow.then(|| fixture.faults.pause()));
        let mut stream = write(&space, &blocks).unwrap();
        let poll = space.poll_drain(&mut Context::from_waker(Waker::noop()), 0);
        assert_eq!((poll.is_pending(), fixture.store.used_bytes()), (is_slow, MIB as u64));
        drop(pause);
        block_on(space.drain(0)).unwrap();

        stream.concat(write(&space, &blocks).unwrap());
        assert_eq!(fixture.store.used_bytes() < 2 * MIB as u64, is_slow);
        assert_reads(stream.into_reader(&space, 2), &[&blocks[..], &blocks].concat());
    }
}

/// Writes `bytes` as one block, checks that it comes back, and returns its size on disk.
fn disk_bytes(fixture: &Fixture, bytes: &[u8], layout: RowLayout) -> usize {
    let (space, mut stream) = (fixture.space(), SpillStream::default());
    stream.append(&space, block(bytes).with_layout(layout)).unwrap();
    assert_reads(stream.into_reader(&space, 0), &[bytes.to_vec()]);
    space.stats().written_bytes as usize
}

#[test]
fn narrow_values_in_rows_of_fixed_width_take_little_more_than_their_range() {
    let (fixture, mut rng) = (with(Mode::Cached, Compression::Lz4), seeded_rng());
    let bytes: Vec<u8> = (0..24 * KIB).flat_map(|_| rng.u64(..1 << 16).to_le_bytes()).collect();
    let fixed_bytes = disk_bytes(&fixture, &bytes, RowLayout::new(Some(8), Some(16)));
    assert!(fixed_bytes <= bytes.len() / 4 + 8 * KIB, "{fixed_bytes}");
    assert!(disk_bytes(&fixture, &bytes, RowLayout::VARIABLE) > fixed_bytes * 3 / 2);
}

#[test]
fn any_mix_of_noise_and_runs_comes_back_at_any_width_and_length() {
    let (fixture, mut rng) = (with(Mode::Cached, Compression::Lz4), seeded_rng());
    let widths = [1, 2, 7, 8, 9, 33, 255, 506, 508].into_iter().cycle();
    for (round, width) in widths.enumerate().take(45) {
        let len = match round / 9 {
            0 if width == 506 => MIB,
            0 | 1 => 32 * KIB + rng.usize(..10 * width),
            _ => rng.usize(1..150 * KIB),
        };
        let mut bytes = noise(&mut rng, len);
        for _ in 0..rng.usize(..4) + usize::from(round < 18) {
            let start = rng.usize(..len);
            bytes[start..len.min(start + rng.usize(..60 * KIB))].fill(rng.u8(..));
        }
        let layout = RowLayout::new(Some(width / 2), Some(width - width / 2));
        assert!(disk_bytes(&fixture, &bytes, layout) <= len.next_multiple_of(4 * KIB));
    }
}
