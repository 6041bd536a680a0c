//! Sort, top-N and window against the oracle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::compute::{SortColumn, SortOptions, cast, lexsort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, TimeUnit};
use fastrand::Rng;
use futures::FutureExt;
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use super::oracle::{self, compare_rows};
use crate::{Aggregate, SortKey, WindowFunction};

type Order = Vec<(usize, SortKey)>;

fn some_order(rng: &mut Rng, keys: usize) -> Order {
    let mut columns = [NUMBER, WORD, REAL, NOTE];
    rng.shuffle(&mut columns);
    let key = |&column: &usize| {
        (
            column,
            SortKey {
                column: COLUMNS[column].into(),
                descending: rng.bool(),
                nulls_first: rng.bool(),
            },
        )
    };
    columns[..keys].iter().map(key).collect()
}

fn keys(order: &Order) -> Vec<SortKey> {
    order.iter().map(|(_, key)| key.clone()).collect()
}

#[test]
fn sort_agrees_with_the_oracle() {
    let rng = &mut seeded_rng();
    for count in [1, 2, 3, 4].repeat(4) {
        let (table, order) = (any_table(rng, 3000, 30), some_order(rng, count));
        let run = Setup::random(rng).run(|plan| input(plan, &table).sort(&keys(&order)));
        run.assert_rows(&rows_of(&table));
        assert!(run.rows.is_sorted_by(|left, right| compare_rows(left, right, &order).is_le()));
    }
}

#[test]
fn tiny_runs_of_awkward_values_merge_in_passes_in_every_direction() {
    let table = table(&mut seeded_rng(), 4000, 5);
    for (descending, nulls_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let key = |column: usize| {
            (column, SortKey { column: COLUMNS[column].into(), descending, nulls_first })
        };
        let order = Order::from([REAL, WORD, NUMBER, ID].map(key));
        let mut expected = rows_of(&table);
        expected.sort_by(|left, right| compare_rows(left, right, &order));
        let run =
            Setup { drivers: 1, ..FORCED }.run(|plan| input(plan, &table).sort(&keys(&order)));
        assert!(run.rows == expected);
        assert!(run.stage("sort output").recursion_depth > 0);
    }
}

#[test]
fn integer_keys_of_every_width_and_direction_agree_with_arrow() {
    use DataType::*;
    let rng = &mut seeded_rng();
    let signed =
        [Int8, Int16, Int32, Int64, Decimal128(30, 2), Timestamp(TimeUnit::Nanosecond, None)];
    for data_type in signed.into_iter().chain([UInt8, UInt16, UInt32, UInt64]) {
        // A cast makes a null of each number that its type cannot hold.
        let mut column = || {
            let numbers = ints((0..600).map(|_| rng.i64(..) >> rng.u32(..64)));
            cast(&numbers, &data_type).unwrap()
        };
        let table = batch([("first", column()), ("second", column()), ("id", ints(0..600))]);
        let order = ["first", "second", "id"].map(|column| SortKey {
            column: column.into(),
            descending: rng.bool(),
            nulls_first: rng.bool(),
        });
        let columns = order.iter().zip(table.columns()).map(|(key, values)| SortColumn {
            values: Arc::clone(values),
            options: Some(SortOptions::new(key.descending, key.nulls_first)),
        });
        let indices = lexsort_to_indices(&columns.collect::<Vec<_>>(), None).unwrap();
        let expected = rows_of(&take_record_batch(&table, &indices).unwrap());
        assert!(ROOMY.run(|plan| input(plan, &table).sort(&order)).rows == expected, "{order:?}");
        let top = ROOMY.run(|plan| input(plan, &table).top_n(&order, 20));
        assert!(top.rows == expected[..20], "{data_type} {order:?}");
    }
}

