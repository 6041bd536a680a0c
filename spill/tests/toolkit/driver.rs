//! What a driver guarantees its operators, its peers and its host.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Barrier};
use std::task::{Poll, Wake, Waker};
use std::thread;

use futures::executor::block_on;
use futures::future::join_all;
use memweir_spill::{AsyncOperator, Error, Latch, OperatorContext, Partitioner, Task};
use memweir_testing::seeded_rng;
use memweir_tracker::Lock;

use crate::probe::{Log, Probe, add_source, probed};
use crate::support::*;

#[test]
fn calls_come_in_order_and_are_counted() {
    let (rig, log) = (Rig::new(MIB), Log::default());
    let task = rig.task();
    block_on(probed(&task, Probe::new(&log), 1000, 2, true)).unwrap();
    assert_eq!(log.text(), "pull push pull push pull end pull pull");

    let [source, probe] = task.profile().operators.try_into().unwrap();
    assert_eq!((source.input_rows, source.output_rows), (0, 2000));
    assert_eq!((probe.input_rows, probe.output_rows, probe.drivers), (2000, 7, 1));
    assert_eq!((probe.revocations, probe.spilled(), probe.used_bytes), (0, false, 0));
    assert!(probe.peak_bytes >= 2000 && source.peak_bytes < 1000);
    rig.assert_clean(task);
}

#[test]
fn counts_from_many_threads_are_exact_and_cost_the_task_nothing() {
    const THREADS: u64 = 200;
    let rig = Rig::new(MIB);
    let task = rig.task();
    // More instances than a thread has batches, taken in turn from two stages.
    let stages = ["a", "b"].map(|label| task.stage(label));
    let contexts: Vec<_> = (0..20).map(|nth| OperatorContext::new(&stages[nth % 2])).collect();
    let rows = || task.profile().operators.iter().map(|o| o.output_rows).collect::<Vec<_>>();
    let counted = Barrier::new(THREADS as usize + 1);
    let (while_alive, used_bytes) = thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                task.in_scope(|| (0..101).for_each(|nth| contexts[nth / 2 % 20].count_output(1)));
                counted.wait();
                counted.wait();
                task.in_scope(|| contexts[1].count_output(1));
            });
            // Reading meanwhile must neither lose a count nor add one twice.
            rows();
        }
        counted.wait();
        let seen = (rows(), task.used_bytes());
        counted.wait();
        seen
    });
    assert_eq!((while_alive, used_bytes), (vec![51 * THREADS, 50 * THREADS], 0));
    assert_eq!(rows(), [51 * THREADS; 2]);
    drop((contexts, stages));
    rig.assert_clean(task);
}

#[test]
fn force_spill_revokes_after_each_input_batch_and_never_after_the_end() {
    let (rig, log) = (Rig::new(MIB), Log::default());
    let task = rig.forced_task();
    block_on(probed(&task, Probe::new(&log), 1000, 2, true)).unwrap();
    let batch = "push pull start io finish";
    assert_eq!(log.text(), format!("pull {batch} {batch} end pull pull"));
    assert_eq!(task.profile().operators[1].revocations, 2);
    rig.assert_clean(task);
}

#[test]
fn a_task_that_may_not_spill_is_never_revoked() {
    let (rig, log) = (Rig::new(MIB), Log::default());
    let builder = rig.manager.task(memweir_tracker::TaskKind::Query, "query").spill(false);
    let task = builder.force_spill(true).start().unwrap();
    let error = block_on(probed(&task, Probe::new(&log), 64 * KIB, 100, true)).unwrap_err();
    assert!(error.to_string().contains("turn `spill` on"), "{error}");
    assert_eq!(log.count("start"), 0);
}

#[test]
fn a_stopped_driver_gives_its_memory_back_and_spares_its_task() {
    for is_polled_again in [true, false] {
        let (rig, log, stop) = (Rig::new(MIB), Log::default(), Latch::new());
        let (task, wanted) = (rig.task(), stop.guard());
        let mut driver = probed(&task, Probe::new(&log), 1000, 2, false);
        driver.stop_on(&stop);
        poll_until(&mut driver, || log.count("push") == 2);

        drop(wanted);
        if is_polled_again {
            block_on(&mut driver).unwrap();
            assert_eq!(task.profile().operators[1].used_bytes, 0);
        }
        drop(driver);
        assert_eq!(log.count("end"), 0);
        block_on(probed(&task, Probe::new(&log), 1000, 2, true)).unwrap();
        rig.assert_clean(task);
    }
}

