//! Full disks, quotas, damage and refusals: a typed error, nothing left, and a store that works.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

const BLOCKS: usize = 5;

#[test]
fn a_failure_of_each_write_in_turn_reaches_the_space_and_its_readers() {
    let blocks = patterns(&mut seeded_rng(), BLOCKS, 20 * KIB);
    for mode in MODES {
        let fixture = Fixture::new(mode);
        for fault in [WriteFault::DiskFull, WriteFault::Io] {
            let is_expected = |error: &SpillError| match fault {
                WriteFault::DiskFull => matches!(error, SpillError::DiskFull { .. }),
                WriteFault::Io => matches!(error, SpillError::Io { action: "write", .. }),
            };
            for nth in 0..BLOCKS {
                let (space, neighbour) = (fixture.space(), fixture.space());
                let pause = fixture.faults.pause();
                fixture.faults.fail_write(nth, fault);
                let mut stream = write(&space, &blocks).unwrap();
                let beside = write(&neighbour, &blocks).unwrap();
                drop(pause);

                let (count, error) = read_prefix(&mut stream.reader(&neighbour, 2), &blocks);
                assert!(count <= nth && is_expected(&error.unwrap()));
                assert!(is_expected(&block_on(space.drain(0)).unwrap_err()));
                assert!(is_expected(&stream.append(&space, block(b"more")).unwrap_err()));
                assert_eq!((space.in_flight_bytes(), stream.blocks()), (0, BLOCKS));

                assert_reads(beside.into_reader(&neighbour, 2), &blocks);
                drop(stream);
                fixture.assert_empty();
            }
        }
        assert_round_trip(&fixture.space(), &blocks);
    }
}

#[test]
fn a_quota_reached_at_each_write_in_turn_says_which_it_is() {
    let blocks = patterns(&mut seeded_rng(), BLOCKS, 8 * KIB);
    for fitting in 0..BLOCKS {
        let limit = Some((fitting * 8 * KIB + 4 * KIB) as u64);
        for (expected, total, own, setting) in [
            (QuotaScope::Query, None, limit, "the query's spill quota"),
            (QuotaScope::Total, limit, None, "the total spill quota"),
        ] {
            let config = SpillConfig { quota_bytes: total, ..plain() };
            let fixture = Fixture::with(Mode::IoUring, config);
            let quota = fixture.store.quota(own);
            let space = quota.space();

            let error = write(&space, &blocks).unwrap_err();
            let SpillError::QuotaExceeded { scope, used_bytes, requested_bytes, .. } = error else {
                panic!("{error}");
            };
            assert_eq!(
                (scope, used_bytes, requested_bytes),
                (expected, (fitting as u64) << 13, 8192)
            );
            assert!(error.to_string().contains(setting), "{error}");
            assert!(matches!(block_on(space.drain(0)), Err(SpillError::QuotaExceeded { .. })));

            assert_eq!(quota.used_bytes(), 0);
            fixture.assert_empty();
            assert_round_trip(&quota.space(), &[vec![1; 4 * KIB]]);
        }
    }
}

#[test]
fn a_full_disk_asks_for_space_and_never_for_a_larger_quota() {
    let assert_full = |error: SpillError| {
        let message = error.to_string();
        assert!(matches!(error, SpillError::DiskFull { .. }), "{message}");
        assert!(message.starts_with("the disk is full") && message.contains("free some space"));
        assert!(!message.contains("quota"), "{message}");
    };
    let (folders, faults) = ([folder(), folder()], SpillFaults::new());
    faults.set_free_bytes(100 * KIB as u64);
    let store = SpillStore::open_with_faults(config_for(folders[0].path()), &faults).unwrap();
    let sibling = store.sibling_in(&[folders[1].path().into()]).unwrap();
    let blocks = [vec![1; 64 * KIB]];
    let _held = write(&store.quota(None).space(), &blocks).unwrap();

    faults.set_free_bytes(36 * KIB as u64);
    for store in [&store, &sibling] {
        assert_full(write(&store.quota(None).space(), &blocks).unwrap_err());
    }
    // The advice works, without a restart.
    faults.set_free_bytes(MIB as u64);
    assert_round_trip(&store.quota(None).space(), &blocks);

    let space = store.quota(None).space();
    faults.fail_write(0, WriteFault::DiskFull);
    drop(write(&space, &blocks).unwrap());
    assert_full(block_on(space.drain(0)).unwrap_err());
}

