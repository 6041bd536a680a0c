//! Memory on its way to disk counts as freed, for everyone but the operator that is writing it.

use futures::executor::block_on;
use memweir_spill::{Driver, Partitioner, Record, Sorter, SpillLayout, Task};
use memweir_testing::seeded_rng;

use crate::probe::Log;
use crate::support::*;

/// Sorts so many rows of 1,000 bytes, notes "filled", and ends once `log` has "end".
fn sorting(task: &Task, rows: usize, log: &Log) -> Driver<Batch> {
    let (mut driver, layout, log) = (new_driver(task), SpillLayout::new(32 * KIB, 1), log.clone());
    let held = (Sorter::minimum_bytes(layout), layout.workspace_bytes());
    let make = |context: &_| Sorter::new(context, layout, usize::MAX);
    add_body(&mut driver, task, held, make, async move |_, sorter| {
        sorter.push(rows, |_| Record { key: b"key", value: &[0; 1000] }).await?;
        log.note("filled");
        while log.count("end") == 0 {
            pause().await;
        }
        assert_eq!(sorter.finish().await?.iter().map(|run| run.rows()).sum::<u64>(), rows as u64);
        Ok(())
    });
    driver
}

/// Lowers the limit to 2 MiB while the first writes of `driver` are held back, and then finishes it.
#[track_caller]
fn assert_survives_a_lower_limit(rig: &Rig, task: Task, mut driver: Driver<Batch>) {
    let paused = rig.faults.pause();
    poll_until(&mut driver, || rig.faults.writes() > 0);
    assert!(task.used_bytes() > 4 * MIB);
    rig.manager.set_limit(2 * MIB).unwrap();
    task.checkpoint().unwrap();
    drop(paused);
    block_on(driver).unwrap();
    rig.assert_clean(task);
}

#[test]
fn the_limit_is_lowered_while_a_sorter_writes_a_run() {
    let (rig, log) = (Rig::new(8 * MIB), Log::default());
    let task = rig.task();
    let driver = sorting(&task, 10_000, &log);
    log.note("end");
    assert_survives_a_lower_limit(&rig, task, driver);
}

#[test]
fn the_limit_is_lowered_while_a_revocation_frees_more_than_was_requested() {
    let (rig, log) = (Rig::new(8 * MIB), Log::default());
    let task = rig.task();
    let mut driver = sorting(&task, 6000, &log);
    poll_until(&mut driver, || log.count("filled") > 0);
    assert!(rig.task_without_store("rival").try_reserve(rig.free_bytes(&[&task]) + 1).is_err());
    log.note("end");
    assert_survives_a_lower_limit(&rig, task, driver);
}

#[test]
fn the_limit_is_lowered_while_a_partition_is_written() {
    let rig = Rig::new(16 * MIB);
    let (task, rows) = (rig.task(), numbered_rows(&mut seeded_rng(), 50_000, 0));
    let mut driver = new_driver(&task);
    let make = |context: &_| Partitioner::new(context, small_layout());
    add_body(&mut driver, &task, (0, 0), make, async move |context, _| {
        partition_of(&rows).spill(&context)?;
        context.drain(0).await
    });
    assert_survives_a_lower_limit(&rig, task, driver);
}

#[test]
fn an_operator_never_waits_for_its_own_freeing_bytes() {
    let (rig, log) = (Rig::new(8 * MIB), Log::default());
    let (task, noted) = (rig.task(), log.clone());
    let mut driver = new_driver(&task);
    let make = |context: &_| Partitioner::new(context, small_layout());
    add_body(&mut driver, &task, (0, 0), make, async move |context, _| {
        let buffer = vec![1u8; 6 * MIB];
        let _freeing = context.freeing(buffer.len());
        pause().await;
        assert!(context.reserve_or_spill(|| 4 * MIB).await?.is_none());
        noted.note("declined");
        pause().await;
        context.reserve(|| 4 * MIB).await.map(drop)
    });
    // Each answer takes a poll or two, where a wait for itself would last until `wait_timeout`.
    let end = (0..20).map(|_| poll_once(&mut driver)).find(|poll| poll.is_ready());
    assert!(matches!(end, Some(std::task::Poll::Ready(Err(_)))), "{end:?}");
    assert_eq!(log.count("declined"), 1);
}
