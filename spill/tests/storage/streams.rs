//! Streams and readers when nothing fails.

use std::os::unix::fs::MetadataExt;
use std::task::{Context, Poll};
use std::{fs, thread};

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

#[test]
fn handles_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(SpillStore, SpillQuota, SpillSpace, SpillStream, SpillReader, Block, SpillError)>(
    );

    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 3, 100));
    let reader = write(&space, &blocks).unwrap().into_reader(&space, 1);
    // The reader alone keeps the store running.
    drop((fixture.store, space));
    thread::spawn(move || assert_reads(reader, &blocks)).join().unwrap();
}

#[test]
fn a_reader_can_start_at_any_block_of_a_growing_stream() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 9, 100));
    let mut stream = write(&space, &blocks[..4]).unwrap();
    // A live reader makes the stream go on in another segment.
    let early = stream.reader_from(1, &space, 2);
    blocks[4..].iter().for_each(|bytes| stream.append(&space, block(bytes)).unwrap());
    assert_reads(early, &blocks[1..4]);
    for first in 0..=10 {
        assert_reads(stream.reader_from(first, &space, 2), &blocks[first.min(9)..]);
    }
}

#[test]
fn blocks_of_any_size_come_back_with_their_boundaries() {
    let mut rng = seeded_rng();
    let sizes = [0, 1, 4095, 4096, 4097, 0, 64 * KIB, MIB, MIB + 1, 9 * MIB + 5, 17, 0];
    let mut blocks = sizes.map(|len| pattern(&mut rng, len)).to_vec();
    blocks.push(noise(&mut rng, 100 * KIB));
    for mode in MODES {
        for compression in [Compression::None, Compression::Lz4, Compression::Zstd] {
            let fixture = Fixture::with(mode, SpillConfig { compression, ..plain() });
            let space = fixture.space();
            let stream = write(&space, &blocks).unwrap();
            assert_eq!(stream.blocks(), blocks.len());
            assert_eq!(stream.bytes(), blocks.iter().map(|b| b.len() as u64).sum::<u64>());
            assert_eq!(stream.largest_block_bytes(), 9 * MIB + 5);
            assert_reads(stream.reader(&space, 0), &blocks);
            assert_reads(stream.into_reader(&space, usize::MAX), &blocks);
            fixture.assert_empty();
        }
    }
}

#[test]
fn an_empty_stream_reads_as_ended_and_opens_no_file() {
    let fixture = Fixture::new(Mode::IoUring);
    let stream = SpillStream::default();
    assert!(stream.is_empty());
    assert_reads(stream.into_reader(&fixture.space(), 4), &[]);
    assert_eq!(fixture.store.created_files(), 0);
}

#[test]
fn stats_count_bytes_before_and_after_compression() {
    let mut rng = seeded_rng();
    let blocks = [pattern(&mut rng, 64 * KIB), noise(&mut rng, 64 * KIB - 1)];
    for (compression, disk_kib) in
        [(Compression::None, 128), (Compression::Lz4, 68), (Compression::Zstd, 68)]
    {
        let fixture = Fixture::with(Mode::IoUring, SpillConfig { compression, ..plain() });
        let quota = fixture.store.quota(None);
        let (writing, reading) = (quota.space(), quota.space());
        let stream = write(&writing, &blocks).unwrap();
        assert_reads(stream.reader(&reading, 1), &blocks);

        let (wrote, read) = (writing.stats(), reading.stats());
        let expected = (2, disk_kib << 10, (128 << 10) - 1);
        assert_eq!((wrote.written_blocks, wrote.written_bytes, wrote.written_raw_bytes), expected);
        assert_eq!((read.read_blocks, read.read_bytes, read.read_raw_bytes), expected);
        assert_eq!((wrote.read_blocks, read.written_blocks), (0, 0));
        assert_eq!(
            [quota.used_bytes(), quota.written_bytes(), quota.read_bytes()],
            [expected.1; 3]
        );

        let mut total = wrote;
        total += read;
        assert_eq!((total.written_bytes, total.read_bytes), (expected.1, expected.1));
    }
}

#[test]
fn each_reader_sees_the_blocks_appended_before_it() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 6, 5000));
    let mut stream = SpillStream::default();
    let mut readers = Vec::new();
    for bytes in &blocks {
        readers.push(stream.reader(&space, 2));
        stream.append(&space, block(bytes)).unwrap();
    }
    // A consuming reader must not free what the others still need, or this would overwrite it.
    assert_reads(stream.into_reader(&space, 2), &blocks);
    assert_round_trip(&space, &patterns(&mut seeded_rng(), 6, 5000));
    for (count, reader) in readers.into_iter().enumerate() {
        assert_reads(reader, &blocks[..count]);
    }
    fixture.assert_empty();
}

