//! Frames over ordered rows give what their definition says, in no more than the minimum.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, new_null_array};
use arrow::datatypes::{DataType, Field};
use fastrand::Rng;
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use crate::SortKey;
use crate::window::{Bound, Frame, Function, WindowCall};

#[derive(Clone, Copy)]
struct Input {
    partition: i64,
    group: i64,
    value: Option<i64>,
}

fn random_bound(rng: &mut Rng) -> Bound {
    let offset = [1, 5, 700][rng.usize(..3)];
    let offset = rng.i64(-offset..=offset);
    [Bound::Unbounded, Bound::Rows(offset), Bound::Groups(offset)][rng.usize(..3)].clone()
}

fn random_function(rng: &mut Rng) -> Function {
    let (argument, frame) =
        ("value".to_owned(), Frame { start: random_bound(rng), end: random_bound(rng) });
    let (nth, default) = (rng.i64(-3..=3), new_null_array(&DataType::Int64, 1));
    match rng.bool() {
        true => Function::Nth { argument, frame, nth, ignores_nulls: rng.bool(), default },
        false => Function::Extreme { argument, frame, descending: rng.bool() },
    }
}

fn expected(rows: &[Input], row: usize, function: &Function) -> Option<i64> {
    let (Function::Nth { frame, .. } | Function::Extreme { frame, .. }) = function else {
        unreachable!()
    };
    let edge = |bound: &Bound, is_end: bool| {
        let (Input { partition, group, .. }, past) = (rows[row], i64::from(is_end));
        let [start, end] =
            [0, 1].map(|next| rows.partition_point(|it| it.partition < partition + next));
        let found = match *bound {
            Bound::Rows(offset) => (row as i64 + offset + past).max(0) as usize,
            Bound::Groups(offset) => rows.partition_point(|it| it.group < group + offset + past),
            _ => usize::from(is_end) * end,
        };
        found.clamp(start, end)
    };
    let frame = rows.get(edge(&frame.start, false)..edge(&frame.end, true)).unwrap_or_default();
    let values = frame.iter().map(|it| it.value);
    match *function {
        Function::Nth { nth, ignores_nulls, .. } => {
            let mut values = values.filter(|value| value.is_some() || !ignores_nulls);
            let skipped = nth.unsigned_abs().checked_sub(1)? as usize;
            if nth > 0 { values.nth(skipped)? } else { values.nth_back(skipped)? }
        }
        Function::Extreme { descending: true, .. } => values.flatten().max(),
        _ => values.flatten().min(),
    }
}

#[test]
fn values_of_frames_agree_with_their_definition() {
    let rng = &mut seeded_rng();
    for _ in 0..12 {
        let [partition_rows, peers, sparseness] =
            [[3, 900, 9000], [1, 4, 300], [1, 2, 200]].map(|choices| choices[rng.usize(..3)]);
        let (mut partition, mut group, trend) = (0, 0, rng.i64(-1..=1));
        let row = |id: i64| {
            let starts_partition = rng.u32(..partition_rows) == 0;
            partition += i64::from(starts_partition);
            group += i64::from(starts_partition || rng.u32(..peers) == 0);
            let value = (rng.u32(..sparseness) == 0).then(|| id * trend + rng.i64(0..40));
            Input { partition, group, value }
        };
        let rows: Vec<_> = (0..1500).map(row).collect();
        let values: ArrayRef = Arc::new(Int64Array::from_iter(rows.iter().map(|it| it.value)));
        let table = batch([
            ("id", ints(0..1500)),
            ("partition", ints(rows.iter().map(|it| it.partition))),
            ("group", ints(rows.iter().map(|it| it.group))),
            ("value", values),
            ("note", texts((0..1500).map(|_| "x".repeat(rng.usize(..400))))),
        ]);
        let functions = [(); 4].map(|()| random_function(rng));
        let field = Arc::new(Field::new("result", DataType::Int64, true));
        let calls =
            functions.clone().map(|function| WindowCall { field: Arc::clone(&field), function });

        let run = Setup { force_spill: rng.bool(), ..TIGHT }.run(|plan| {
            let sorted = input(plan, &table).sort(&[SortKey::ascending("id")])?;
            sorted.window_in_order(&["partition"], &["group"], calls.into())
        });
        assert!(run.profile.peak_bytes <= run.budget_bytes);
        assert_eq!(run.rows.len(), rows.len());
        for (row, (found, input)) in run.rows.iter().zip(rows_of(&table)).enumerate() {
            assert_eq!(found[..5], input);
            for (found, function) in found[5..].iter().zip(&functions) {
                let expected = expected(&rows, row, function);
                let expected = expected.map_or(Value::Null, |value| Value::Int(value.into()));
                assert_eq!(*found, expected, "row {row} of {function:?}");
            }
        }
    }
}
