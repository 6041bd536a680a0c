//! A process for each test, and its figures.

use std::process::Command;
use std::sync::Barrier;
use std::thread;

use memweir::Runtime;

pub const MIB: usize = 1 << 20;
const ALONE: &str = "MEMWEIR_TEST_ALONE";

/// Runs the calling test again in a new process, and there runs `test`.
pub fn alone(test: impl FnOnce()) {
    if std::env::var_os(ALONE).is_some() {
        return test();
    }
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&name, "--exact", "--nocapture"]).env(ALONE, "1");
    let output = command.stderr(std::process::Stdio::inherit()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

pub fn runtime(limit_mib: usize) -> Runtime {
    Runtime::builder().memory_limit(limit_mib * MIB).build().unwrap()
}

/// A line of `/proc/self/status`, such as `VmHWM`.
pub fn status_bytes(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[track_caller]
pub fn assert_stayed_under(limit_mib: usize) {
    let peak_bytes = status_bytes("VmHWM");
    assert!(peak_bytes <= limit_mib * MIB, "the peak was {} MiB", peak_bytes / MIB);
}

/// What tasks can have once idle memory has been given back.
pub fn capacity_bytes(runtime: &Runtime) -> usize {
    // A refusal comes only after that.
    let probe = runtime.query("probe").start().unwrap();
    assert!(probe.try_reserve(runtime.limit_bytes()).is_err());
    runtime.capacity_bytes()
}

/// Runs `work` on each of `count` threads, and `then` while they all sleep.
pub fn with_idle_threads<R>(count: usize, work: impl Fn() + Sync, then: impl FnOnce() -> R) -> R {
    let barrier = Barrier::new(count + 1);
    let catch = std::panic::catch_unwind;
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                let outcome = catch(std::panic::AssertUnwindSafe(&work));
                barrier.wait();
                barrier.wait();
                outcome.unwrap();
            });
        }
        barrier.wait();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(then));
        barrier.wait();
        result.unwrap()
    })
}
