//! Spilling needs memory too.

use std::sync::Arc;

use futures::executor::block_on;
use memweir_spill::{
    AsyncOperator, Driver, Error, Merger, OperatorContext, Partitioner, Record, Sorter, Spillable,
    Task,
};
use memweir_testing::seeded_rng;
use memweir_tracker::untracked;

use crate::partitions::{assert_same_rows, partitioning};
use crate::probe::{Log, Probe, add_source, probed};
use crate::sorting::{assert_sorted, awkward_rows, sorting};
use crate::support::*;

/// Once the task has used `after_bytes`, a rival has the driver revoked and keeps every byte that is free.
fn run_beside_a_glutton(rig: &Rig, task: &Task, driver: Driver<Batch>, after_bytes: usize) {
    let (rival, mut taken) = (rig.task_without_store("rival"), Vec::new());
    let take_all = || {
        if task.peak_bytes() >= after_bytes {
            taken.extend(rival.try_reserve(rig.free_bytes(&[task, &rival])));
            drop(rival.try_reserve(4 * KIB));
        }
    };
    run_between(driver, take_all).unwrap();
    assert!(task.profile().operators.iter().any(|operator| operator.revocations > 0));
}

#[test]
fn a_sort_ends_on_its_workspace_while_a_rival_takes_every_freed_byte() {
    let mut rng = seeded_rng();
    for run_bytes in [32 * KIB, usize::MAX] {
        let (rig, output) = (Rig::new(2 * MIB), Output::default());
        let (task, rows) = (rig.task(), awkward_rows(&mut rng, 8000, 0));
        let driver = sorting(&task, small_layout(), run_bytes, &rows, &output);
        run_beside_a_glutton(&rig, &task, driver, 400 * KIB);
        assert_sorted(&output, &rows);
        rig.assert_clean(task);
    }
}

#[test]
fn partitioning_ends_on_its_workspace_while_a_rival_takes_every_freed_byte() {
    let (rig, output) = (Rig::new(2 * MIB), Output::default());
    let (task, rows) = (rig.task(), numbered_rows(&mut seeded_rng(), 8000, 0));
    let driver = partitioning(&task, small_layout(), &rows, 8, &output);
    run_beside_a_glutton(&rig, &task, driver, 400 * KIB);
    assert_same_rows(&output, &rows);
    rig.assert_clean(task);
}

#[test]
fn a_revocation_writes_a_record_that_is_larger_than_the_workspace() {
    let (rig, layout) = (Rig::new(2 * MIB), small_layout());
    let (task, value) = (rig.task(), vec![1; 500 * KIB]);
    let mut driver = new_driver(&task);
    let held = (Sorter::minimum_bytes(layout), layout.workspace_bytes());
    let make = |context: &_| Sorter::new(context, layout, usize::MAX);
    add_body(&mut driver, &task, held, make, async move |_, sorter| {
        sorter.push(1, |_| Record { key: b"", value: &value }).await?;
        while sorter.revocable_bytes() > 0 {
            pause().await;
        }
        assert_eq!(sorter.finish().await?[0].rows(), 1);
        Ok(())
    });
    run_beside_a_glutton(&rig, &task, driver, 500 * KIB);
    rig.assert_clean(task);
}

/// Adds records when it is revoked, as an aggregation does with its table.
struct Flusher(Partitioner);

impl Spillable for Flusher {
    fn revocable_bytes(&self) -> usize {
        self.0.revocable_bytes()
    }

    async fn spill(&self, _: &OperatorContext, _: usize) -> Result<(), Error> {
        self.0.push(&[0; 500], |_| Record { key: b"", value: &[0; 1000] }).await
    }
}

#[test]
fn a_revocation_can_push_to_a_partitioner_that_has_used_up_the_workspace() {
    let (rig, layout) = (Rig::new(MIB), small_layout());
    let task = rig.limited_task(256 * KIB);
    let mut driver = new_driver(&task);
    let make = |context: &_| Flusher(Partitioner::new(context, layout));
    add_body(&mut driver, &task, (0, layout.workspace_bytes()), make, async |_, flusher| {
        flusher.0.push(&[0; 500], |_| Record { key: b"", value: &[0; 1000] }).await?;
        assert_eq!(flusher.0.finish()?[0].rows(), 1000);
        Ok(())
    });
    block_on(driver).unwrap();
    rig.assert_clean(task);
}