#[test]
fn a_consuming_reader_gives_quota_back_block_by_block() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 1100, 4 * KIB));
    let mut reader = write(&space, &blocks).unwrap().into_reader(&space, 8);
    for (index, bytes) in blocks.iter().enumerate() {
        assert_eq!(fixture.store.used_bytes(), ((blocks.len() - index) * 4 * KIB) as u64);
        assert!(*block_on(reader.next_block()).unwrap().unwrap() == **bytes);
    }
    fixture.assert_empty();
}

#[test]
fn concatenated_streams_keep_their_order_and_their_quotas() {
    let (one, other) = (Fixture::new(Mode::IoUring), Fixture::new(Mode::Buffered));
    let quotas = [one.store.quota(None), one.store.quota(None), other.store.quota(None)];
    let blocks = patterns(&mut seeded_rng(), 9, 4 * KIB);
    let mut whole = SpillStream::default();
    for (quota, part) in quotas.iter().zip(blocks.chunks(3)) {
        whole.concat(write(&quota.space(), part).unwrap());
        whole.concat(SpillStream::default());
    }
    assert_eq!((whole.blocks(), whole.bytes()), (9, 36 << 10));
    assert_eq!(quotas.each_ref().map(SpillQuota::used_bytes), [12 << 10; 3]);
    assert_reads(whole.into_reader(&one.space(), 4), &blocks);
    assert_eq!(quotas.each_ref().map(SpillQuota::used_bytes), [0; 3]);
}

#[test]
fn each_waiter_is_woken_once_when_its_condition_holds() {
    for mode in MODES {
        let fixture = Fixture::new(mode);
        let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 8, 16 * KIB));
        let pause = fixture.faults.pause();
        let mut reader = write(&space, &blocks).unwrap().into_reader(&space, 2);
        assert_eq!(space.in_flight_bytes(), 128 * KIB);

        let [all, half, none, read] = [(); 4].map(|()| Wakes::new());
        for _ in 0..2 {
            assert!(space.poll_drain(&mut Context::from_waker(&all.1), 0).is_pending());
            assert!(space.poll_drain(&mut Context::from_waker(&half.1), 64 * KIB).is_pending());
            assert!(space.poll_drain(&mut Context::from_waker(&none.1), 128 * KIB).is_ready());
            assert!(reader.poll_next(&mut Context::from_waker(&read.1)).is_pending());
        }
        drop(pause);
        fixture.store.wait_idle();

        assert_eq!([&all, &half, &none, &read].map(|(wakes, _)| wakes.count()), [1, 1, 0, 1]);
        assert!(matches!(
            space.poll_drain(&mut Context::from_waker(&all.1), 0),
            Poll::Ready(Ok(()))
        ));
        assert_reads(reader, &blocks);
    }
}

#[test]
fn a_lone_write_ends_though_nobody_waits_for_it() {
    for mode in MODES {
        let fixture = Fixture::new(mode);
        let space = fixture.space();
        let _stream = write(&space, &[vec![1; 10]]).unwrap();
        while space.in_flight_bytes() > 0 {
            thread::yield_now();
        }
        assert_eq!(space.stats().written_blocks, 1);
    }
}

#[test]
fn thousands_of_streams_share_one_private_file() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 2000, 100));
    let streams: Vec<_> = blocks.chunks(1).map(|one| write(&space, one).unwrap()).collect();
    block_on(space.drain(0)).unwrap();

    let file = fs::metadata(fixture.file()).unwrap();
    assert_eq!((fixture.store.open_files(), file.nlink(), file.mode() & 0o777), (1, 0, 0o600));
    for (stream, one) in streams.into_iter().zip(blocks.chunks(1)).step_by(50) {
        assert_reads(stream.into_reader(&space, 1), one);
    }
    fixture.assert_empty();
}

#[test]
fn a_block_is_padded_with_zeros_and_not_with_old_contents() {
    let in_clear = SpillConfig { encryption: false, ..plain() };
    let fixture = Fixture::with(Mode::Buffered, in_clear);
    let (space, mut stream) = (fixture.space(), SpillStream::default());
    let mut reused = block(&[0xff; 4096]);
    reused.truncate(3);
    stream.append(&space, reused).unwrap();
    block_on(space.drain(0)).unwrap();
    let on_disk = fs::read(fixture.file()).unwrap();
    assert!(on_disk[..3] == [0xff; 3] && on_disk[3..4096] == [0; 4093]);
}