#[test]
fn the_default_quota_follows_the_free_space_down_and_up() {
    let (folder, faults) = (folder(), SpillFaults::new());
    let set_free = |bytes: usize| faults.set_free_bytes(bytes as u64);
    set_free(1000 * MIB);
    let store = SpillStore::open_with_faults(config_for(folder.path()), &faults).unwrap();
    let blocks = [vec![1; MIB]];

    // A query's first block has it measured.
    set_free(100 * KIB);
    let error = write(&store.quota(None).space(), &blocks).unwrap_err();
    assert!(matches!(error, SpillError::DiskFull { .. }), "{error}");
    set_free(1000 * MIB);
    let space = store.quota(None).space();
    let mut held = vec![write(&space, &blocks).unwrap()];
    assert_eq!(store.quota_bytes(), 900 * MIB as u64);

    // So does a query that goes on writing.
    set_free(0);
    let error = (0..20).find_map(|_| write(&space, &blocks).map(|stream| held.push(stream)).err());
    assert!(matches!(error, Some(SpillError::DiskFull { .. })), "{error:?}");
}

#[test]
fn gaps_in_a_spill_file_count_as_free_space() {
    let (folder, faults) = (folder(), SpillFaults::new());
    let store = SpillStore::open_with_faults(config_for(folder.path()), &faults).unwrap();
    let (space, blocks) = (store.quota(None).space(), vec![vec![1; MIB]; 4]);
    let _kept = write(&space, &blocks[..1]).unwrap();
    for _freed in [(); 2].map(|()| write(&space, &blocks).unwrap()) {
        block_on(space.drain(0)).unwrap();
    }
    faults.set_free_bytes(0);
    assert_round_trip(&store.quota(None).space(), &blocks);
}

#[test]
fn a_bad_block_at_each_place_in_turn_is_an_error_after_the_good_ones() {
    type Inject = fn(&SpillFaults, usize);
    let faults: [(Inject, &str); 3] = [
        (SpillFaults::flip_bit, "fails authentication"),
        (SpillFaults::truncate_read, "is cut short"),
        (SpillFaults::fail_read, "cannot read a spill file"),
    ];
    let blocks = patterns(&mut seeded_rng(), BLOCKS, 20 * KIB);
    for (mode, compression) in MODES.into_iter().zip([
        Compression::None,
        Compression::Zstd,
        Compression::Lz4,
        Compression::None,
    ]) {
        let fixture = Fixture::with(mode, SpillConfig { compression, ..plain() });
        let space = fixture.space();
        for (inject, message) in faults {
            for nth in 0..BLOCKS {
                inject(&fixture.faults, nth);
                let mut reader = write(&space, &blocks).unwrap().into_reader(&space, 3);
                let (count, error) = read_prefix(&mut reader, &blocks);
                assert_eq!(count, nth);
                assert!(error.unwrap().to_string().contains(message));
                assert!(block_on(reader.next_block()).is_err(), "it must not skip the block");
                drop(reader);
                fixture.assert_empty();
            }
        }
        assert_round_trip(&space, &blocks);
    }
}