#[test]
fn ranges_come_in_order_with_ties_sorted_input_huge_rows_and_a_limit() {
    let rng = &mut seeded_rng();
    let shapes: [fn(i64) -> i64; 4] = [|id| id * 7919 % 6000, |id| id % 3, |id| id, |id| -id];
    for (shape, spare_bytes) in shapes.into_iter().flat_map(|it| [(it, 600 << 10), (it, 64 << 20)])
    {
        let note = |id| "x".repeat(if id % 1500 == 700 { 40_000 } else { 60 });
        let table =
            batch([("key", ints((0..6000).map(shape))), ("note", texts((0..6000).map(note)))]);
        let mut expected = rows_of(&table);
        expected.sort();
        let setup =
            Setup { drivers: rng.usize(2..=5), memory_bytes: 2 << 20, spare_bytes, ..TIGHT };
        let (order, count) = (["key", "note"].map(SortKey::ascending), rng.usize(..6000));
        let run = setup.run(|plan| input(plan, &table).sort(&order));
        assert!(run.rows == expected && run.profile.peak_bytes <= run.budget_bytes, "{setup:?}");
        assert!(
            setup.run(|plan| input(plan, &table).top_n(&order, count)).rows == expected[..count]
        );
    }
}

#[test]
fn helpers_merge_for_a_slow_consumer_within_bounds_and_end_with_it() {
    let (table, setup) = (keyed(20_000, 100, |id| Some(id * 7919 % 20_000)), ROOMY);
    let (runtime, plan) =
        (memweir::Runtime::builder().budget(64 << 20).build().unwrap(), setup.plan());
    let sorted = input(&plan, &table).sort(&[SortKey::ascending("key")]).unwrap();
    sorted.for_each(|_| std::future::pending());
    let query = runtime.query("test").start().unwrap();
    let mut drivers: Vec<_> = plan.into_drivers(&query).into_iter().map(Some).collect();
    let stage = |label: &str| {
        query.profile().operators.into_iter().find(|stage| stage.label == label).unwrap()
    };
    // One thread polls them in turn, so the helper is always there for a job.
    let poll = |driver: &mut Option<_>| driver.take_if(|it| FutureExt::now_or_never(it).is_some());
    while stage("result").input_rows == 0 {
        drivers.iter_mut().for_each(|driver| drop(poll(driver)));
    }
    (0..100).for_each(|_| drivers.iter_mut().for_each(|driver| drop(poll(driver))));
    assert!((1..1000).contains(&stage("merge").output_rows), "{:?}", stage("merge"));
    drop(drivers.pop());
    drivers.iter_mut().for_each(|driver| drop(poll(driver)));
    assert!(drivers.iter().all(Option::is_none));
    assert_eq!(query.reserved_bytes(), 0);
}

#[test]
fn top_n_agrees_with_the_oracle() {
    let rng = &mut seeded_rng();
    for count in [0, 1, 7, 200, 1100, 5000].repeat(2) {
        let (table, order) = (any_table(rng, 1500, 30), some_order(rng, 2));
        let run = Setup::random(rng).run(|plan| input(plan, &table).top_n(&keys(&order), count));
        let mut expected = rows_of(&table);
        let ids: Vec<Row> = run.rows.iter().map(|row| oracle::key(row, &[ID])).collect();
        let by_id = oracle::groups(&expected, &[ID]);
        assert!(run.rows.iter().zip(&ids).all(|(row, id)| by_id[id] == [row]));
        assert_eq!(oracle::groups(&run.rows, &[ID]).len(), count.min(expected.len()));
        expected.sort_by(|left, right| compare_rows(left, right, &order));
        assert_eq!(run.rows.len(), count.min(expected.len()));
        assert!(
            run.rows
                .iter()
                .zip(&expected)
                .all(|(row, best)| compare_rows(row, best, &order).is_eq())
        );
    }
}

#[test]
fn top_n_sorts_few_rows_and_finishes_when_its_own_do_not_fit() {
    let mut ids = Vec::from_iter(0..40_000);
    seeded_rng().shuffle(&mut ids);
    let notes = texts(ids.iter().map(|id| Some(format!("{id:0200}"))));
    let table = batch([("id", ints(ids)), ("note", notes)]);
    for (count, most_sorted) in [(10, 400), (2000, 12_000), (30_000, 40_000)] {
        let order = [SortKey::ascending("note")];
        // The list of so many small blocks is not part of the minimum.
        let setup = Setup { spare_bytes: 512 << 10, ..TIGHT };
        let run = setup.run(|plan| input(plan, &table).top_n(&order, count)?.select(&["id"]));
        assert!(run.rows.iter().cloned().eq((0..count).map(|id| vec![Value::Int(id as _)])));
        assert!(run.stage("sort").input_rows <= most_sorted, "{:?}", run.stage("sort"));
        assert!(count < 30_000 || run.spilled());
    }
}

