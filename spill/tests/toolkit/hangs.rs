//! Waits that must end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use futures::executor::block_on;
use futures::future::join_all;
use memweir_spill::{Partitioner, Record, Sorter, SpillLayout, Spillable};
use memweir_testing::seeded_rng;

use crate::probe::{Fault, Log, Probe, probed};
use crate::support::*;

#[test]
fn every_waiter_wakes_when_the_nth_revocation_goes_wrong() {
    use Fault::*;
    let rig = Rig::new(MIB);
    for fault in [FailStart, FailIo, FailFinish, Panic, Stall] {
        for nth in 0..4 {
            println!("{fault:?} in revocation {nth}");
            let (task, log) = (rig.task(), Log::default());
            let probe = Probe { fault: Some((fault, nth)), ..Probe::new(&log) };
            let mut driver = probed(&task, probe, 64 * KIB, usize::MAX, true);
            let peer = probed(&task, Probe::default(), 0, 0, false);
            let neighbour = rig.task_without_store("neighbour");
            // Only the end of the whole task can make room for this.
            let waiter = neighbour.reserve(MIB);
            let pinned = task.try_reserve(KIB).unwrap();
            thread::scope(|scope| {
                let peer = scope.spawn(move || (block_on(peer), drop(pinned)).0);
                let waiter = scope.spawn(|| block_on(waiter).map(|room| room.bytes()));
                if fault == Stall {
                    poll_until(&mut driver, || log.count("start") > nth);
                    drop(driver);
                } else {
                    let outcome = catch_unwind(AssertUnwindSafe(|| block_on(driver)));
                    assert_eq!(
                        outcome.ok().map(|end| end.is_err()),
                        (fault != Panic).then_some(true)
                    );
                }
                assert_eq!(log.count("start"), nth + 1);
                assert!(peer.join().unwrap().is_err());
                // The task's record of its failure is the last of its memory.
                drop(task);
                assert_eq!(waiter.join().unwrap().unwrap(), MIB);
            });
            assert_eq!(rig.manager.used_bytes(), 0);
        }
    }
}

#[test]
fn a_blocked_sorter_is_woken_and_revoked_for_a_neighbour() {
    let (rig, layout) = (Rig::new(64 * MIB), SpillLayout::new(32 * KIB, 1));
    let (task, (filled, is_filled)) = (rig.task(), mpsc::channel());
    let (release, released) = futures::channel::oneshot::channel();
    let mut driver = new_driver(&task);
    let held = (Sorter::minimum_bytes(layout), layout.workspace_bytes());
    let make = |context: &_| Sorter::new(context, layout, usize::MAX);
    add_body(&mut driver, &task, held, make, async move |_, sorter| {
        sorter.push(4000, |_| Record { key: b"key", value: &[0; 1000] }).await?;
        filled.send(()).unwrap();
        released.await.unwrap();
        assert_eq!(sorter.finish().await?.iter().map(|run| run.rows()).sum::<u64>(), 4000);
        Ok(())
    });
    let sorter = thread::spawn(|| block_on(driver));
    is_filled.recv().unwrap();
    let budget_bytes = (task.used_bytes() + task.reserved_bytes()) / 99 * 100;
    rig.manager.set_limit(budget_bytes).unwrap();

    let room = rig.task_without_store("neighbour").reserve_blocking(budget_bytes / 50).unwrap();
    release.send(()).unwrap();
    sorter.join().unwrap().unwrap();
    assert_eq!(task.profile().operators[0].revocations, 1);
    drop((room, is_filled));
    rig.assert_clean(task);
}

#[test]
fn a_consumer_that_ends_early_leaves_the_others_to_finish() {
    let (rig, layout) = (Rig::new(MIB), small_layout());
    let (task, rows) = (rig.task(), numbered_rows(&mut seeded_rng(), 2000, 0));
    let outputs = [0; 3].map(|_| Output::default());
    let drivers = outputs.iter().enumerate().map(|(index, output)| {
        let (mut driver, rows, output) = (new_driver(&task), Arc::clone(&rows), output.clone());
        let held = (SCRATCH_BYTES, layout.workspace_bytes());
        let make = |context: &_| Partitioner::spilling(context, layout, 0);
        add_body(&mut driver, &task, held, make, async move |context, partitioner| {
            partitioner.push(&vec![0; rows.len()], |row| record(&rows[row])).await?;
            let mut reader = partitioner.finish()?.remove(0).into_reader(&context, 32 * KIB);
            while let Some(block) = reader.next_block().await? {
                output.add(&block);
                if index == 0 {
                    break;
                }
            }
            Ok(())
        });
        driver
    });
    block_on(join_all(drivers)).into_iter().for_each(Result::unwrap);
    let [early, second, third] = outputs.map(|output| output.take());
    assert!(!early.is_empty() && early.len() < rows.len());
    assert!(second == *rows && third == *rows);
    rig.assert_clean(task);
}

#[test]
fn a_busy_task_may_use_what_a_hundred_idle_ones_do_not() {
    let (rig, idle_log, log) = (Rig::new(16 * MIB), Log::default(), Log::default());
    let mut idle: Vec<_> =
        (0..100).map(|_| probed(&rig.task(), Probe::new(&idle_log), 100, 1, false)).collect();
    for (index, driver) in idle.iter_mut().enumerate() {
        poll_until(driver, || idle_log.count("push") > index);
    }
    let task = rig.task();
    block_on(probed(&task, Probe::new(&log), 100 * KIB, 100, true)).unwrap();
    assert!(task.peak_bytes() >= 10_000 * KIB);
    assert_eq!(log.count("start"), 0);
}

#[test]
fn a_task_is_not_stuck_while_its_writes_are_about_to_free_memory() {
    let (rig, log) = (Rig::new(8 * MIB), Log::default());
    let (task, rows) = (rig.limited_task(MIB), numbered_rows(&mut seeded_rng(), 6000, 0));
    let (mut driver, noted) = (new_driver(&task), log.clone());
    let make = |context: &_| Partitioner::new(context, small_layout());
    add_body(&mut driver, &task, (0, 0), make, async move |context, partitioner| {
        partition_of(&rows).spill(&context)?;
        assert_eq!(partitioner.revocable_bytes(), 0);
        noted.note("waits");
        context.reserve(|| 900 * KIB).await.map(drop)
    });
    let paused = rig.faults.pause();
    poll_until(&mut driver, || log.count("waits") > 0);
    assert!(poll_once(&mut driver).is_pending() && memweir_spill::Error::of(&task).is_none());
    drop(paused);
    block_on(driver).unwrap();
    rig.assert_clean(task);
}
