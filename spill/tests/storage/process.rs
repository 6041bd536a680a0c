//! What needs a process of its own. Each test runs itself again as a child.

use std::io::{BufRead, BufReader};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures::executor::block_on;
use memweir_spill::*;
use memweir_testing::seeded_rng;
use memweir_tracker::SpillCache;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::support::*;

const CHILD_FOLDER: &str = "MEMWEIR_TEST_CHILD_FOLDER";

/// The folder to work in, if this process is the child.
fn child_folder() -> Option<PathBuf> {
    env::var_os(CHILD_FOLDER).map(PathBuf::from)
}

fn child(test: &str, folder: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&format!("process::{test}"), "--exact", "--nocapture"]).env(CHILD_FOLDER, folder);
    command
}

#[track_caller]
fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}

/// How many threads and descriptors this process has.
fn held() -> [usize; 2] {
    ["task", "fd"].map(|list| fs::read_dir(format!("/proc/self/{list}")).unwrap().count())
}

#[test]
fn a_kill_leaves_nothing_and_spares_a_neighbour() {
    let blocks = patterns(&mut seeded_rng(), 16, 64 * KIB);
    if let Some(folder) = child_folder() {
        let space = SpillStore::open(config_for(&folder)).unwrap().quota(None).space();
        let _kept = write(&space, &blocks).unwrap();
        // Ends when printing fails, should the parent die first.
        loop {
            assert_round_trip(&space, &blocks);
            println!("spilling");
        }
    }

    let fixture = Fixture::new(Mode::IoUring);
    let space = fixture.space();
    let stream = write(&space, &blocks).unwrap();
    let mut command = child("a_kill_leaves_nothing_and_spares_a_neighbour", fixture.folder.path());
    let mut victim = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
    let was_spilling = lines.any(|line| line.unwrap() == "spilling");
    victim.kill().unwrap();
    victim.wait().unwrap();

    assert!(was_spilling);
    assert_reads(stream.into_reader(&space, 4), &blocks);
    fixture.assert_empty();
}

#[test]
fn threads_and_descriptors_go_with_the_last_handle() {
    let Some(folder) = child_folder() else {
        let test = "threads_and_descriptors_go_with_the_last_handle";
        return assert_passes(&mut child(test, folder().path()));
    };
    let before = held();
    for io in [IoChoice::Auto, IoChoice::Direct, IoChoice::Threads] {
        let space = SpillStore::open(SpillConfig { io, ..config_for(&folder) })
            .unwrap()
            .quota(None)
            .space();
        assert!(held()[0] > before[0]);
        // The last handle is now in a queued write.
        drop((write(&space, &[vec![1; 10]]).unwrap(), space));

        let deadline = Instant::now() + Duration::from_secs(60);
        while held() != before {
            assert!(Instant::now() < deadline, "{:?} against {before:?}", held());
            thread::yield_now();
        }
    }
}

#[test]
fn a_disk_s_threads_go_with_the_last_sibling_on_it() {
    let Some(folder) = child_folder() else {
        let test = "a_disk_s_threads_go_with_the_last_sibling_on_it";
        return assert_passes(&mut child(test, folder().path()));
    };
    let (store, in_ram) = (SpillStore::open(config_for(&folder)).unwrap(), folder_in_ram());
    let before = held();
    let sibling = store.sibling_in(&[in_ram.path().into()]).unwrap();
    assert!(held()[0] > before[0]);
    drop(sibling);
    let deadline = Instant::now() + Duration::from_secs(60);
    while held()[0] > before[0] {
        assert!(Instant::now() < deadline, "{:?} against {before:?}", held());
        thread::yield_now();
    }
}

#[test]
fn cached_bytes_are_dirty_only_until_they_are_evicted_or_closed() {
    if child_folder().is_none() {
        let test = "cached_bytes_are_dirty_only_until_they_are_evicted_or_closed";
        return assert_passes(&mut child(test, folder().path()));
    }
    let (fixture, blocks) = (Fixture::new(Mode::Cached), [vec![1; 4 * KIB]]);
    let counts = || [SpillCache::cached_bytes(), SpillCache::dirty_bytes()];
    let space = fixture.space();
    let kept = write(&space, &blocks).unwrap();
    (0..3).for_each(|_| assert_round_trip(&space, &blocks));
    assert_eq!(counts(), [8192, 8192]);

    fixture.faults.set_spare_bytes(0);
    fixture.store.wait_idle();
    assert_eq!(counts(), [8192, 0]);
    fixture.faults.set_spare_bytes(1 << 40);
    assert_round_trip(&space, &blocks);
    assert_eq!(counts(), [8192, 4096]);
    drop(kept);
    fixture.assert_empty();
    assert_eq!(counts(), [0, 0]);
}

#[test]
fn a_thousand_siblings_cost_no_thread_and_no_descriptor() {
    let Some(folder) = child_folder() else {
        let test = "a_thousand_siblings_cost_no_thread_and_no_descriptor";
        return assert_passes(&mut child(test, folder().path()));
    };
    let store = SpillStore::open(config_for(&folder)).unwrap();
    assert_round_trip(&store.quota(None).space(), &[vec![1; 10]]);
    store.wait_idle();
    // The kernel's own workers for a ring come and go, and are listed as threads.
    let ours = || {
        let threads = fs::read_dir("/proc/self/task").unwrap();
        let names = threads.filter_map(|t| fs::read_to_string(t.ok()?.path().join("comm")).ok());
        (names.filter(|name| !name.starts_with("iou-")).count(), held()[1])
    };
    let before = ours();
    let siblings = (0..1000).map(|session| {
        let directory = folder.join(session.to_string());
        fs::create_dir(&directory).unwrap();
        store.sibling_in(&[directory]).unwrap()
    });
    let siblings: Vec<_> = siblings.collect();
    for sibling in siblings.iter().step_by(50) {
        assert_round_trip(&sibling.quota(None).space(), &[vec![1; 10]]);
    }
    store.wait_idle();
    let after = ours();
    assert!(after.0 <= before.0 && after.1 == before.1, "{after:?} against {before:?}");
}