#[test]
fn a_partitioner_with_only_a_workspace_is_revoked_however_little_it_holds() {
    let (rig, layout) = (Rig::new(64 * MIB), small_layout());
    let task = rig.limited_task(16 * MIB);
    let pinned = task.tracker("pinned").try_reserve(16 * MIB - 128 * KIB).unwrap();
    let mut driver = new_driver(&task);
    let make = |context: &_| Partitioner::new(context, layout);
    add_body(&mut driver, &task, (0, layout.workspace_bytes()), make, async |_, partitioner| {
        partitioner.push(&[0; 500], |_| Record { key: b"", value: &[0; 1000] }).await
    });
    block_on(driver).unwrap();
    drop(pinned);
    assert!(task.profile().operators[0].spilled());
    rig.assert_clean(task);
}

#[test]
fn growth_above_the_whole_limit_spills_first() {
    let (rig, log) = (Rig::new(64 * MIB), Log::default());
    let task = rig.limited_task(MIB);
    let probe = Probe { growth: 4, ..Probe::new(&log) };
    block_on(probed(&task, probe, 256 * KIB, 4, true)).unwrap();
    assert_eq!((log.count("push"), log.count("start")), (4, 3));
    assert!(task.peak_bytes() <= MIB);

    let mut driver = new_driver(&task);
    let make = |context: &_| Partitioner::new(context, small_layout());
    add_body(&mut driver, &task, (0, 0), make, async |context, partitioner| {
        partitioner.push(&[0; 500], |_| Record { key: b"", value: &[0; 1000] }).await?;
        context.reserve(|| 4 * partitioner.revocable_bytes()).await.map(drop)
    });
    block_on(driver).unwrap();
    rig.assert_clean(task);
}

#[test]
fn thousands_of_runs_merge_in_passes_through_one_file() {
    let (rig, layout, output) = (Rig::new(64 * MIB), small_layout(), Output::default());
    let (task, rows) = (rig.limited_task(2 * MIB), awkward_rows(&mut seeded_rng(), 4000, 0));
    let (mut driver, input, merged) = (new_driver(&task), Arc::clone(&rows), output.clone());
    let held = (SCRATCH_BYTES, Merger::workspace_bytes(layout));
    let make = |context: &_| Merger::new(context, layout);
    add_body(&mut driver, &task, held, make, async move |context, merger| {
        for pair in input.chunks(2) {
            let mut pair = untracked(|| pair.to_vec());
            pair.sort();
            let mut run = partition_of(&pair);
            run.spill(&context)?;
            merger.add([run]);
            context.drain(256 * KIB).await?;
        }
        while let Some(block) = merger.next_block().await? {
            merged.add(&block);
        }
        Ok(())
    });
    block_on(driver).unwrap();
    assert_sorted(&output, &rows);
    assert!(task.profile().operators[0].recursion_depth >= 1);
    assert!(task.peak_bytes() <= 2 * MIB, "{}", task.peak_bytes());
    assert_eq!(rig.store.created_files(), 1);
    rig.assert_clean(task);
}

#[test]
fn an_unspillable_holder_that_pins_the_limit_is_named_without_tiny_spills() {
    let (rig, log) = (Rig::new(64 * MIB), Log::default());
    let task = rig.limited_task(4 * MIB);
    let mut driver = new_driver(&task);
    add_source(&mut driver, &task, 16 * KIB, 1000, true);
    driver.add(&task.stage("hoard"), |context| {
        AsyncOperator::new(&context.clone(), async move |mut port| {
            let _pinned = context.reserve(|| 4 * MIB / 100 * 95).await?;
            while let Some(batch) = port.recv().await {
                port.send(batch).await;
            }
            Ok(())
        })
    });
    driver.add(&task.stage("probe"), |_| Probe::new(&log));
    let error = block_on(driver).unwrap_err().to_string();
    assert!(error.contains("top holders: query/hoard"), "{error}");
    assert_eq!(log.count("start"), 0);
}

#[test]
fn every_limit_above_the_stated_minimum_succeeds() {
    let (rig, layout, output) = (Rig::new(64 * MIB), small_layout(), Output::default());
    let rows = numbered_rows(&mut seeded_rng(), 2500, 0);
    for extra_bytes in (0..24).map(|step| step * step * 1000) {
        for sorts in [false, true] {
            println!("{extra_bytes} above the minimum; sorts: {sorts}");
            let task = rig.task();
            let driver = match sorts {
                true => sorting(&task, layout, 64 * KIB, &rows, &output),
                false => partitioning(&task, layout, &rows, 1, &output),
            };
            let limit_bytes = driver.minimum_bytes() + extra_bytes;
            task.set_limit(Some(limit_bytes));
            block_on(driver).unwrap();
            assert_same_rows(&output, &rows);
            assert!(task.peak_bytes() <= limit_bytes);
            rig.assert_clean(task);
        }
    }
}
