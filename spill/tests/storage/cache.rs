//! Spilling through the page cache, within the memory that is spare.

use std::task::{Context, Poll, Waker};
use std::thread;

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;
use memweir_tracker::{MemoryManager, SpillCache, TaskKind};

use crate::support::*;

/// A store whose cache may grow to `room_bytes`.
fn with_room(room_bytes: usize) -> Fixture {
    let fixture = Fixture::new(Mode::Cached);
    assert!(!is_tmpfs(fixture.folder.path()), "this test needs the target directory on a disk");
    fixture.faults.set_spare_bytes(10 * room_bytes as u64);
    fixture
}

#[test]
fn cached_blocks_are_written_and_read_one_at_a_time_with_no_wait() {
    let (fixture, blocks) = (with_room(MIB), patterns(&mut seeded_rng(), 16, 64 * KIB));
    let (space, manager) = (fixture.space(), MemoryManager::with_budget(8 * MIB).unwrap());
    let query = manager.task(TaskKind::Query, "q").start().unwrap();
    let mut reader = write(&space, &blocks).unwrap().into_reader(&space, 8);
    assert_eq!((space.in_flight_bytes(), fixture.store.cache_written_bytes()), (0, MIB as u64));
    assert!(SpillCache::cached_bytes() >= MIB as u64);

    for bytes in &blocks {
        let poll = query.in_scope(|| reader.poll_next(&mut Context::from_waker(Waker::noop())));
        assert!(matches!(&poll, Poll::Ready(Ok(Some(block))) if **block == **bytes));
        assert_eq!(query.used_bytes(), 64 * KIB);
    }
    fixture.assert_empty();
    assert_eq!(fixture.store.cached_bytes(), 0);
}

#[test]
fn blocks_beyond_the_room_bypass_the_cache_until_some_of_it_is_freed() {
    let (fixture, blocks) = (with_room(MIB), patterns(&mut seeded_rng(), 40, 64 * KIB));
    let (space, store) = (fixture.space(), &fixture.store);
    let freed = write(&space, &blocks[..8]).unwrap();
    let mut stream = write(&space, &blocks[..20]).unwrap();
    assert_eq!([store.cached_bytes(), store.cache_written_bytes()], [MIB as u64; 2]);

    drop(freed);
    stream.concat(write(&space, &blocks[20..]).unwrap());
    assert_eq!([store.cached_bytes(), store.cache_written_bytes()], [1 << 20, 3 << 19]);
    for read_ahead in [0, 1, 5, 100] {
        assert_reads(stream.reader(&space, read_ahead), &blocks);
    }
    drop(stream);
    fixture.assert_empty();
}

#[test]
fn when_the_room_shrinks_the_cache_is_written_back_but_its_free_ranges_are_not() {
    let (fixture, blocks) = (with_room(8 * MIB), patterns(&mut seeded_rng(), 32, 64 * KIB));
    let (space, store) = (fixture.space(), &fixture.store);
    let [mut stream, freed] = [(); 2].map(|()| write(&space, &blocks).unwrap());
    drop(freed);
    store.wait_idle();
    assert_eq!(page_cache_bytes(&fixture.file()).0, 4 * MIB);

    // Nothing is appended, so the cleaner has to notice by itself.
    fixture.faults.set_spare_bytes(MIB as u64);
    while page_cache_bytes(&fixture.file()) != (0, 0) {
        thread::yield_now();
    }
    assert_eq!(store.cached_bytes(), 2 * MIB as u64);
    assert_round_trip(&space, &blocks);
    assert_reads(stream.reader(&space, 4), &blocks);
    assert_eq!(store.cache_written_bytes(), 4 * MIB as u64);

    fixture.faults.set_spare_bytes(80 * MIB as u64);
    stream.concat(write(&space, &blocks).unwrap());
    assert_eq!(store.cache_written_bytes(), 6 * MIB as u64);
    assert_reads(stream.into_reader(&space, 4), &[&blocks[..], &blocks].concat());
    fixture.assert_empty();
}

#[test]
fn nothing_is_cached_with_direct_io_or_in_ram() {
    let (on_disk, in_ram, faults) = (folder(), folder_in_ram(), SpillFaults::new());
    faults.set_spare_bytes(1 << 40);
    for (io, folder) in
        [(IoChoice::Direct, &on_disk), (IoChoice::Threads, &on_disk), (IoChoice::Auto, &in_ram)]
    {
        let config = SpillConfig { io, ..config_for(folder.path()) };
        let store = SpillStore::open_with_faults(config, &faults).unwrap();
        assert_round_trip(&store.quota(None).space(), &[vec![1; 10]]);
        assert_eq!(store.cache_written_bytes(), 0);
    }
}

#[test]
fn nothing_is_cached_while_a_limit_claims_all_memory() {
    let (folder, _manager) = (folder(), MemoryManager::with_budget(1 << 45).unwrap());
    let config = SpillConfig { io: IoChoice::Auto, ..config_for(folder.path()) };
    let store = SpillStore::open(config).unwrap();
    let space = store.quota(None).space();
    let _stream = write(&space, &[vec![1; 10]]).unwrap();
    block_on(space.drain(0)).unwrap();
    assert_eq!((SpillCache::spare_bytes().unwrap(), store.cache_written_bytes()), (0, 0));
}