#[test]
fn a_gated_driver_takes_its_minimum_and_workspace_only_once_its_gate_opens() {
    let (rig, log, gate) = (Rig::new(MIB), Log::default(), Latch::new());
    let task = rig.task();
    let probe = Probe { minimum_bytes: 100 * KIB, workspace_bytes: 200 * KIB, ..Probe::new(&log) };
    let (mut first, mut second) = (new_driver(&task), probed(&task, probe, 0, 0, false));
    assert_eq!(second.start_after(&gate).minimum_bytes(), 300 * KIB + task.used_bytes());
    add_source(first.hold(&gate), &task, 1, 1, true);

    assert!(poll_once(&mut second).is_pending());
    assert_eq!((task.reserved_bytes(), log.count("pull")), (0, 0));
    block_on(first).unwrap();
    poll_until(&mut second, || log.count("pull") > 0);
    assert!((295 * KIB..=300 * KIB).contains(&task.reserved_bytes()));
    drop(second);
    assert_eq!(task.reserved_bytes(), 0);
}

#[test]
fn an_operator_that_ends_early_drops_those_before_it() {
    let rig = Rig::new(MIB);
    let task = rig.task();
    let mut driver = new_driver(&task);
    add_source(&mut driver, &task, 1, usize::MAX, true);
    driver.add(&task.stage("limit"), |context| {
        AsyncOperator::new(&context, async |mut port| {
            port.recv().await;
            Ok(())
        })
    });
    block_on(driver).unwrap();
    assert_eq!(task.profile().operators[0].output_rows, 1);
    rig.assert_clean(task);
}

#[test]
fn all_drivers_end_with_the_first_error() {
    let (rig, gate) = (Rig::new(MIB), Latch::new());
    let task = rig.task();
    let mut drivers = [0; 2].map(|_| probed(&task, Probe::default(), 1, 1, false));
    drivers[1].start_after(&gate);
    let mut failing = new_driver(&task);
    failing.hold(&gate).add(&task.stage("bad"), |context| {
        AsyncOperator::new(&context, async |_| Err(Error::operator("bad row")))
    });
    for result in block_on(join_all(drivers.into_iter().chain([failing]))) {
        assert_eq!(result.unwrap_err().to_string(), "bad row");
    }
}

#[test]
fn a_dropped_driver_fails_its_peers() {
    let rig = Rig::new(MIB);
    let task = rig.task();
    let [mut peer, dropped] = [0; 2].map(|_| probed(&task, Probe::default(), 1, 1, false));
    assert!(poll_once(&mut peer).is_pending());
    drop(dropped);
    assert!(matches!(block_on(peer), Err(Error::Driver(_))));
}

#[test]
fn a_first_operator_that_wants_input_is_an_error() {
    let rig = Rig::new(MIB);
    let task = rig.task();
    let mut driver = new_driver(&task);
    driver.add(&task.stage("probe"), |_| Probe::default());
    assert!(matches!(block_on(driver), Err(Error::Driver(_))));
}

/// Notes whether its task had failed when it was woken, as a peer on another thread would see it.
struct Witness(Task, Lock<Option<bool>>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        *self.1.lock() = Some(Error::of(&self.0).is_some());
    }
}

#[test]
fn a_body_that_fails_or_panics_cancels_the_task_before_its_latch_opens() {
    for panics in [false, true] {
        let (rig, latch) = (Rig::new(MIB), Latch::new());
        let (task, guard) = (rig.task(), latch.guard());
        let witness = Arc::new(Witness(task.clone(), Lock::default()));
        let waker = Waker::from(Arc::clone(&witness));
        assert!(latch.poll_open(&mut std::task::Context::from_waker(&waker)).is_pending());

        let mut driver = new_driver(&task);
        driver.add(&task.stage("build"), |context| {
            AsyncOperator::new(&context, async move |_| {
                let _guard = guard;
                if panics { resume_unwind(Box::new(())) } else { Err(Error::operator("bad row")) }
            })
        });
        let outcome = catch_unwind(AssertUnwindSafe(|| block_on(&mut driver)));
        assert_eq!(outcome.is_err(), panics);
        assert_eq!(*witness.1.lock(), Some(true));
    }
}

#[test]
fn a_driver_ends_only_once_its_writes_have() {
    let (rig, log) = (Rig::new(MIB), Log::default());
    let (task, rows, noted) = (rig.task(), numbered_rows(&mut seeded_rng(), 100, 0), log.clone());
    let mut driver = new_driver(&task);
    let make = |context: &_| Partitioner::new(context, small_layout());
    add_body(&mut driver, &task, (0, 0), make, async move |context, _| {
        partition_of(&rows).spill(&context)?;
        noted.note("done");
        Ok(())
    });
    let paused = rig.faults.pause();
    poll_until(&mut driver, || log.count("done") > 0);
    assert!(matches!(poll_once(&mut driver), Poll::Pending));
    drop(paused);
    block_on(driver).unwrap();
    assert_eq!(task.used_bytes(), 0);
    rig.assert_clean(task);
}
