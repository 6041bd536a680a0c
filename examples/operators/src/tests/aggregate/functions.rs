//! The sort-based aggregation, on functions that are written as a host would.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use arrow::error::ArrowError;
use memweir_testing::seeded_rng;

use crate::SortKey;
use crate::aggregate::{AggregateFunction, FunctionCall, GroupsAccumulator, InputRows, Percentile};
use crate::tests::data::*;
use crate::tests::harness::*;

#[derive(Clone, Copy, Debug)]
enum Function {
    Sum,
    /// It depends on the order of its rows, and has no partial states.
    Digest,
    /// The sum of the one or two values at this percentile.
    Quantile(f64),
}

impl Function {
    fn add(self, state: &mut Vec<i64>, value: i64) {
        match (self, state.first_mut()) {
            (Self::Sum, Some(sum)) => *sum = sum.wrapping_add(value),
            (Self::Digest, Some(digest)) => *digest = digest.wrapping_mul(31).wrapping_add(value),
            _ => state.push(value),
        }
    }

    fn result(self, mut state: Vec<i64>) -> Option<i64> {
        let Self::Quantile(fraction) = self else { return state.pop() };
        state.sort_unstable();
        let position = fraction * state.len().checked_sub(1)? as f64;
        Some(state[position.floor() as usize..=position.ceil() as usize].iter().sum())
    }

    fn of(self, values: impl IntoIterator<Item = Option<i64>>) -> Value {
        let mut state = Vec::new();
        values.into_iter().flatten().for_each(|value| self.add(&mut state, value));
        self.result(state).map_or(Value::Null, |result| Value::Int(result.into()))
    }

    fn call(self, column: &str, rows: InputRows) -> FunctionCall {
        FunctionCall {
            function: Arc::new(self),
            arguments: vec![column.into()],
            filter: None,
            rows,
        }
    }
}

impl AggregateFunction for Function {
    fn field(&self) -> FieldRef {
        Arc::new(Field::new("result", DataType::Int64, true))
    }

    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>, ArrowError> {
        Ok(Box::new(States(*self, Vec::new())))
    }

    fn state_types(&self) -> Option<Vec<DataType>> {
        matches!(self, Self::Sum).then(|| vec![DataType::Int64])
    }

    fn as_percentile(&self) -> Option<&dyn Percentile> {
        matches!(self, Self::Quantile(_)).then_some(self)
    }
}

impl Percentile for Function {
    fn fraction(&self) -> Result<f64, ArrowError> {
        Ok(if let Self::Quantile(fraction) = *self { fraction } else { f64::NAN })
    }

    fn interpolate(&self, neighbours: &ArrayRef, _: f64) -> Result<ArrayRef, ArrowError> {
        Ok(ints([neighbours.as_primitive::<Int64Type>().values().iter().sum::<i64>()]))
    }
}

struct States(Function, Vec<Vec<i64>>);

