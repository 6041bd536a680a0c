//! The sorter and the merger against the standard library's sort.

use std::sync::Arc;

use fastrand::Rng;
use futures::executor::block_on;
use memweir_spill::{Driver, Error, Merger, OperatorContext, Sorter, SpillLayout, Spillable, Task};
use memweir_testing::seeded_rng;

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
