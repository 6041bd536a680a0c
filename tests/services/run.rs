use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use memweir::error::CancelReason;
use memweir::history::TaskOutcome;
use memweir::{MemTracker, TaskKind};
use tokio::task::yield_now;

use super::*;

async fn hold(mib: usize) {
    let _block = block(mib);
    pending().await
}

#[tokio::test]
async fn a_future_that_grows_is_dropped_within_one_poll_of_its_limit() {
    let runtime = runtime();
    let task = limited(&runtime, 16);
    let mut run = pin!(task.run(async {
        let mut blocks = Vec::new();
        for _ in 0..100 {
            blocks.push(block(1));
            yield_now().await;
        }
    }));
    assert_own_limit(&run.as_mut().await.unwrap_err());
    assert!(task.used_bytes() < MIB && task.peak_bytes() < 18 * MIB);
}

#[test]
fn the_last_poll_counts_whether_it_keeps_its_bytes_or_frees_them() {
    let runtime = runtime();
    let (keeps, frees) = (limited(&runtime, 16), limited(&runtime, 16));
    assert_eq!(block_on(keeps.run(async { block(15) })).unwrap().len(), 15 * MIB);
    assert_own_limit(&block_on(keeps.run(async { block(40) })).map(drop).unwrap_err());
    assert_eq!(keeps.used_bytes(), 0);

    let error = block_on(frees.run(async { block(40).len() })).unwrap_err();
    assert_own_limit(&error);
    assert_eq!(error.limit_report().unwrap().used_bytes / MIB, 40);
    drop(frees);
    assert_eq!(runtime.history().ended_tasks[0].outcome, TaskOutcome::OutOfMemory);
}

#[test]
fn a_peak_is_not_held_against_a_task_that_was_allowed_it() {
    let runtime = runtime();
    let spike = |task: &Task| task.run_blocking(|| block(8).len());
    let overcommits = runtime.query("q").limit(MIB).overcommit(true).start().unwrap();
    spike(&overcommits).unwrap();
    spike(&runtime.task(TaskKind::Global, "cache").limit(MIB).start().unwrap()).unwrap();

    let spills = limited(&runtime, 4);
    drop(spills.tracker("sort").revocable());
    spike(&spills).unwrap();

    let lowered = limited(&runtime, 16);
    spike(&lowered).unwrap();
    lowered.set_limit(Some(4 * MIB));
    lowered.run_blocking(|| block(1).len()).unwrap();
    assert_own_limit(&lowered.run_blocking(|| block(9).len()).unwrap_err());
}

#[test]
fn a_cancellation_wakes_each_future_through_its_latest_waker() {
    let runtime = runtime();
    let task = limited(&runtime, 16);
    let (mut first, mut second) = (pin!(task.run(hold(2))), pin!(task.tracker("t").run(hold(2))));
    let [stale, latest, other] = [(); 3].map(|()| Woken::new());
    assert!(stale.poll(first.as_mut()).is_pending() && latest.poll(first.as_mut()).is_pending());
    assert!(other.poll(second.as_mut()).is_pending());
    task.cancel("enough");
    assert!(!stale.is_woken() && latest.is_woken() && other.is_woken());
    assert!(matches!(latest.poll(first), Poll::Ready(Err(MemoryError::Cancelled(_)))));
    assert!(matches!(other.poll(second), Poll::Ready(Err(MemoryError::Cancelled(_)))));
    assert_eq!(task.used_bytes(), 0);
    assert!(block_on(task.run(async { unreachable!("it is not polled") })).is_err());
}

#[test]
fn a_cancellation_that_races_with_the_first_poll_is_not_lost() {
    let runtime = runtime();
    for _ in 0..300 {
        let task = limited(&runtime, 1);
        std::thread::scope(|scope| {
            scope.spawn(|| task.cancel("now"));
            assert!(block_on(task.run(pending::<()>())).is_err());
        });
    }
}

#[test]
fn a_timeout_wakes_a_future_that_waits_for_ever() {
    let runtime = runtime();
    let task = runtime.query("slow").timeout(Duration::from_millis(20)).start();
    let outcome = task.and_then(|task| block_on(task.run(hold(1))));
    let Err(MemoryError::Cancelled(cancellation)) = outcome else { panic!("{outcome:?}") };
    assert!(matches!(cancellation.reason, CancelReason::TimedOut(_)));
}

#[tokio::test]
async fn a_loop_over_a_channel_that_is_always_ready_stops_at_the_end_of_its_budget() {
    let runtime = runtime();
    let task = limited(&runtime, 4);
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    (0..10_000).for_each(|_| sender.send(16 << 10).unwrap());
    let run = task.run(async move {
        let mut blocks = Vec::new();
        while let Some(bytes) = receiver.recv().await {
            blocks.push(vec![0u8; bytes]);
        }
    });
    assert_own_limit(&run.await.unwrap_err());
    assert!(task.peak_bytes() < 7 * MIB);
}

#[test]
fn a_shortage_that_another_task_causes_stops_that_task_alone() {
    let runtime = runtime();
    let (innocent, hog) = (limited(&runtime, 16), runtime.query("hog").start().unwrap());
    let (mut waiting, woken) = (pin!(hog.run(pending::<()>())), Woken::new());
    assert!(woken.poll(waiting.as_mut()).is_pending());
    let _held = hog.in_scope(|| block(300));
    // The first finds the shortage, and the second runs while the hog still holds its bytes.
    for _ in 0..2 {
        assert_eq!(block_on(innocent.run(async { block(8) })).unwrap().len(), 8 * MIB);
    }
    assert!(woken.is_woken() && matches!(woken.poll(waiting), Poll::Ready(Err(_))));
}

#[test]
fn a_reservation_that_waiting_cannot_help_still_fails_at_once() {
    let runtime = runtime();
    let task = limited(&runtime, 4);
    let mut idle = pin!(task.run(pending::<()>()));
    assert!(Woken::new().poll(idle.as_mut()).is_pending());
    let _room = task.try_reserve(3 * MIB).unwrap();
    assert_own_limit(&task.run(task.reserve(2 * MIB)).now_or_never().unwrap().unwrap_err());
}

#[test]
fn a_future_is_dropped_in_its_scope() {
    struct Probe;
    impl Drop for Probe {
        fn drop(&mut self) {
            assert_eq!(MemTracker::current().unwrap().label(), "request");
        }
    }
    let runtime = runtime();
    let task = limited(&runtime, 4);
    let run = |probe: Probe| task.run(async move { drop(probe) });
    drop(run(Probe));
    task.cancel("enough");
    assert!(block_on(run(Probe)).is_err());
}

#[test]
fn code_in_any_scope_of_a_task_finds_it_until_it_ends() {
    let runtime = runtime();
    let task = limited(&runtime, 4);
    let tracker = task.tracker("inner");
    assert!(Task::current().is_none());
    assert_eq!(tracker.in_scope(Task::current).unwrap().id(), task.id());
    let detached = task.detached();
    drop(task);
    assert!(tracker.task().is_none() && detached.task().is_none());
}
