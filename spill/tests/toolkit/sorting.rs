//! The sorter and the merger against the standard library's sort.

use std::sync::Arc;

use fastrand::Rng;
use futures::executor::block_on;
use memweir_spill::{
    Block, Driver, Error, Merger, OperatorContext, Record, RowLayout, Sorter, SpillLayout,
    Spillable, Task,
};
use memweir_testing::seeded_rng;
use memweir_tracker::untracked;

use crate::support::*;

struct Sort {
    sorter: Sorter,
    merger: Merger,
}

impl Spillable for Sort {
    fn revocable_bytes(&self) -> usize {
        self.sorter.revocable_bytes() + self.merger.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        self.merger.spill(context, bytes).await?;
        self.sorter.spill(context, bytes).await
    }
}

pub fn sorting(
    task: &Task,
    layout: SpillLayout,
    run_bytes: usize,
    rows: &Arc<[Row]>,
    output: &Output,
) -> Driver<Batch> {
    let (mut driver, rows, output) = (new_driver(task), Arc::clone(rows), output.clone());
    let held = (Sorter::minimum_bytes(layout), Merger::workspace_bytes(layout));
    let make = |context: &_| Sort {
        sorter: Sorter::new(context, layout, run_bytes),
        merger: Merger::new(context, layout),
    };
    add_body(&mut driver, task, held, make, async move |_, sort| {
        for batch in rows.chunks(500) {
            sort.sorter.push(batch.len(), |row| record(&batch[row])).await?;
            pause().await;
        }
        sort.merger.add(sort.sorter.finish().await?);
        while let Some(block) = sort.merger.next_block().await? {
            output.add(&block);
            pause().await;
        }
        Ok(())
    });
    driver
}

#[track_caller]
pub fn assert_sorted(output: &Output, rows: &[Row]) {
    let (mut found, mut expected) = (output.take(), rows.to_vec());
    assert!(found.is_sorted_by_key(|row| &row.0), "out of order");
    // Ties come in any order.
    found.sort();
    expected.sort();
    assert!(found == expected, "{} rows of {}", found.len(), expected.len());
}

/// Keys that tie on the prefixes that the sorter and the merger compare first.
pub fn awkward_rows(rng: &mut Rng, count: usize, large_odds: u32) -> Arc<[Row]> {
    let (key_kind, common) = (rng.u8(..7), vec![rng.u8(..); rng.usize(..100)]);
    let row = |number: usize| {
        let key = match if key_kind == 6 { rng.u8(..6) } else { key_kind } {
            0 => [&common[..], &rng.u16(..).to_be_bytes()].concat(),
            1 => [vec![rng.u8(..3)], vec![0; rng.usize(..70)]].concat(),
            2 => vec![0xff; rng.usize(..40)],
            3 => vec![0; rng.usize(..2)],
            4 => (0..rng.usize(..60)).map(|_| u8::from(rng.u8(..16) == 0)).collect(),
            _ => (0..rng.usize(..30)).map(|_| rng.u8(..)).collect(),
        };
        let is_large = large_odds > 0 && rng.u32(..large_odds) == 0;
        let repeats = if is_large { rng.usize(480..2000) } else { rng.usize(..20) };
        (key, number.to_be_bytes().repeat(repeats))
    };
    (0..count).map(row).collect()
}

#[test]
fn any_keys_come_out_in_order_under_random_budgets_and_revocations() {
    let (mut rng, mut spills) = (seeded_rng(), 0);
    for _ in 0..30 {
        let layout = SpillLayout::new(rng.usize(..16 * KIB), 1);
        let least_bytes = Sorter::minimum_bytes(layout) + Merger::workspace_bytes(layout);
        let rig = Rig::new(least_bytes + 80 * KIB + rng.usize(..MIB));
        let (count, large_odds) = (rng.usize(..4000), rng.u32(..2) * 100);
        let (task, rows) = (rig.task(), awkward_rows(&mut rng, count, large_odds));
        let (run_bytes, output) = (1 << rng.u32(12..22), Output::default());
        rig.run_harassed(&task, sorting(&task, layout, run_bytes, &rows, &output), &mut rng);
        assert_sorted(&output, &rows);

        let profile = task.profile().operators.remove(0);
        assert_eq!(profile.written_rows, profile.read_rows);
        assert_eq!(profile.spill.written_bytes, profile.spill.read_bytes);
        spills += profile.revocations;
        rig.assert_clean(task);
    }
    assert!(spills > 0);
}

