//! A process that forks, or is stopped.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use memweir::error::SettingsError;
use memweir::{MemoryError, Runtime};

use crate::support::*;

/// Runs `child` in a forked process, and `meanwhile` here with its id. Says whether `child` returned.
fn fork(child: impl FnOnce(), meanwhile: impl FnOnce(libc::pid_t)) -> bool {
    // SAFETY: the child uses only memweir and the heap, which allow for a fork, and never returns.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::alarm(60);
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into(),
            );
        }
        meanwhile(id);
        let mut status = -1;
        libc::waitpid(id, &mut status, 0) == id && status == 0
    }
}

#[test]
fn a_forked_child_is_told_at_once_and_can_build_a_runtime_of_its_own() {
    alone(|| {
        let parents = runtime(256);
        let (holder, inherited) =
            (parents.query("a").start().unwrap(), parents.query("b").start().unwrap());
        let _held = holder.try_reserve(150 * MIB).unwrap();
        let child = || {
            assert!(matches!(parents.query("c").start(), Err(MemoryError::Forked)));
            assert!(matches!(inherited.reserve_blocking(150 * MIB), Err(MemoryError::Forked)));
            drop(inherited);
            assert!(matches!(parents.set_limit(128 * MIB), Err(SettingsError::Forked)));
            parents.collect();
            assert!(parents.snapshot().tasks.is_empty() && parents.history().samples.is_empty());
            let own = runtime(256);
            let _outside = std::hint::black_box(vec![1u8; 100 * MIB]);
            assert!((100 * MIB..140 * MIB).contains(&capacity_bytes(&own)));
        };
        assert!(fork(child, |_| {}));
    });
}

#[test]
fn a_stop_that_outlasts_every_deadline_cancels_nothing() {
    alone(|| {
        const DEADLINE: Duration = Duration::from_millis(1500);
        let child = || {
            let runtime =
                Runtime::builder().budget(100 * MIB).wait_timeout(DEADLINE).build().unwrap();
            let start = |label| runtime.query(label).timeout(DEADLINE).start().unwrap();
            let (holder, asker) = (start("holder"), start("asker"));
            let held = holder.try_reserve(80 * MIB).unwrap();
            let mut waiting = pin!(asker.reserve(80 * MIB));
            assert!(waiting.as_mut().now_or_never().is_none());
            // SAFETY: it has no preconditions.
            unsafe { libc::raise(libc::SIGSTOP) };
            runtime.collect();
            assert!(holder.cancellation().is_none());
            drop(held);
            assert!(futures::executor::block_on(waiting).is_ok());
        };
        // SAFETY: the calls take the id of this test's own child.
        let meanwhile = |id| unsafe {
            libc::waitpid(id, &mut 0, libc::WUNTRACED);
            // The length of the stop is this test's input. Nothing is waited for.
            std::thread::sleep(DEADLINE + Duration::from_millis(500));
            libc::kill(id, libc::SIGCONT);
        };
        assert!(fork(child, meanwhile));
    });
}
