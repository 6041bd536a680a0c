//! Every kind of column travels through a spill unchanged, within the plan's minimum.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, FieldRef, Int8Type, IntervalMonthDayNano, UnionFields};

use super::data::*;
use super::harness::*;
use super::oracle;
use crate::{Join, JoinType, SortKey, WindowFunction};

const ROWS: usize = 500;

fn field(name: &str, values: &ArrayRef) -> FieldRef {
    Arc::new(Field::new(name, values.data_type().clone(), true))
}

fn nulls(rows: usize) -> Option<NullBuffer> {
    Some((0..rows).map(|row| row % 7 != 3).collect())
}

fn words(rows: usize) -> ArrayRef {
    texts((0..rows).map(|row| (row % 5 > 0).then(|| (row % 100).to_string().repeat(row % 100 % 9))))
}

fn numbers(rows: usize) -> ArrayRef {
    ints((0..rows as i64).map(|row| (row % 3 > 0).then_some(row)))
}

fn coded(values: &ArrayRef) -> ArrayRef {
    cast(values, &DataType::Dictionary(Box::new(DataType::Int8), Box::new(DataType::Utf8))).unwrap()
}

fn offsets(rows: usize) -> (OffsetBuffer<i32>, usize) {
    let offsets = OffsetBuffer::from_lengths((0..rows).map(|row| row % 4));
    let elements = offsets[rows] as usize;
    (offsets, elements)
}

fn list(rows: usize, values: impl Fn(usize) -> ArrayRef) -> ArrayRef {
    let (offsets, elements) = offsets(rows);
    let values = values(elements);
    Arc::new(ListArray::new(field("item", &values), offsets, values, nulls(rows)))
}

fn pair(first: ArrayRef, second: ArrayRef) -> ArrayRef {
    let (fields, nulls) =
        (vec![field("first", &first), field("second", &second)], nulls(first.len()));
    Arc::new(StructArray::new(fields.into(), vec![first, second], nulls))
}

fn fixed_list(rows: usize, length: usize, values: ArrayRef) -> ArrayRef {
    Arc::new(FixedSizeListArray::new(field("item", &values), length as i32, values, nulls(rows)))
}

fn map(rows: usize, values: impl Fn(usize) -> ArrayRef) -> ArrayRef {
    let (offsets, elements) = offsets(rows);
    // The keys descend, so that a map that came back sorted would be noticed.
    let (keys, values) = (ints((0..elements as i64).rev()), values(elements));
    let fields = vec![Arc::new(Field::new("key", DataType::Int64, false)), field("value", &values)];
    let entries = StructArray::new(fields.into(), vec![keys, values], None);
    let field = Arc::new(Field::new("entries", entries.data_type().clone(), false));
    Arc::new(MapArray::new(field, offsets, entries, nulls(rows), false))
}

fn union(is_dense: bool, second: ArrayRef) -> ArrayRef {
    let children = vec![numbers(ROWS), second];
    let fields =
        UnionFields::try_new([2, 5], [field("a", &children[0]), field("b", &children[1])]).unwrap();
    let type_ids = (0..ROWS).map(|row| [2, 5, 5][row % 3]).collect();
    let offsets = is_dense.then(|| (0..ROWS as i32).collect());
    Arc::new(UnionArray::try_new(fields, type_ids, offsets, children).unwrap())
}

/// The kinds that Parquet can hold as well.
pub fn storable() -> Vec<ArrayRef> {
    let bytes = (0..ROWS).map(|row| (row % 4 > 0).then_some([row as u8; 3]));
    vec![
        Arc::new(NullArray::new(ROWS)),
        Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(bytes, 3).unwrap()),
        list(ROWS, words),
        list(ROWS, |rows| list(rows, numbers)),
        list(ROWS, |rows| coded(&words(rows))),
        cast(&list(ROWS, words), &DataType::new_large_list(DataType::Utf8View, true)).unwrap(),
        fixed_list(ROWS, 2, numbers(2 * ROWS)),
        pair(list(ROWS, numbers), coded(&words(ROWS))),
        map(ROWS, words),
        map(ROWS, |rows| coded(&words(rows))),
    ]
}