#[test]
fn window_agrees_with_the_oracle() {
    use WindowFunction::{Rank, RowNumber, Sum};
    let rng = &mut seeded_rng();
    for round in 0..15 {
        let partition_by = [&[][..], &[REAL], &[NUMBER], &[WORD, NUMBER], &[ID]][round % 5];
        let (table, order) = (any_table(rng, 2000, 40), some_order(rng, round % 3));
        let sums = &["amount", "real"][..rng.usize(..3)];
        let mut functions = vec![RowNumber, Rank];
        functions.extend(sums.iter().map(|&column| Sum(column.into())));
        let run = Setup::random(rng).run(|plan| {
            input(plan, &table).window(&names(partition_by), &keys(&order), &functions)
        });
        let inputs: Vec<Row> = run.rows.iter().map(|row| row[..6].to_vec()).collect();
        assert_same_rows(&inputs, &rows_of(&table));

        for mut rows in oracle::groups(&run.rows, partition_by).into_values() {
            let total =
                |&column: &&str| oracle::function(&rows, &COLUMNS, &Aggregate::Sum(column.into()));
            let totals: Row = sums.iter().map(total).collect();
            rows.sort_by_key(|row| &row[6]);
            assert!(rows.is_sorted_by(|left, right| compare_rows(left, right, &order).is_le()));
            for (index, row) in rows.iter().enumerate() {
                let before = rows.partition_point(|other| compare_rows(other, row, &order).is_lt());
                assert_eq!(row[6..8], [Value::count(index + 1), Value::count(before + 1)]);
                assert_eq!(row[8..].iter().map(oracle::canonical).collect::<Row>(), totals);
            }
        }
    }
}

#[test]
fn small_batches_are_coalesced_in_order() {
    let keys = ints(0..6000);
    let words = cast(&keys, &DataType::Utf8View).unwrap();
    let table = batch([("key", keys), ("word", words)]);
    // Single rows, with a large batch among them.
    let mut slices: Vec<_> = (0..1000).chain(5000..6000).map(|row| table.slice(row, 1)).collect();
    slices.insert(1000, table.slice(1000, 4000));
    let (setup, batches) =
        (Setup { memory_bytes: 8 << 20, ..TIGHT }, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&batches);
    let run = setup.run(|plan| {
        Ok(plan.batches(table.schema(), slices).coalesce().inspect("count", move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(())
        }))
    });
    assert_eq!(run.rows, rows_of(&table));
    assert!(batches.load(Ordering::Relaxed) < 12, "{batches:?}");
}

#[test]
fn a_merge_leaves_the_operators_after_it_their_minimum() {
    for rows in (1500..=12_000).step_by(1500) {
        let table = keyed(rows, 200, Some);
        let run = TIGHT.run(|plan| {
            let sorted = input(plan, &table).sort(&[SortKey::ascending("id")])?;
            sorted.aggregate(&["id"; 0], &[Aggregate::CountRows])
        });
        assert_eq!(run.rows, rows_of(&batch([("count", ints([rows as i64]))])));
    }
}

#[test]
fn rows_that_decode_to_many_times_their_bytes_are_merged_within_the_budget() {
    let nulls = arrow::array::new_null_array(&arrow::datatypes::DataType::Utf8View, 20_000);
    let columns = (0..40).map(|column| (format!("null{column}"), nulls.clone()));
    let ids = ("id".to_owned(), ints((0..20_000).map(|row| row * 7919 % 20_000)));
    let table =
        arrow::array::RecordBatch::try_from_iter(std::iter::once(ids).chain(columns)).unwrap();
    let setup = Setup { drivers: 3, memory_bytes: 4 << 20, spare_bytes: 400 << 10, ..TIGHT };
    let run = setup.run(|plan| input(plan, &table).sort(&[SortKey::ascending("id")]));
    assert!(run.rows.iter().map(|row| row[0].clone()).eq((0..20_000).map(Value::Int)));
    assert!(run.profile.peak_bytes <= run.budget_bytes);
}
