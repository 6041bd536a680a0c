//! Spilling through the page cache, within the memory that is spare.

use std::os::unix::fs::MetadataExt;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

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
fn the_cache_does_not_grow_past_the_quota_while_the_main_file_has_gaps() {
    let config = SpillConfig { quota_bytes: Some(4 * MIB as u64), ..plain() };
    let fixture = Fixture::with(Mode::Cached, config);
    let (space, blocks) = (fixture.space(), patterns(&mut seeded_rng(), 32, 64 * KIB));
    fixture.faults.set_spare_bytes(0);
    let [_kept, freed] = [(); 2].map(|()| write(&space, &blocks).unwrap());
    block_on(space.drain(0)).unwrap();
    drop(freed);

    fixture.faults.set_spare_bytes(1 << 40);
    assert_round_trip(&space, &blocks);
    assert_eq!(fixture.store.cache_written_bytes(), 0);
    assert_eq!(fixture.file().metadata().unwrap().len(), 4 * MIB as u64);
}

#[test]
fn the_cache_does_not_grow_on_a_nearly_full_disk() {
    let fixture = with_room(8 * MIB);
    fixture.faults.set_free_bytes(64 * MIB as u64);
    assert_round_trip(&fixture.space(), &[vec![1; 10]]);
    assert_eq!(fixture.store.cache_written_bytes(), 0);
}

#[test]
fn a_cached_file_gives_its_surplus_back_when_space_is_asked_for() {
    let (fixture, blocks) = (with_room(64 * MIB), patterns(&mut seeded_rng(), 20, MIB));
    let space = fixture.space();
    let kept = write(&space, &blocks[..1]).unwrap();
    drop(write(&space, &blocks).unwrap());
    assert_eq!(fixture.store.cached_bytes(), 21 * MIB as u64);
    fixture.store.wait_idle();
    assert!(fixture.file().metadata().unwrap().blocks() * 512 < 6 * MIB as u64);
    assert_round_trip(&space, &blocks);
    assert_eq!(fixture.store.cache_written_bytes(), 41 * MIB as u64);
    assert_reads(kept.into_reader(&space, 0), &blocks[..1]);
}

#[test]
fn after_a_stalled_write_not_even_freed_ranges_of_the_cache_are_used() {
    let (fixture, blocks) = (with_room(8 * MIB), patterns(&mut seeded_rng(), 4, 64 * KIB));
    let space = fixture.space();
    let [_kept, _] = [(); 2].map(|()| write(&space, &blocks).unwrap());
    fixture.faults.set_cached_write_time(Duration::from_secs(10));
    assert_round_trip(&space, &blocks);
    assert_eq!(fixture.store.cache_written_bytes(), 9 * 64 * KIB as u64);
}

#[test]
fn a_cached_file_that_is_emptied_again_and_again_is_reused() {
    let (started, fixture) = (Instant::now(), with_room(MIB));
    let space = fixture.space();
    (0..200).for_each(|_| assert_round_trip(&space, &[vec![1; 10]]));
    // The cleaner closes an empty one at most every 50 ms.
    assert!(u128::from(fixture.store.created_files()) <= 2 + started.elapsed().as_millis() / 50);
    fixture.assert_empty();
}

#[test]
fn without_nowait_reads_only_blocks_that_left_the_cache_are_queued() {
    let (fixture, blocks) = (with_room(MIB), patterns(&mut seeded_rng(), 5, 20 * KIB));
    fixture.faults.refuse_nowait_reads();
    let space = fixture.space();
    let stream = write(&space, &blocks).unwrap();
    assert_reads(stream.reader(&space, 2), &blocks);
    assert_eq!(space.stats().queue_time, Duration::ZERO);

    fixture.faults.set_spare_bytes(0);
    fixture.store.wait_idle();
    assert_reads(stream.reader(&space, 2), &blocks);
    assert!(space.stats().queue_time > Duration::ZERO);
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