fn check(payload: ArrayRef) {
    println!("{}", payload.data_type());
    let ids = 0..payload.len() as i64;
    let table = batch([
        ("id", ints(ids.clone())),
        ("key", ints(ids.map(|id| id / 2))),
        ("payload", payload),
    ]);
    let rows = rows_of(&table);
    let sorted = FORCED.run(|plan| input(plan, &table).sort(&[SortKey::ascending("id")]));
    sorted.assert_rows(&rows);
    let shared = FORCED.run(|plan| input(plan, &table).share().map(|[only]| only));
    shared.assert_rows(&rows);
    let sums = [WindowFunction::Sum("id".into())];
    FORCED
        .run(|plan| input(plan, &table).window(&[], &[], &sums)?.select(&["id", "key", "payload"]))
        .assert_rows(&rows);
    ROOMY
        .run(|plan| input(plan, &table).top_n(&[SortKey::ascending("id")], 50))
        .assert_rows(&rows[..50]);
    let (left, right) =
        (table.slice(0, rows.len() / 2), table.slice(rows.len() / 4, rows.len() / 2));
    let joined = super::join::check(&FORCED, &left, &right, &[1], JoinType::Full);
    assert!(sorted.spilled() && shared.spilled() && joined.spilled());
}

#[test]
fn lists_structs_and_maps() {
    storable().into_iter().for_each(check);
}

#[test]
fn unions() {
    for is_dense in [false, true] {
        check(union(is_dense, words(ROWS)));
        check(union(is_dense, coded(&words(ROWS))));
    }
}

#[test]
fn rare_layouts() {
    let intervals = (0..ROWS as i32).map(|row| IntervalMonthDayNano::new(row, -row, 5));
    check(Arc::new(IntervalMonthDayNanoArray::from_iter_values(intervals)));
    check(Arc::new(StructArray::new_empty_fields(ROWS, nulls(ROWS))));
    check(new_null_array(&DataType::FixedSizeBinary(0), ROWS));
    check(list(ROWS, |rows| Arc::new(NullArray::new(rows))));
    let lists = list(ROWS, words);
    check(cast(&lists, &DataType::ListView(field("item", &words(0)))).unwrap());
}

#[test]
fn small_elements_that_grow_in_a_row() {
    let flags = BooleanArray::from_iter((0..ROWS * 100).map(|element| Some(element % 3 == 0)));
    check(fixed_list(ROWS, 100, Arc::new(flags)));
}

#[test]
fn a_dictionary_whose_one_long_value_is_in_every_row() {
    let values =
        texts((0..120).map(|value| if value == 0 { "long".repeat(500) } else { String::new() }));
    check(Arc::new(DictionaryArray::<Int8Type>::new(vec![0; ROWS].into(), values)));
}

#[test]
fn nested_dictionaries_of_many_batches_outgrow_their_keys() {
    let part = |part: i64| {
        let ids = (0..40).map(|row| row * 20 + part);
        let values =
            |elements: usize| coded(&texts((0..elements).map(|at| format!("{part}-{at}"))));
        batch([("id", ints(ids)), ("payload", list(40, values))])
    };
    let parts: Vec<_> = (0..20).map(part).collect();
    let run = FORCED.run(|plan| {
        plan.batches(parts[0].schema(), parts.clone()).sort(&[SortKey::ascending("id")])
    });
    run.assert_rows(&parts.iter().flat_map(rows_of).collect::<Vec<_>>());
}

#[test]
fn the_nulls_of_a_wide_side_fit_the_minimum() {
    let wide =
        batch([("key", ints([-1])), ("wide", new_null_array(&DataType::FixedSizeBinary(6000), 1))]);
    let narrow = batch([("key", ints(0..400)), ("narrow", ints(0..400))]);
    let join = Join::new(JoinType::Full, &[("key", "key")]);
    for (left, right) in [(&wide, &narrow), (&narrow, &wide)] {
        let run = TIGHT.run(|plan| input(plan, left).join(input(plan, right), &join));
        run.assert_rows(&oracle::join(&rows_of(left), &rows_of(right), 2, &[0], JoinType::Full));
    }
}

#[test]
fn disk_bytes_follow_the_slices_and_not_their_buffer() {
    let table = keyed(4000, 1000, Some);
    let slices: Vec<_> = (0..40).map(|slice| table.slice(slice * 100, 2)).collect();
    let run = FORCED
        .run(|plan| plan.batches(table.schema(), slices.clone()).sort(&[SortKey::ascending("id")]));
    run.assert_rows(&rows_of(&concat_batches(&table.schema(), &slices).unwrap()));
    assert!((80_000..800_000).contains(&run.profile.spill_written_bytes));
}
