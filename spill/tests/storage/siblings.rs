//! Stores in other directories that share one store's settings, threads and quota.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

fn sibling(store: &SpillStore, folder: impl AsRef<Path>) -> SpillStore {
    store.sibling_in(&[folder.as_ref().into()]).unwrap()
}

#[test]
fn a_sibling_spills_in_its_own_directory_with_the_same_settings() {
    let blocks = patterns(&mut seeded_rng(), 4, 64 * KIB);
    for mode in MODES {
        let config = SpillConfig { compression: Compression::Lz4, ..plain() };
        let (fixture, folder) = (Fixture::with(mode, config), folder());
        let store = sibling(&fixture.store, &folder);
        let io = |store: &SpillStore| (store.io_mode(), store.is_direct());
        assert_eq!(io(&store), io(&fixture.store));

        let space = store.quota(None).space();
        let stream = write(&space, &blocks).unwrap();
        block_on(space.drain(0)).unwrap();
        assert_eq!((open_files_in(folder.path()).len(), store.used_bytes()), (1, 4 * 4096));
        fixture.assert_empty();
        assert_reads(stream.into_reader(&space, 2), &blocks);
        store.wait_idle();
        assert_eq!((open_files_in(folder.path()).len(), store.used_bytes()), (0, 0));
    }
}

#[test]
fn the_same_directories_give_the_same_store_until_its_last_handle_is_gone() {
    let (fixture, folder) = (Fixture::new(Mode::IoUring), folder());
    let space = sibling(&fixture.store, &folder).quota(None).space();
    assert_round_trip(&space, &[vec![1; 10]]);
    assert_eq!(sibling(&fixture.store, folder.path().join(".")).created_files(), 1);
    let own = [sibling(&fixture.store, &fixture.folder), fixture.store.sibling_in(&[]).unwrap()];
    assert!(own.iter().all(|store| store.directories().eq(fixture.store.directories())));
    assert_eq!(fixture.store.siblings().len(), 1);

    drop(space);
    fixture.store.wait_idle();
    assert_eq!(fixture.store.siblings().len(), 0);
    assert_eq!(sibling(&fixture.store, &folder).created_files(), 0);
}

#[test]
fn a_sibling_outlives_the_store_that_it_came_from() {
    let folder = folder();
    let store = sibling(&Fixture::new(Mode::IoUring).store, &folder);
    assert_round_trip(&store.quota(None).space(), &patterns(&mut seeded_rng(), 3, 70 * KIB));
}

#[test]
fn a_total_quota_holds_across_siblings() {
    let config = SpillConfig { quota_bytes: Some(8192), ..plain() };
    let (fixture, folders) = (Fixture::with(Mode::IoUring, config), [folder(), folder()]);
    let space_in = |nth: usize| sibling(&fixture.store, &folders[nth]).quota(None).space();
    let blocks = [vec![1; 10]];
    let held = [fixture.space(), space_in(0)].map(|space| write(&space, &blocks).unwrap());
    let error = write(&space_in(1), &blocks).unwrap_err();
    assert!(matches!(error, SpillError::QuotaExceeded { scope: QuotaScope::Total, .. }), "{error}");

    drop(held);
    fixture.assert_empty();
    assert_round_trip(&space_in(1), &blocks);
}

#[test]
fn a_sibling_in_ram_must_be_allowed_and_does_not_use_io_uring() {
    let in_ram = folder_in_ram();
    let strict = SpillStore::open(SpillConfig::default()).unwrap();
    let error = strict.sibling_in(&[in_ram.path().into()]).unwrap_err();
    assert!(matches!(error, SpillError::DirectoryInRam { .. }), "{error}");

    let store = sibling(&Fixture::new(Mode::IoUring).store, &in_ram);
    assert_eq!((store.io_mode(), store.is_direct()), (IoMode::Threads, false));
    assert_round_trip(&store.quota(None).space(), &patterns(&mut seeded_rng(), 3, 70 * KIB));
}

#[test]
fn the_free_space_of_each_sibling_goes_back_to_the_file_system() {
    let (fixture, folders) = (Fixture::new(Mode::IoUring), [folder(), folder()]);
    let blocks = patterns(&mut seeded_rng(), 40, MIB);
    let _kept = folders.each_ref().map(|folder| {
        let space = sibling(&fixture.store, folder).quota(None).space();
        let streams = (write(&space, &blocks[..1]).unwrap(), write(&space, &blocks).unwrap());
        block_on(space.drain(0)).unwrap();
        streams.0
    });
    fixture.store.wait_idle();
    for folder in &folders {
        let held_bytes = open_files_in(folder.path())[0].metadata().unwrap().blocks() * 512;
        assert!(held_bytes < 30 * MIB as u64, "{held_bytes}");
    }
}
