//! Who is charged for what, and for how long.

use std::task::{Context, Waker};

use futures::executor::block_on;
use memweir_alloc::faults::fail_allocation;
use memweir_spill::*;
use memweir_testing::seeded_rng;
use memweir_tracker::{MemoryManager, Task, TaskKind};

use crate::support::*;

fn query() -> Task {
    MemoryManager::with_budget(256 * MIB).unwrap().task(TaskKind::Query, "q").start().unwrap()
}

#[test]
fn a_drained_stream_costs_only_its_index_and_a_finished_query_nothing() {
    let blocks = patterns(&mut seeded_rng(), 1024, 8 * KIB);
    for (mode, compression) in MODES.into_iter().zip([
        Compression::Zstd,
        Compression::Lz4,
        Compression::None,
        Compression::Lz4,
    ]) {
        let fixture = Fixture::with(mode, SpillConfig { compression, ..plain() });
        let query = query();
        let space = query.in_scope(|| fixture.space());
        let stream = query.in_scope(|| write(&space, &blocks).unwrap());
        block_on(space.drain(0)).unwrap();
        assert!((32 * 1024..=40 * 1024).contains(&query.used_bytes()), "{}", query.used_bytes());

        // A thread's first `block_on` allocates for good, so it came before this scope.
        query.in_scope(|| assert_reads(stream.into_reader(&space, 4), &blocks));
        assert_eq!(query.used_bytes(), 0);
    }
}

#[test]
fn blocks_and_their_file_space_outlive_a_stream_dropped_at_each_write() {
    let blocks = patterns(&mut seeded_rng(), 4, 128 * KIB);
    for mode in MODES {
        let (fixture, query) = (Fixture::new(mode), query());
        for written in 0..blocks.len() {
            let space = fixture.space();
            let mut stream = query.in_scope(|| write(&space, &blocks[..written]).unwrap());
            block_on(space.drain(0)).unwrap();
            let pause = fixture.faults.pause();
            query.in_scope(|| stream.concat(write(&space, &blocks[written..]).unwrap()));
            drop((stream, space));

            let in_flight_bytes = (blocks.len() - written) * 128 * KIB;
            assert_eq!(query.used_bytes(), in_flight_bytes);
            assert_eq!(fixture.store.used_bytes(), in_flight_bytes as u64);
            drop(pause);
            fixture.assert_empty();
            assert_eq!(query.used_bytes(), 0);
        }
    }
}

#[test]
fn buffers_outlive_a_reader_dropped_at_each_read() {
    let blocks = patterns(&mut seeded_rng(), 6, 32 * KIB);
    for mode in MODES {
        let (fixture, query) = (Fixture::new(mode), query());
        let space = fixture.space();
        for handed_out in 0..blocks.len() {
            let mut reader = write(&space, &blocks).unwrap().into_reader(&space, 1);
            block_on(space.drain(0)).unwrap();
            for _ in 0..handed_out {
                query.in_scope(|| block_on(reader.next_block()).unwrap());
            }
            fixture.store.wait_idle();

            let (pause, reads) = (fixture.faults.pause(), fixture.faults.reads());
            drop(query.in_scope(|| reader.poll_next(&mut Context::from_waker(Waker::noop()))));
            drop(reader);
            let in_flight_bytes = (fixture.faults.reads() - reads) * 32 * KIB;
            assert!(in_flight_bytes > 0 || handed_out == blocks.len() - 1);
            assert_eq!([query.used_bytes(), space.in_flight_bytes()], [in_flight_bytes; 2]);

            drop(pause);
            block_on(space.drain(0)).unwrap();
            assert_eq!(query.used_bytes(), 0);
            fixture.assert_empty();
        }
    }
}

#[test]
fn a_reader_holds_no_more_than_it_says() {
    let (fixture, blocks) =
        (Fixture::new(Mode::IoUring), patterns(&mut seeded_rng(), 12, 60 * KIB));
    let space = fixture.space();
    let stream = write(&space, &blocks).unwrap();
    block_on(space.drain(0)).unwrap();
    for read_ahead in [0, 1, 2, 5, 100] {
        let (query, mut reader) = (query(), stream.reader(&space, read_ahead));
        let mut most_bytes = 0;
        while let Some(_held) = query.in_scope(|| block_on(reader.next_block()).unwrap()) {
            most_bytes = most_bytes.max(query.used_bytes());
        }
        assert_eq!(most_bytes, stream.reader_bytes(read_ahead));
    }
}

#[test]
fn a_refused_buffer_loses_no_block() {
    let (fixture, blocks) = (Fixture::new(Mode::IoUring), patterns(&mut seeded_rng(), 5, 8 * KIB));
    let space = fixture.space();
    let stream = write(&space, &blocks).unwrap();
    for read_ahead in [0, 3] {
        for nth in 0..blocks.len() {
            let fault = fail_allocation(nth);
            let mut reader = stream.reader(&space, read_ahead);
            let (count, error) = read_prefix(&mut reader, &blocks);
            assert!(fault.fired());
            if read_ahead == 0 || nth == 0 {
                assert!(count == nth && matches!(error, Some(SpillError::Memory(_))));
            } else {
                assert!(error.is_none(), "reading ahead is optional: {error:?}");
            }
            assert_reads(reader, &blocks[count..]);
        }
    }
}

#[test]
fn spilling_asks_for_no_memory_that_can_be_refused() {
    let bytes = pattern(&mut seeded_rng(), 64 * KIB);
    for compression in [Compression::None, Compression::Lz4, Compression::Zstd] {
        let fixture = Fixture::with(Mode::IoUring, SpillConfig { compression, ..plain() });
        let (space, block, mut stream) = (fixture.space(), block(&bytes), SpillStream::default());
        let fault = fail_allocation(0);
        stream.append(&space, block).unwrap();
        block_on(space.drain(0)).unwrap();
        assert!(!fault.fired());
    }
}
