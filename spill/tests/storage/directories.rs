//! Which directories a store accepts, and how it uses several.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

#[test]
fn a_missing_directory_is_refused_by_name() {
    let folder = folder();
    let mut config = config_for(folder.path());
    config.directories.push(folder.path().join("absent"));
    let error = SpillStore::open(config).unwrap_err();
    assert!(matches!(error, SpillError::DirectoryMissing { .. }), "{error}");
    assert!(error.to_string().contains("absent does not exist"), "{error}");
}

#[test]
fn a_directory_that_takes_no_files_is_refused_with_the_cause() {
    let folder = folder();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    let error = SpillStore::open(config_for(&file)).unwrap_err();
    assert!(matches!(error, SpillError::DirectoryUnwritable { .. }), "{error}");
    assert!(error.to_string().contains("Not a directory"), "{error}");

    let locked = folder.path().join("locked");
    fs::create_dir(&locked).unwrap();
    fs::set_permissions(&locked, fs::Permissions::from_mode(0o555)).unwrap();
    // Root may write there anyway, and then so may the store.
    let is_writable = tempfile::tempfile_in(&locked).is_ok();
    match SpillStore::open(config_for(&locked)) {
        Ok(_) => assert!(is_writable),
        Err(error) => assert!(!is_writable && error.to_string().contains("Permission denied")),
    }
}

#[test]
fn a_directory_in_ram_must_be_allowed() {
    let folder = folder_in_ram();
    let config = config_for(folder.path());
    let error = SpillStore::open(SpillConfig { allow_ram: false, ..config.clone() }).unwrap_err();
    assert!(matches!(error, SpillError::DirectoryInRam { .. }), "{error}");

    let store = SpillStore::open(config).unwrap();
    assert_round_trip(&store.quota(None).space(), &patterns(&mut seeded_rng(), 3, 70 * KIB));
}

#[test]
fn the_default_quota_counts_a_file_system_once() {
    let folders = [folder(), folder()];
    let mut config = config_for(folders[0].path());
    config.directories.push(folders[1].path().into());
    let store = SpillStore::open(config).unwrap();

    let space = rustix::fs::statvfs(folders[0].path()).unwrap();
    let share = store.quota_bytes() as f64 / (space.f_bavail * space.f_frsize) as f64;
    // Other tests write to the same disk meanwhile.
    assert!((0.6..1.3).contains(&share), "{share}");
}

#[test]
fn blocks_are_striped_over_all_directories() {
    let folders = [folder(), folder(), folder()];
    let directories = folders.iter().map(|folder| folder.path().into()).collect();
    let config = SpillConfig { directories, allow_ram: true, ..plain() };
    let store = SpillStore::open(config).unwrap();
    let (space, blocks) = (store.quota(None).space(), patterns(&mut seeded_rng(), 40, 100 * KIB));
    let stream = write(&space, &blocks).unwrap();
    block_on(space.drain(0)).unwrap();
    assert_eq!(folders.each_ref().map(|folder| open_files_in(folder.path()).len()), [1; 3]);

    assert_reads(stream.into_reader(&space, 16), &blocks);
    store.wait_idle();
    assert_eq!((store.open_files(), store.created_files(), store.used_bytes()), (0, 3, 0));
}

#[test]
fn a_disk_that_hangs_holds_up_only_its_own_blocks() {
    let (folders, faults) = ([folder(), folder_in_ram()], SpillFaults::new());
    let directories = folders.iter().map(|folder| folder.path().into()).collect();
    let config = SpillConfig { directories, allow_ram: true, ..plain() };
    let store = SpillStore::open_with_faults(config, &faults).unwrap();
    faults.set_free_bytes(1 << 40);
    let pause = faults.pause_in(&folders[0].path().canonicalize().unwrap());

    // The first stripe goes to the first directory. Forced results keep its blocks from merging, so
    // they occupy every thread of their queue.
    let (stuck, blocks) = (store.quota(None).space(), patterns(&mut seeded_rng(), 16, 64 * KIB));
    (0..blocks.len()).for_each(|nth| faults.fail_write(nth, WriteFault::Io));
    let _stream = write(&stuck, &blocks).unwrap();
    assert_round_trip(&store.quota(None).space(), &blocks);
    assert_eq!(stuck.in_flight_bytes(), MIB);
    drop(pause);
    assert!(block_on(stuck.drain(0)).is_err());
}