impl GroupsAccumulator for States {
    fn update(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        count: usize,
    ) -> Result<(), ArrowError> {
        self.1.resize(count, Vec::new());
        for (&group, value) in groups.iter().zip(values[0].as_primitive::<Int64Type>()) {
            value.into_iter().for_each(|value| self.0.add(&mut self.1[group], value));
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef, ArrowError> {
        Ok(self.take_states(self.1.len())?.remove(0))
    }

    fn take_states(&mut self, count: usize) -> Result<Vec<ArrayRef>, ArrowError> {
        Ok(vec![ints(self.1.drain(..count).map(|state| self.0.result(state)))])
    }

    fn merge(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        count: usize,
    ) -> Result<(), ArrowError> {
        self.update(states, groups, count)
    }
}

#[test]
fn any_calls_match_their_definitions_in_any_memory() {
    let rng = &mut seeded_rng();
    for _ in 0..16 {
        let setup = Setup::random(rng);
        let (rows, groups) = (rng.i64(1..4000), [1, 3, 60, 3000][rng.usize(..4)]);
        let spread = [2, 500, 1 << 61][rng.usize(..3)];
        let row = |id| {
            (
                id,
                rng.i64(..).rem_euclid(groups),
                (rng.u8(..9) > 0).then(|| rng.i64(-spread..spread)),
            )
        };
        let rows: Vec<(i64, i64, Option<i64>)> = (0..rows).map(row).collect();
        let table = batch([
            ("id", ints(rows.iter().map(|row| row.0))),
            ("key", texts(rows.iter().map(|row| row.1.to_string()))),
            ("value", ints(rows.iter().map(|row| row.2))),
            (
                "is_even",
                Arc::new(BooleanArray::from_iter(rows.iter().map(|row| Some(row.0 % 2 == 0)))),
            ),
        ]);
        let (quantile, distinct) =
            (Function::Quantile(rng.f64()), InputRows::Distinct(vec!["value".into()]));
        let unordered = if rng.bool() { quantile } else { Function::Sum };
        let calls = [
            Function::Digest.call("value", InputRows::Ordered(vec![SortKey::descending("id")])),
            unordered.call("value", InputRows::All),
            quantile.call("value", distinct.clone()),
            FunctionCall {
                filter: Some("is_even".into()),
                ..Function::Sum.call("value", distinct)
            },
        ];
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        rows.iter().for_each(|&(id, key, value)| by_key.entry(key).or_default().push((id, value)));
        let expected = by_key.into_iter().map(|(key, rows)| {
            let values = || rows.iter().map(|row| row.1);
            let even = rows.iter().filter(|row| row.0 % 2 == 0).map(|row| row.1);
            let mut row = values_of(&texts([key.to_string()]));
            row.extend([
                Function::Digest.of(values().rev()),
                unordered.of(values()),
                quantile.of(BTreeSet::from_iter(values())),
                Function::Sum.of(BTreeSet::from_iter(even)),
            ]);
            row
        });
        let run = setup.run(|plan| input(plan, &table).aggregate_with(&["key"], &calls));
        run.assert_rows(&expected.collect::<Vec<_>>());
    }
}

#[test]
fn one_driver_feeds_rows_in_the_order_of_its_input() {
    let table = batch([("key", ints((0..9000).map(|id| id % 2))), ("value", ints(0..9000))]);
    let calls = [Function::Digest.call("value", InputRows::All)];
    let run = TIGHT.run(|plan| input(plan, &table).aggregate_with(&["key"], &calls));
    let row = |key: i64| {
        vec![Value::Int(key.into()), Function::Digest.of((key..9000).step_by(2).map(Some))]
    };
    run.assert_rows(&[row(0), row(1)]);
}

#[test]
fn few_groups_are_pre_aggregated_and_write_nothing() {
    let table = batch([("key", ints((0..50_000).map(|id| id % 7))), ("value", ints(0..50_000))]);
    let calls = [
        Function::Sum.call("value", InputRows::All),
        Function::Sum.call("key", InputRows::Distinct(vec!["key".into()])),
    ];
    let run = TIGHT.run(|plan| input(plan, &table).aggregate_with(&["key"], &calls));
    assert!(run.rows.len() == 7 && !run.spilled());
}

#[test]
fn the_percentiles_and_distinct_values_of_one_group_need_not_fit() {
    let values = || (0..150_000).map(|id: i64| Some(id * 7919 % 140_009 - 70_000));
    let table = batch([("value", ints(values()))]);
    let quantiles = [0.0, 0.123, 0.5, 1.0].map(Function::Quantile);
    let mut calls = quantiles.map(|it| it.call("value", InputRows::All)).to_vec();
    calls.push(Function::Sum.call("value", InputRows::Distinct(vec!["value".into()])));
    let run = TIGHT.run(|plan| input(plan, &table).aggregate_with(&[], &calls));
    let mut row = quantiles.map(|it| it.of(values())).to_vec();
    row.push(Function::Sum.of(BTreeSet::from_iter(values())));
    run.assert_rows(&[row]);
    assert!(150_000 * 8 > run.budget_bytes, "the budget is {}", run.budget_bytes);
    assert!(run.profile.peak_bytes <= run.budget_bytes);
}

#[test]
fn distinct_gives_at_least_so_many_keys_or_all() {
    let rng = &mut seeded_rng();
    let table = batch([("key", ints((0..12_000).map(|id| id / 2)))]);
    for count in [1, 90, 5000, 7000] {
        let run =
            Setup::random(rng).run(|plan| input(plan, &table).distinct_at_least(&["key"], count));
        assert_eq!(BTreeSet::from_iter(&run.rows).len(), run.rows.len());
        assert!(run.rows.len() >= count.min(6000) && (count > 90 || run.rows.len() == count));
    }
}