/// Rows whose keys differ in scattered bits, and at times repeat or come in order.
fn fixed_rows(rng: &mut Rng, count: usize, key_bytes: usize) -> Arc<[Row]> {
    let masks: Vec<u8> = (0..key_bytes).map(|_| [0, 0, 1, rng.u8(..)][rng.usize(..4)]).collect();
    let row = |number: usize| {
        (masks.iter().map(|mask| rng.u8(..) & mask).collect(), number.to_be_bytes().to_vec())
    };
    let mut rows: Vec<Row> = (0..count).map(row).collect();
    if rng.u8(..4) == 0 {
        rows.sort();
    }
    rows.into()
}

#[test]
fn ranges_of_any_size_and_blocks_take_turns_under_revocations() {
    let (mut rng, layout, ranged_rows) = (seeded_rng(), small_layout(), Output::default());
    for round in 0..24 {
        let rig = Rig::new(400 * KIB + rng.usize(..MIB));
        let (count, key_bytes) = (rng.usize(1000..4000), rng.usize(..40));
        let (rows, row_layout) = match round % 3 {
            0 => (awkward_rows(&mut rng, count, 300), RowLayout::VARIABLE),
            kind => {
                let row_layout = RowLayout::new(Some(key_bytes), (kind == 1).then_some(8));
                (fixed_rows(&mut rng, count, key_bytes), row_layout)
            }
        };
        let (task, output, run_bytes) = (rig.task(), Output::default(), 1 << rng.u32(12..17));
        let (mut driver, mut sizes) = (new_driver(&task), rng.fork());
        let (input, merged, ranged) = (Arc::clone(&rows), output.clone(), ranged_rows.clone());
        let held = (Sorter::minimum_bytes(layout), Merger::workspace_bytes(layout));
        let make = |context: &_| Sort {
            sorter: Sorter::new(context, layout, run_bytes).with_row_layout(row_layout),
            merger: Merger::new(context, layout).with_shared_reads(),
        };
        add_body(&mut driver, &task, held, make, async move |_, sort| {
            sort.sorter.push(input.len(), |row| record(&input[row])).await?;
            sort.merger.add(sort.sorter.finish().await?);
            let mut readers = Vec::new();
            loop {
                let bytes = 1 << sizes.u32(12..16);
                let range = sort.merger.next_range(Block::try_with_capacity(bytes)?).await?;
                let mut sorted = Block::try_with_capacity(bytes)?;
                assert!(range.sorted()?.all(|record| sorted.push_record(record)));
                let reads = sort.merger.read_ahead();
                // It may run while the merge waits for the same block.
                untracked(|| readers.push(std::thread::spawn(|| reads.run())));
                merged.add(&sorted);
                ranged.add(&sorted);
                if range.rows() == 0 || sizes.u8(..4) == 0 {
                    let Some(block) = sort.merger.next_block().await? else { break };
                    assert_eq!(block.layout(), row_layout);
                    merged.add(&block);
                }
                pause().await;
            }
            readers.into_iter().for_each(|reader| reader.join().unwrap());
            Ok(())
        });
        rig.run_harassed(&task, driver, &mut rng);
        assert_sorted(&output, &rows);
        rig.assert_clean(task);
    }
    assert!(ranged_rows.take().len() > 12_000);
}

#[test]
fn blocks_that_were_read_ahead_are_not_read_again() {
    let (rig, layout, output) = (Rig::new(8 * MIB), small_layout(), Output::default());
    let (task, rows) = (rig.task(), numbered_rows(&mut seeded_rng(), 2000, 0));
    let context = OperatorContext::new(&task.stage("merge"));
    let merger = Merger::new(&context, layout).with_shared_reads();
    let mut run = partition_of(&rows);
    run.spill(&context).unwrap();
    rig.store.wait_idle();
    merger.add([run]);
    let read_blocks = || task.profile().operators[0].spill.read_blocks;
    output.add(&block_on(merger.next_block()).unwrap().unwrap());
    rig.store.wait_idle();
    let before = read_blocks();
    merger.read_ahead().run();
    assert_eq!(read_blocks(), before + 1);
    while let Some(block) = block_on(merger.next_block()).unwrap() {
        output.add(&block);
        merger.read_ahead().run();
    }
    assert_sorted(&output, &rows);
    assert_eq!(read_blocks(), task.profile().operators[0].spill.written_blocks);
}