#[test]
fn a_forked_child_cannot_use_its_parent_s_key() {
    if child_folder().is_none() {
        let test = "a_forked_child_cannot_use_its_parent_s_key";
        return assert_passes(&mut child(test, folder().path()));
    }
    let (fixture, blocks) = (Fixture::new(Mode::Threads), [vec![0; 4 * KIB]]);
    let space = fixture.space();
    let mut stream = write(&space, &blocks).unwrap();
    fixture.store.wait_idle();

    // SAFETY: the child runs only the checks below, and then exits without unwinding.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let checks = panic::catch_unwind(AssertUnwindSafe(|| {
            let refusals = [
                stream.append(&space, block(b"row")).err(),
                block_on(stream.reader(&space, 0).next_block()).err(),
                fixture.store.sibling_in(&[env::temp_dir()]).err(),
            ];
            assert!(refusals.iter().all(|error| matches!(error, Some(SpillError::Forked))));
        }));
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(checks.is_err().into()) };
    }
    let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_reads(stream.into_reader(&space, 0), &blocks);
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let Some(folder) = child_folder() else {
        let test = "a_limit_on_file_size_is_an_error_and_not_a_signal";
        return assert_passes(&mut child(test, folder().path()));
    };
    let blocks = patterns(&mut seeded_rng(), 17, 64 * KIB);
    for (limit_bytes, fitting) in [(MIB as u64 + 100, 16), (0, 0)] {
        setrlimit(
            Resource::Fsize,
            Rlimit { current: Some(limit_bytes), maximum: Some(limit_bytes) },
        )
        .unwrap();
        let store = SpillStore::open(config_for(&folder)).unwrap();
        let space = store.quota(None).space();
        let error = write(&space, &blocks).unwrap_err();
        assert!(matches!(error, SpillError::DiskFull { .. }), "{error}");
        assert!(error.to_string().starts_with("the limit on file size is reached"), "{error}");
        assert!(block_on(space.drain(0)).is_err());
        assert_eq!(store.used_bytes(), 0);
        assert_round_trip(&store.quota(None).space(), &blocks[..fitting]);
    }
}

#[test]
fn too_few_descriptors_are_called_that_wherever_a_file_is_opened() {
    let Some(folder) = child_folder() else {
        let test = "too_few_descriptors_are_called_that_wherever_a_file_is_opened";
        return assert_passes(&mut child(test, folder().path()));
    };
    let blocks = [vec![1; 10]];
    for mode in MODES {
        let fixture = Fixture::new(mode);
        let (space, usual) = (fixture.space(), getrlimit(Resource::Nofile));
        setrlimit(Resource::Nofile, Rlimit { current: Some(1), ..usual }).unwrap();
        let stream = write(&space, &blocks).unwrap();
        let errors = [
            block_on(space.drain(0)).unwrap_err(),
            block_on(stream.into_reader(&space, 0).next_block()).unwrap_err(),
            SpillStore::open(config_for(&folder)).unwrap_err(),
            SpillStore::open(SpillConfig::default()).unwrap_err(),
            fixture.store.sibling_in(std::slice::from_ref(&folder)).unwrap_err(),
        ];
        setrlimit(Resource::Nofile, usual).unwrap();
        for error in errors {
            assert!(matches!(error, SpillError::TooManyOpenFiles { .. }), "{error}");
            assert!(error.to_string().contains("ulimit -n"), "{error}");
        }
        assert_round_trip(&fixture.space(), &blocks);
        fixture.assert_empty();
    }
}

#[test]
fn the_default_directory_is_on_disk_when_the_temporary_one_is_not() {
    if child_folder().is_some() {
        let store = SpillStore::open(SpillConfig::default()).unwrap();
        return assert!(store.directories().all(|directory| !is_tmpfs(directory)));
    }
    let folder = folder();
    for temporary in [Path::new("/dev/shm"), &folder.path().join("absent")] {
        let test = "the_default_directory_is_on_disk_when_the_temporary_one_is_not";
        let mut command = child(test, folder.path());
        assert_passes(command.env("TMPDIR", temporary).env("XDG_CACHE_HOME", folder.path()));
    }
}

#[test]
fn small_blocks_of_many_streams_go_out_as_few_writes() {
    let Some(folder) = child_folder() else {
        let test = "small_blocks_of_many_streams_go_out_as_few_writes";
        return assert_passes(&mut child(test, folder().path()));
    };
    let write_calls = || -> usize {
        let counters = fs::read_to_string("/proc/self/io").expect("this test needs I/O accounting");
        counters.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap().parse().unwrap()
    };
    let (faults, blocks) = (SpillFaults::new(), patterns(&mut seeded_rng(), 512, 4 * KIB));
    let config = SpillConfig { io: IoChoice::Threads, ..config_for(&folder) };
    let space = SpillStore::open_with_faults(config, &faults).unwrap().quota(None).space();
    let before = write_calls();

    let pause = faults.pause();
    let _streams: Vec<_> = blocks.chunks(1).map(|one| write(&space, one).unwrap()).collect();
    drop(pause);
    block_on(space.drain(0)).unwrap();
    // Whatever each of the four threads took before it was held, then 512 KiB at a time.
    assert!(write_calls() - before <= 4 + 4);
}