#[test]
fn freed_space_is_reused_before_the_file_grows() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 32, 64 * KIB));
    let _keeps_the_file_open = write(&space, &blocks[..1]).unwrap();
    for _ in 0..20 {
        assert_round_trip(&space, &blocks);
    }
    assert!(fs::metadata(fixture.file()).unwrap().len() <= 4 * MIB as u64);
}

#[test]
fn surplus_space_goes_back_while_the_file_is_in_use() {
    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 48, MIB));
    let [first, middle, last] =
        [&blocks[..1], &blocks, &blocks[47..]].map(|b| write(&space, b).unwrap());
    block_on(space.drain(0)).unwrap();
    let allocated_bytes = || fs::metadata(fixture.file()).unwrap().blocks() as usize * 512;
    assert!(allocated_bytes() >= 50 * MIB, "this test needs a file system that does not compress");

    drop(middle);
    fixture.store.wait_idle();
    assert!(allocated_bytes() <= 28 * MIB, "{} is left", allocated_bytes());
    assert_round_trip(&space, &blocks);
    assert_reads(first.into_reader(&space, 0), &blocks[..1]);
    assert_reads(last.into_reader(&space, 0), &blocks[47..]);
    fixture.assert_empty();
}

/// Threads append to, read, join and drop streams at random, against a model of what each holds.
#[test]
fn random_work_on_many_threads_survives_short_interrupted_and_reordered_completions() {
    let mut rng = seeded_rng();
    for (mode, compression) in MODES.into_iter().zip([
        Compression::None,
        Compression::Lz4,
        Compression::Zstd,
        Compression::Auto,
    ]) {
        let fixture = Fixture::with(mode, SpillConfig { compression, ..plain() });
        fixture.faults.disturb_completions(rng.u64(..));
        let space = fixture.space();
        thread::scope(|scope| {
            for space in [space.clone(), space.clone(), fixture.space()] {
                let rng = rng.fork();
                scope.spawn(move || work_at_random(rng, &space));
            }
        });
        fixture.assert_empty();
        assert_eq!(space.in_flight_bytes(), 0);
    }
}

fn work_at_random(mut rng: fastrand::Rng, space: &SpillSpace) {
    let mut streams: [(SpillStream, Vec<Vec<u8>>); 6] = Default::default();
    for _ in 0..500 {
        let (stream, model) = &mut streams[rng.usize(..6)];
        match rng.u8(..32) {
            0 => assert_reads(stream.reader(space, rng.usize(..6)), model),
            1 => {
                let reader = std::mem::take(stream).into_reader(space, rng.usize(..6));
                assert_reads(reader, &std::mem::take(model));
            }
            2 => {
                let mut abandoned = std::mem::take(stream).into_reader(space, 8);
                let first = block_on(abandoned.next_block()).unwrap();
                assert!(first.as_deref() == std::mem::take(model).first().map(Vec::as_slice));
            }
            3 => (*stream, *model) = Default::default(),
            4 => {
                let (tail, tail_model) = (std::mem::take(stream), std::mem::take(model));
                streams[0].0.concat(tail);
                streams[0].1.extend(tail_model);
            }
            5 => block_on(space.drain(rng.usize(..MIB))).unwrap(),
            choice => {
                let len = rng.usize(..40 * KIB);
                model.push(if choice < 10 { noise(&mut rng, len) } else { pattern(&mut rng, len) });
                stream.append(space, block(model.last().unwrap())).unwrap();
            }
        }
    }
    for (stream, model) in streams {
        assert_reads(stream.into_reader(space, 3), &model);
    }
}

#[test]
fn without_direct_io_few_bytes_stay_dirty() {
    let fixture = Fixture::new(Mode::Buffered);
    assert!(!is_tmpfs(fixture.folder.path()), "this test needs the target directory on a disk");
    let (space, mut stream) = (fixture.space(), SpillStream::default());
    for mib in [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 20] {
        stream.append(&space, block(&vec![1; mib * MIB])).unwrap();
        block_on(space.drain(0)).unwrap();

        let (_, unflushed_bytes) = page_cache_bytes(&fixture.file());
        // The kernel dirties whole folios, of up to 2 MiB.
        assert!(unflushed_bytes <= (8 + 2 * 2) * MIB, "{unflushed_bytes}");
    }
}
