//! Every type of key, through a spill.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, FixedSizeListArray, IntervalMonthDayNanoArray, ListArray, RecordBatch, StructArray,
    new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::TimeUnit::*;
use arrow::datatypes::{Field, Float64Type, IntervalMonthDayNano, IntervalUnit};

use super::data::*;
use super::harness::*;
use super::oracle;
use crate::{Aggregate, Join, JoinType, OperatorError, SortKey};

fn dictionary(values: DataType) -> DataType {
    Dictionary(Box::new(Int8), Box::new(values))
}

/// Values of `data_type` that are equal, and in order, as the small `numbers` are.
fn typed(numbers: &[Option<i64>], data_type: &DataType) -> ArrayRef {
    let plain = ints(numbers.iter().copied());
    let text = || texts(numbers.iter().map(|number| number.map(|number| format!("{number:014}"))));
    let source = match data_type {
        Null => return new_null_array(&Null, numbers.len()),
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => text(),
        FixedSizeBinary(_) => cast(&text(), &Binary).unwrap(),
        Dictionary(_, values) => typed(numbers, values),
        RunEndEncoded(_, values) => typed(numbers, values.data_type()),
        Date32 | Time32(_) => cast(&plain, &Int32).unwrap(),
        Date64 => typed(numbers, &Date32),
        Interval(IntervalUnit::YearMonth) => cast(&plain, &Int32).unwrap(),
        Interval(_) => typed(numbers, &Duration(Second)),
        List(item) | LargeList(item) | FixedSizeList(item, _) => {
            let items = typed(numbers, item.data_type());
            Arc::new(FixedSizeListArray::new(Arc::clone(item), 1, items, plain.nulls().cloned()))
        }
        Struct(fields) => {
            let columns = fields.iter().map(|field| typed(numbers, field.data_type())).collect();
            Arc::new(StructArray::new(fields.clone(), columns, plain.nulls().cloned()))
        }
        _ => plain,
    };
    cast(&source, data_type).unwrap()
}

fn table_of(numbers: &[Option<i64>], key: ArrayRef) -> RecordBatch {
    batch([("id", ints(0..numbers.len() as i64)), ("key", key)])
}

fn numbers(rows: usize, values: i64) -> Vec<Option<i64>> {
    (0..rows as i64).map(|row| (row % 11 > 0).then_some(row * 37 % values)).collect()
}

fn check_key(data_type: DataType) {
    println!("{data_type}");
    let numbers = match data_type {
        Null => vec![None; 300],
        Boolean => numbers(300, 2),
        _ => numbers(300, 100),
    };
    let table = table_of(&numbers, typed(&numbers, &data_type));
    // The oracle orders by the numbers, and the key travels beside them.
    let plain = FORCED.run(|plan| Ok(input(plan, &table))).rows;
    let mut rows = plain.clone();
    rows.sort_by_key(|row| row[0].clone());
    assert_eq!(
        oracle::groups(&rows, &[1]).len(),
        std::collections::BTreeSet::from_iter(&numbers).len()
    );

    let functions = [Aggregate::CountRows, Aggregate::Min("id".into())];
    let groups = FORCED.run(|plan| input(plan, &table).aggregate(&["key"], &functions));
    groups.assert_rows(&oracle::aggregate(&rows, &["id"], &[1], &functions));

    let join = Join::new(JoinType::Full, &[("key", "key")]);
    let joined =
        FORCED.run(|plan| input(plan, &table.slice(0, 30)).join(input(plan, &table), &join));
    joined.assert_rows(&oracle::join(&rows[..30], &rows, 2, &[1], JoinType::Full));

    let order = [SortKey::descending("key"), SortKey::ascending("id")];
    let sorted = FORCED.run(|plan| input(plan, &table).sort(&order));
    let mut expected: Vec<_> = numbers.iter().zip(rows).collect();
    expected.sort_by_key(|(number, _)| std::cmp::Reverse(*number));
    assert!(sorted.rows.iter().eq(expected.iter().map(|(_, row)| row)));
    assert!(groups.spilled() && joined.spilled() && sorted.spilled());

    if !matches!(data_type, Null | Decimal256(..) | Interval(_)) && !data_type.is_nested() {
        let extremes = [Aggregate::Max("key".into()), Aggregate::Min("key".into())];
        let mut values =
            expected.iter().map(|(_, row)| row[1].clone()).filter(|value| *value != Value::Null);
        let run = FORCED.run(|plan| input(plan, &table).aggregate(&[], &extremes));
        run.assert_rows(&[vec![values.next().unwrap(), values.next_back().unwrap()]]);
    }
}

#[test]
fn numbers_are_keys() {
    let integers = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];
    let decimals = [
        Decimal32(9, 2),
        Decimal64(18, 3),
        Decimal128(18, 0),
        Decimal128(38, 30),
        Decimal256(70, 60),
    ];
    let others = [Float16, Float32, Float64, Boolean, Null, dictionary(Int64)];
    integers.into_iter().chain(decimals).chain(others).for_each(check_key);
}

#[test]
fn times_are_keys() {
    let zoned = Timestamp(Nanosecond, Some("+02:00".into()));
    [
        Date32,
        Date64,
        Time32(Second),
        Time64(Nanosecond),
        Timestamp(Second, None),
        zoned,
        Duration(Millisecond),
    ]
    .into_iter()
    .for_each(check_key);
}