#[test]
fn a_record_or_a_run_of_another_layout_is_an_error() {
    let (rig, layout) = (Rig::new(MIB), small_layout());
    let context = OperatorContext::new(&rig.task().stage("sort"));
    let run_of = async |key_bytes| {
        let sorter = Sorter::new(&context, layout, MIB);
        let sorter = sorter.with_row_layout(RowLayout::new(key_bytes, None));
        sorter.push(1, |_| Record { key: b"pear", value: b"" }).await?;
        sorter.finish().await
    };
    block_on(async {
        assert!(matches!(run_of(Some(3)).await, Err(Error::Driver(_))));
        let merger = Merger::new(&context, layout);
        merger.add(run_of(Some(4)).await.unwrap());
        merger.add(run_of(None).await.unwrap());
        assert!(matches!(merger.next_block().await, Err(Error::Driver(_))));
    });
}

#[test]
fn with_room_or_without_a_quota_nothing_is_written() {
    let (mut rng, rig, output) = (seeded_rng(), Rig::new(64 * MIB), Output::default());
    for task in [rig.task(), rig.task_without_store("query")] {
        let rows = awkward_rows(&mut rng, 9000, 1000);
        block_on(sorting(&task, small_layout(), 900 * KIB, &rows, &output)).unwrap();
        assert_sorted(&output, &rows);
    }
    assert_eq!((rig.faults.writes(), rig.manager.used_bytes()), (0, 0));
}

#[test]
fn a_run_that_packs_worse_once_sorted_fits_any_limit() {
    // A long and a short record fill a block. Sorted, the long ones have one each.
    let row = |number: usize| (vec![number as u8 % 2], vec![0; 2100 - 150 * (number % 2)]);
    let (rig, rows) = (Rig::new(64 * MIB), (0..200).map(row).collect());
    for limit_bytes in (900 * KIB..1200 * KIB).step_by(20 * KIB) {
        let (task, output) = (rig.limited_task(limit_bytes), Output::default());
        block_on(sorting(&task, small_layout(), usize::MAX, &rows, &output)).unwrap();
        assert_sorted(&output, &rows);
        rig.assert_clean(task);
    }
}

#[test]
fn with_no_directory_a_sort_finishes_under_every_limit_that_it_fits_in() {
    use memweir_spill::{SpillConfig, SpillStore};
    let (rig, rows) = (Rig::new(64 * MIB), numbered_rows(&mut seeded_rng(), 20_000, 0));
    rig.faults.set_default_directories(&["/no such folder".into()]);
    let store = SpillStore::open_with_faults(SpillConfig::default(), &rig.faults).unwrap();
    let finishes = |limit_bytes, spill| {
        let builder = rig.manager.task(memweir_tracker::TaskKind::Query, "q").limit(limit_bytes);
        let task = builder.spill(spill).spill_store(store.clone()).start().unwrap();
        block_on(sorting(&task, small_layout(), usize::MAX, &rows, &Output::default())).is_ok()
    };
    let mut limits =
        std::iter::successors(Some(MIB / 2), |bytes| Some(bytes + bytes / 20)).take(100);
    let least_bytes = limits.find(|&bytes| finishes(bytes, false)).unwrap();
    assert!(least_bytes > MIB / 2 && finishes(least_bytes, true), "{least_bytes}");
}

#[test]
fn a_row_above_the_limit_is_a_clear_error() {
    let (rig, output) = (Rig::new(MIB), Output::default());
    let (task, rows) = (rig.task(), Arc::from([(vec![], vec![0; 2 * MIB])]));
    let error = block_on(sorting(&task, small_layout(), MIB, &rows, &output)).unwrap_err();
    assert!(error.to_string().contains("raise `budget`"), "{error}");
    rig.assert_clean(task);
}

#[test]
fn a_failure_of_each_write_or_read_in_turn_is_an_error_that_leaves_nothing() {
    let (rig, rows) = (Rig::new(MIB), numbered_rows(&mut seeded_rng(), 2500, 0));
    for nth in 0..40 {
        let (task, output) = (rig.limited_task(230 * KIB), Output::default());
        match nth % 2 {
            0 => rig.faults.fail_write(nth / 2, memweir_spill::WriteFault::Io),
            _ => rig.faults.fail_read(nth / 2),
        }
        let result = block_on(sorting(&task, small_layout(), MIB, &rows, &output));
        assert!(matches!(result, Err(Error::Spill(_))), "{result:?}");
        rig.assert_clean(task);
    }
}
