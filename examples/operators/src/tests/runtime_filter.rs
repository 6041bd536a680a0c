//! Runtime filters drop rows of a join's left side, and never change its result.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};

use super::data::*;
use super::harness::*;
use crate::{Join, JoinType};

/// Room for a filter of 1 MiB.
const PLENTY: Setup = Setup { memory_bytes: 8 << 20, ..ROOMY };

fn keys(keys: impl Iterator<Item = i64>, data_type: &DataType) -> RecordBatch {
    batch([("key", cast(&ints(keys), data_type).unwrap())])
}

fn semi_join(setup: &Setup, left: &RecordBatch, right: &RecordBatch) -> Execution {
    let join = Join::new(JoinType::Semi, &[("key", "key")]);
    setup.run(|plan| input(plan, left).join(input(plan, right), &join))
}

#[test]
fn rows_without_a_partner_seldom_reach_the_join() {
    use DataType::*;
    let instant = Timestamp(TimeUnit::Second, None);
    let types = [
        (Int16, Int64),
        (Utf8, Utf8View),
        (Decimal128(25, 2), Decimal128(25, 2)),
        (instant.clone(), instant),
    ];
    for (left_type, right_type) in types {
        let (left, right) =
            (keys(-3000..3000, &left_type), keys((-3000..3000).step_by(10), &right_type));
        let run = semi_join(&PLENTY, &left, &right);
        let probed_rows = run.stage("hash_join probe").input_rows;
        assert!(run.rows.len() == 600 && probed_rows < 700, "{left_type}: {probed_rows}");
    }
}

#[test]
fn a_build_side_too_long_to_list_is_filtered_too() {
    let left = keys((0..4000).map(|key| key * 7), &DataType::Int64);
    let run = semi_join(&PLENTY, &left, &keys((0..50_000).map(|key| key * 4), &DataType::Int64));
    assert!(run.rows.len() == 1000 && run.stage("hash_join probe").input_rows < 1100);
}

#[test]
fn a_filter_that_is_revoked_or_crowded_lets_every_row_pass() {
    let left = keys(0..2000, &DataType::Int64);
    let (sparse, crowded) = ((0..2000).step_by(10), (0..2000).step_by(10).chain(100_000..140_000));
    let runs = [
        semi_join(&FORCED, &left, &keys(sparse, &DataType::Int64)),
        semi_join(&ROOMY, &left, &keys(crowded, &DataType::Int64)),
    ];
    for run in runs {
        assert_eq!((run.rows.len(), run.stage("hash_join probe").input_rows), (200, 2000));
    }
}

#[test]
fn filtering_whole_keys_never_backs_off_and_drops_nulls() {
    // The first batches lose no row, after which `apply_runtime_filter` would let some of the
    // others pass.
    let values = (0..40_000).map(|row| (row < 30_000 || row % 2 == 0).then_some(row / 300));
    let left = batch([("key", Arc::new(Int64Array::from_iter(values)) as _)]);
    let right = keys(0..100, &DataType::Int64);
    let run = PLENTY.run(|plan| {
        let (right, filter) = input(plan, &right).build_runtime_filter("key")?;
        right.for_each(|_| std::future::ready(Ok(())));
        input(plan, &left).apply_runtime_filter_to_whole_keys("key", &filter)
    });
    assert_eq!(run.rows.len(), 30_000);
}

#[test]
fn several_filters_leave_the_rows_that_all_keep_in_whatever_order_they_run() {
    // The second drops more, so it comes to run first.
    let left = batch([("a", ints(0..6000)), ("b", ints((0..6000).map(|row| row + 1)))]);
    let rights = [2, 15].map(|step| keys((0..7000).step_by(step), &DataType::Int64));
    let run = PLENTY.run(|plan| {
        let mut filters = Vec::new();
        for right in &rights {
            let (right, filter) = input(plan, right).build_runtime_filter("key")?;
            right.for_each(|_| std::future::ready(Ok(())));
            filters.push(filter);
        }
        input(plan, &left).apply_runtime_filters(&[("a", &filters[0]), ("b", &filters[1])])
    });
    let kept = (14..6000).step_by(30).map(|a| vec![Value::Int(a), Value::Int(a + 1)]);
    run.assert_rows(&kept.collect::<Vec<_>>());
}