#[test]
fn real_damage_to_the_file_is_found() {
    let blocks = patterns(&mut seeded_rng(), BLOCKS, 8 * KIB);
    for mode in MODES {
        let fixture = Fixture::new(mode);
        let space = fixture.space();
        let stream = write(&space, &blocks).unwrap();
        block_on(space.drain(0)).unwrap();
        let written = fixture.on_disk();
        let file = OpenOptions::new().write(true).open(fixture.file()).unwrap();
        let assert_corrupt_at = |nth: usize| {
            file.sync_all().unwrap();
            let (count, error) = read_prefix(&mut stream.reader(&space, 4), &blocks);
            let Some(SpillError::Corrupt { offset, .. }) = error else { panic!("{error:?}") };
            assert_eq!((count, offset), (nth, nth as u64 * 8192));
        };

        file.set_len(3 * 8192 + 4096).unwrap();
        assert_corrupt_at(3);
        file.set_len(2 * 8192 + 100).unwrap();
        assert_corrupt_at(2);
        file.write_all_at(&[written[8192 + 77] ^ 0x10], 8192 + 77).unwrap();
        assert_corrupt_at(1);
    }
}

#[test]
fn refusals_change_the_reported_mode_and_not_the_bytes() {
    let (folder, blocks) = (folder(), patterns(&mut seeded_rng(), BLOCKS, 70 * KIB));
    let can_be_direct = SpillStore::open(config_for(folder.path())).unwrap().is_direct();
    for (refuse, is_direct) in [
        (SpillFaults::refuse_io_uring as fn(&SpillFaults), can_be_direct),
        (SpillFaults::refuse_direct_io, false),
    ] {
        let faults = SpillFaults::new();
        refuse(&faults);
        let store = SpillStore::open_with_faults(config_for(folder.path()), &faults).unwrap();
        assert_eq!((store.io_mode(), store.is_direct()), (IoMode::Threads, is_direct));
        assert_round_trip(&store.quota(None).space(), &blocks);
        assert_eq!((faults.writes(), faults.reads()), (BLOCKS, BLOCKS));
    }
}

#[test]
fn io_uring_is_used_wherever_it_works() {
    let store = Fixture::new(Mode::IoUring).store;
    let works = io_uring::IoUring::new(2).is_ok_and(|ring| ring.params().is_feature_ext_arg());
    assert_eq!(store.io_mode() == IoMode::IoUring, works && store.is_direct());
    assert_eq!(Fixture::new(Mode::Threads).store.io_mode(), IoMode::Threads);
}

#[test]
fn modes_and_choices_have_stable_names() {
    for (mode, name) in [(IoMode::IoUring, "io_uring"), (IoMode::Threads, "threads")] {
        assert_eq!(mode.to_string(), name);
        assert_eq!(serde_json::to_value(mode).unwrap(), name);
    }
    let parsed: (IoChoice, Compression) = serde_json::from_str(r#"["threads", "lz4"]"#).unwrap();
    assert_eq!(parsed, (IoChoice::Threads, Compression::Lz4));
}

#[test]
fn cleared_faults_do_not_happen() {
    let fixture = Fixture::new(Mode::IoUring);
    fixture.faults.fail_write(0, WriteFault::Io);
    fixture.faults.fail_read(0);
    fixture.faults.clear();
    assert_round_trip(&fixture.space(), &[vec![1; 10]]);
}

#[test]
fn a_directory_that_goes_away_fails_writes_until_it_is_back() {
    for mode in MODES {
        let fixture = Fixture::new(mode);
        let (space, blocks) = (fixture.space(), [vec![1; 10]]);
        std::fs::remove_dir(&fixture.folder).unwrap();
        drop(write(&space, &blocks).unwrap());
        assert!(matches!(block_on(space.drain(0)), Err(SpillError::Io { action: "create", .. })));

        std::fs::create_dir(&fixture.folder).unwrap();
        assert_round_trip(&fixture.space(), &blocks);
        fixture.assert_empty();
    }
}

#[test]
fn a_waker_that_panics_does_not_stop_the_io_thread() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            std::panic::resume_unwind(Box::new("from a waker"));
        }
    }

    let fixture = Fixture::new(Mode::IoUring);
    let (space, blocks) = (fixture.space(), [vec![1; 10]]);
    let pause = fixture.faults.pause();
    let stream = write(&space, &blocks).unwrap();
    let waker = Waker::from(Arc::new(Panics));
    assert!(space.poll_drain(&mut Context::from_waker(&waker), 0).is_pending());
    drop(pause);
    assert_reads(stream.into_reader(&space, 0), &blocks);
}
