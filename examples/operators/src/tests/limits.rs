//! A plan finishes in its minimum, and under every budget above it.

use arrow::array::RecordBatch;
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use crate::error::Result;
use crate::{Aggregate, Flow, Join, JoinType, Plan, SortKey, WindowFunction};

pub type Query = fn(&Plan, &RecordBatch) -> Result<Flow>;

/// One query for each operator that spills, over a [`keyed`] table.
pub const JOIN: Query = |plan, table| {
    input(plan, table).join(input(plan, table), &Join::new(JoinType::Full, &[("id", "key")]))
};
pub const AGGREGATE: Query = |plan, table| {
    input(plan, table)
        .aggregate(&["key"], &[Aggregate::Min("note".into()), Aggregate::Max("note".into())])
};
pub const EXCEPT: Query =
    |plan, table| input(plan, table).except(input(plan, &table.slice(0, table.num_rows() / 2)));
pub const SORT: Query = |plan, table| input(plan, table).sort(&[SortKey::descending("note")]);
pub const WINDOW: Query = |plan, table| {
    let functions = [WindowFunction::Rank, WindowFunction::Sum("key".into())];
    input(plan, table).window(&[], &[SortKey::ascending("key")], &functions)
};
pub const SHARE: Query = |plan, table| input(plan, table).share().map(|[only]| only);
pub const QUERIES: [Query; 6] = [JOIN, AGGREGATE, EXCEPT, SORT, WINDOW, SHARE];

fn climb(query: Query) {
    let table = keyed(1200, 400, |id| Some(id * 7 % 1000));
    let expected = ROOMY.run(|plan| query(plan, &table));
    assert!(!expected.spilled());
    // The seed shifts the rungs, so that runs together try the budgets between them.
    let shift_bytes = seeded_rng().usize(..24 << 10);
    let mut spills = 0;
    for rung in 0..24 {
        let spare_bytes = if rung == 0 { 0 } else { (rung - 1) * (24 << 10) + shift_bytes };
        let run =
            Setup { drivers: 1 + rung % 2, spare_bytes, ..TIGHT }.run(|plan| query(plan, &table));
        run.assert_rows(&expected.rows);
        assert!(
            run.profile.peak_bytes <= run.budget_bytes,
            "{} bytes of {} at rung {rung}",
            run.profile.peak_bytes,
            run.budget_bytes
        );
        spills += usize::from(run.spilled());
    }
    assert!(spills > 0);
}

#[test]
fn join_at_every_budget() {
    climb(JOIN);
}

#[test]
fn aggregate_at_every_budget() {
    climb(AGGREGATE);
}

#[test]
fn except_at_every_budget() {
    climb(EXCEPT);
}

#[test]
fn sort_at_every_budget() {
    climb(SORT);
}

#[test]
fn window_at_every_budget() {
    climb(WINDOW);
}

#[test]
fn share_at_every_budget() {
    climb(SHARE);
}

#[test]
fn plans_with_larger_blocks_finish_in_their_minimum() {
    let table = keyed(3000, 3000, |id| Some(id / 2));
    for query in QUERIES {
        let expected = Setup { memory_bytes: 64 << 20, ..ROOMY }.run(|plan| query(plan, &table));
        let run = Setup { memory_bytes: 8 << 20, ..TIGHT }.run(|plan| query(plan, &table));
        run.assert_rows(&expected.rows);
        assert!(run.spilled());
    }
}

#[test]
fn the_key_that_doubles_a_table_spills_first() {
    // Keys that come again and again let the table grow, until its next doubling cannot fit.
    let table =
        batch([("key", ints((0..96_000).map(|row| if row < 64_000 { row % 4000 } else { row })))]);
    let expected = super::oracle::aggregate(&rows_of(&table), &[], &[0], &[Aggregate::CountRows]);
    for spare_bytes in [0, 200 << 10, 500 << 10] {
        let run = Setup { spare_bytes, ..TIGHT }
            .run(|plan| input(plan, &table).aggregate(&["key"], &[Aggregate::CountRows]));
        run.assert_rows(&expected);
        assert!(run.spilled() && run.profile.peak_bytes <= run.budget_bytes);
    }
}

#[test]
fn many_functions_fit_the_minimum() {
    let table = keyed(1500, 60, Some);
    let some =
        [Aggregate::Avg("id".into()), Aggregate::Max("note".into()), Aggregate::Min("id".into())];
    let functions: Vec<_> = some.iter().cycle().take(30).cloned().collect();
    let expected =
        super::oracle::aggregate(&rows_of(&table), &["id", "key", "note"], &[1], &functions);
    TIGHT.run(|plan| input(plan, &table).aggregate(&["key"], &functions)).assert_rows(&expected);
    TIGHT
        .run(|plan| input(plan, &table).aggregate_in_stages(&["key"], &functions, Ok))
        .assert_rows(&expected);
}

#[test]
fn a_row_above_the_block_size_works_and_one_above_the_limit_is_an_error() {
    let lengths = (0..400).map(|row| if row % 100 == 50 { 300_000 } else { 10 });
    let notes = lengths.enumerate().map(|(row, length)| row.to_string() + &"x".repeat(length));
    let table =
        batch([("id", ints(0..400)), ("key", ints((0..400).rev())), ("note", texts(notes))]);
    let too_large = keyed(3, 4 << 20, Some);
    for query in QUERIES {
        let expected = ROOMY.run(|plan| query(plan, &table));
        Setup { spare_bytes: 8 << 20, ..FORCED }
            .run(|plan| query(plan, &table))
            .assert_rows(&expected.rows);
        let failure = TIGHT.try_run(|plan| query(plan, &too_large)).map(drop).unwrap_err();
        assert!(failure.kind.starts_with("Memory("), "{failure:?}");
        assert!(
            failure.message.contains("limit") || failure.message.contains("budget"),
            "{failure:?}"
        );
    }
}

#[test]
fn flat_map_gives_every_piece() {
    let rng = &mut seeded_rng();
    let table = any_table(rng, 3000, 30);
    let thrice = |batch: &RecordBatch| std::iter::repeat_n(batch.columns().to_vec(), 3).map(Ok);
    let fields = table.schema().fields().clone();
    let run = Setup::random(rng)
        .run(|plan| Ok(input(plan, &table).flat_map("thrice", fields.clone(), thrice)));
    run.assert_rows(&[rows_of(&table), rows_of(&table), rows_of(&table)].concat());
}