#[test]
fn strings_and_binary_are_keys() {
    let runs = RunEndEncoded(
        Arc::new(Field::new("run_ends", Int32, false)),
        Arc::new(Field::new("values", Utf8, true)),
    );
    [
        Utf8,
        LargeUtf8,
        Utf8View,
        Binary,
        LargeBinary,
        BinaryView,
        FixedSizeBinary(14),
        dictionary(Utf8),
        runs,
    ]
    .into_iter()
    .for_each(check_key);
}

#[test]
fn join_keys_of_different_types_match_by_value() {
    let zoned = |unit, zone: &str| Timestamp(unit, Some(zone.into()));
    let pairs = [
        (Int8, Int64),
        (UInt8, UInt32),
        (UInt32, Int16),
        (UInt64, Int8),
        (Int32, Decimal128(10, 4)),
        (Decimal32(5, 1), Decimal128(38, 0)),
        (Float32, Float64),
        (Int64, Float32),
        (Utf8, Utf8View),
        (LargeUtf8, dictionary(Utf8)),
        (BinaryView, FixedSizeBinary(14)),
        (DataType::new_list(Int32, true), DataType::new_large_list(Int64, true)),
        (Date32, Date64),
        (Time32(Second), Time64(Microsecond)),
        (Duration(Second), Duration(Nanosecond)),
        (zoned(Second, "+02:00"), zoned(Millisecond, "-05:00")),
    ];
    let numbers = numbers(200, 100);
    let plain = rows_of(&table_of(&numbers, ints(numbers.clone())));
    let expected = oracle::join(&plain, &plain, 2, &[1], JoinType::Full);
    let expected: Vec<Row> = expected.iter().map(|row| oracle::key(row, &[0, 2])).collect();
    for (first, second) in pairs {
        println!("{first} with {second}");
        let keys = typed(&numbers, &first);
        let others = if second.is_temporal() {
            cast(&keys, &second).unwrap()
        } else {
            typed(&numbers, &second)
        };
        let tables = [table_of(&numbers, keys), table_of(&numbers, others)];
        for side in [0, 1] {
            let run = FORCED.run(|plan| {
                let join = Join::new(JoinType::Full, &[("key", "key")]);
                input(plan, &tables[side])
                    .join(input(plan, &tables[1 - side]), &join)?
                    .select(&["id", "id_right"])
            });
            run.assert_rows(&expected);
        }
    }
}

#[test]
fn integers_with_the_same_bits_and_different_signs_do_not_match() {
    let left = batch([("key", ints([-1, 5]))]);
    let right = batch([("key", Arc::new(arrow::array::UInt64Array::from(vec![u64::MAX, 5])))]);
    let join = Join::new(JoinType::Semi, &[("key", "key")]);
    FORCED
        .run(|plan| input(plan, &left).join(input(plan, &right), &join))
        .assert_rows(&[vec![Value::Int(5)]]);
}

#[test]
fn lists_structs_and_intervals_are_keys() {
    let field = |data_type| Arc::new(Field::new("item", data_type, true));
    let pair = Struct([field(Float64), Arc::new(Field::new("name", Utf8, true))].into());
    [
        List(field(Int32)),
        LargeList(field(dictionary(Utf8))),
        FixedSizeList(field(Float32), 1),
        List(field(pair.clone())),
        pair,
        Interval(IntervalUnit::YearMonth),
        Interval(IntervalUnit::MonthDayNano),
    ]
    .into_iter()
    .for_each(check_key);
}

#[test]
fn equal_values_in_other_forms_are_one_key_and_keep_their_forms() {
    let lists = [0.0, f64::NAN, -0.0, -f64::NAN].map(|value| Some([None, Some(value)]));
    let lists = ListArray::from_iter_primitive::<Float64Type, _, _>(lists);
    let (hour, most) = (3_600_000_000_000, i32::MAX);
    let intervals =
        [(1, 0, 0), (most, most, 24 * hour), (0, 31, -24 * hour), (most, most - 1, 48 * hour)];
    let intervals =
        IntervalMonthDayNanoArray::from_iter_values(intervals.map(
            |(months, days, nanoseconds)| IntervalMonthDayNano::new(months, days, nanoseconds),
        ));
    for key in [Arc::new(lists) as ArrayRef, Arc::new(intervals)] {
        let table = batch([("id", ints(0..4)), ("key", key)]);
        let groups = FORCED.run(|plan| {
            input(plan, &table)
                .aggregate(&["key"], &[Aggregate::Max("id".into())])?
                .select(&["max_id"])
        });
        groups.assert_rows(&[vec![Value::Int(2)], vec![Value::Int(3)]]);
        let order = ["key", "id"].map(SortKey::ascending);
        let sorted = FORCED.run(|plan| input(plan, &table).sort(&order));
        assert_eq!(sorted.rows, [0, 2, 1, 3].map(|row| rows_of(&table).remove(row)));
    }
}

#[test]
fn keys_that_cannot_be_compared_are_refused() {
    let plan = TIGHT.plan();
    let flow = |data_type: &DataType| input(&plan, &batch([("key", new_null_array(data_type, 1))]));
    let refused = flow(&Int32).join(flow(&Utf8), &Join::new(JoinType::Inner, &[("key", "key")]));
    assert!(matches!(refused, Err(OperatorError::IncomparableTypes { .. })));
}
