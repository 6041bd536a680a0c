//! Input that no hash can split, at ten times the limit.

use arrow::array::RecordBatch;

use super::data::*;
use super::harness::*;
use super::oracle::{self, JOIN_TYPES};
use crate::{Aggregate, Join, JoinType, WindowFunction};

const NOTE_BYTES: usize = 1600;

fn large(key: impl Fn(i64) -> Option<i64>) -> RecordBatch {
    keyed(5000, NOTE_BYTES, key)
}

#[track_caller]
fn assert_tenfold(run: &Execution) {
    assert!(5000 * NOTE_BYTES >= 10 * run.budget_bytes, "the budget is {}", run.budget_bytes);
    assert!(run.profile.peak_bytes <= run.budget_bytes);
}

/// Only a join in chunks reads rows more often than they were written.
fn was_chunked(run: &Execution) -> bool {
    let (build, probe) = (run.stage("hash_join build"), run.stage("hash_join probe"));
    probe.read_rows > build.written_rows + probe.written_rows
}

#[test]
fn a_hot_key_is_joined_in_chunks() {
    let left = keyed(200, 9, |id| (id > 0).then_some(id / 2));
    let right = large(|id| Some(if id % 100 == 0 { id / 50 } else { 7 }));
    for join_type in JOIN_TYPES.into_iter().filter(|join_type| join_type.gives_pairs()) {
        let run = super::join::check(&TIGHT, &left, &right, &[1], join_type);
        assert!(was_chunked(&run));
        assert_tenfold(&run);
    }
}

#[test]
fn a_probe_row_is_given_once_whichever_chunks_it_matches() {
    // All hashes collide. Each key is in two chunks, and a third of the probe rows are in none.
    let notes = |ids: &mut dyn Iterator<Item = i64>| {
        batch([("note", texts(ids.map(|id| format!("{id:01000}"))))])
    };
    let (left, right) = (notes(&mut (0..900).step_by(9)), notes(&mut (0..600).chain(0..600)));
    for join_type in JOIN_TYPES {
        let setup = Setup { hash_mask: 0, ..TIGHT };
        assert!(was_chunked(&super::join::check(&setup, &left, &right, &[0], join_type)));
    }
}

#[test]
fn a_hot_key_of_the_shortest_rows_fits_the_minimum() {
    let right = batch([("key", ints(std::iter::repeat_n(7, 60_000)))]);
    let join = Join::new(JoinType::Full, &[("key", "key")]).keeping(&[], &[]);
    let run = TIGHT
        .run(|plan| input(plan, &batch([("key", ints([7, 8]))])).join(input(plan, &right), &join));
    assert_eq!(run.rows.len(), 60_001);
    assert!(was_chunked(&run));
}

#[test]
fn only_null_keys() {
    let (nulls, few) = (large(|_| None), keyed(20, 9, |id| (id > 0).then_some(id - 1)));
    for (left, right) in [(&few, &nulls), (&nulls, &few)] {
        assert_tenfold(&super::join::check(&TIGHT, left, right, &[1], JoinType::Full));
    }
}

#[test]
fn one_group_s_distinct_values() {
    let (table, functions) =
        (large(|_| None), [Aggregate::CountDistinct("note".into()), Aggregate::CountRows]);
    let run = TIGHT.run(|plan| input(plan, &table).aggregate(&["key"], &functions));
    run.assert_rows(&[vec![Value::Null, Value::Int(5000), Value::Int(5000)]]);
    assert_tenfold(&run);
}

#[test]
fn one_window_partition() {
    let table = large(|id| Some(i64::from(id > 4990)));
    let run = TIGHT
        .run(|plan| input(plan, &table).window(&["key"], &[], &[WindowFunction::Sum("id".into())]));
    let mut expected = rows_of(&table);
    let sums = oracle::aggregate(&expected, &["id"], &[1], &[Aggregate::Sum("id".into())]);
    for row in &mut expected {
        row.push(sums.iter().find(|sum| sum[0] == row[1]).unwrap()[1].clone());
    }
    run.assert_rows(&expected);
    assert!(run.stage("window").spilled());
    assert_tenfold(&run);
}
