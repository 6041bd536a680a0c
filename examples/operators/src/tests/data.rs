//! Rows as plain values, and the tables that tests run on.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use fastrand::Rng;

/// Equal only if identical: floats are compared by their bits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Null,
    Int(i128),
    Float(u64),
    /// A string, or how Arrow prints a value of any other type.
    Text(String),
}

pub type Row = Vec<Value>;

impl Value {
    pub fn float(value: f64) -> Self {
        Self::Float(value.to_bits())
    }

    pub fn count(count: usize) -> Self {
        Self::Int(count as i128)
    }
}

pub fn values_of(column: &dyn Array) -> Vec<Value> {
    let nulls = column.logical_nulls();
    let formatter =
        ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL")).unwrap();
    let value = |row| match column.data_type() {
        _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => Value::Null,
        DataType::Int64 => Value::Int(column.as_primitive::<Int64Type>().value(row).into()),
        DataType::Decimal128(..) => Value::Int(column.as_primitive::<Decimal128Type>().value(row)),
        DataType::Float64 => Value::float(column.as_primitive::<Float64Type>().value(row)),
        _ => Value::Text(formatter.value(row).try_to_string().unwrap()),
    };
    (0..column.len()).map(value).collect()
}

pub fn rows_of(batch: &RecordBatch) -> Vec<Row> {
    let mut rows = vec![Vec::new(); batch.num_rows()];
    for column in batch.columns() {
        rows.iter_mut().zip(values_of(column)).for_each(|(row, value)| row.push(value));
    }
    rows
}

/// A column is nullable only if it has a NULL, so that both encodings are met.
pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    let columns = columns.map(|(name, column)| {
        let is_nullable = column.logical_null_count() > 0;
        (name, column, is_nullable)
    });
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

pub fn ints<T>(values: impl IntoIterator<Item = T>) -> ArrayRef
where
    Option<i64>: From<T>,
{
    Arc::new(values.into_iter().map(Option::<i64>::from).collect::<Int64Array>())
}

pub fn texts<T>(values: impl IntoIterator<Item = T>) -> ArrayRef
where
    Option<String>: From<T>,
{
    Arc::new(values.into_iter().map(Option::<String>::from).collect::<StringArray>())
}

/// The columns of a [`table`], by position.
pub const COLUMNS: [&str; 6] = ["id", "number", "word", "real", "amount", "note"];
pub const ID: usize = 0;
pub const NUMBER: usize = 1;
pub const WORD: usize = 2;
pub const REAL: usize = 3;

pub const NOTE: usize = 5;

pub fn names(columns: &[usize]) -> Vec<&'static str> {
    columns.iter().map(|&column| COLUMNS[column]).collect()
}

/// `id` is unique, `number` has `numbers` values, and `word` and `real` have a few awkward ones.
pub fn table(rng: &mut Rng, rows: usize, numbers: usize) -> RecordBatch {
    const WORDS: [&str; 5] = ["", "\0", "a", "a\0", "a word of more than thirty-two bytes, é"];
    let odd_nan = f64::from_bits(0xfff8_0000_0000_0123);
    let reals = [0.0, -0.0, f64::NAN, odd_nan, -1.5, f64::INFINITY, f64::NEG_INFINITY];
    fn column<T>(rng: &mut Rng, rows: usize, value: impl Fn(&mut Rng) -> T) -> Vec<Option<T>> {
        let null_percent = [0, 2, 20][rng.usize(..3)];
        (0..rows).map(|_| (rng.u8(..100) >= null_percent).then(|| value(rng))).collect()
    }
    batch([
        ("id", ints(0..rows as i64)),
        ("number", ints(column(rng, rows, |rng| rng.usize(..numbers) as i64 - 9))),
        ("word", texts(column(rng, rows, |rng| WORDS[rng.usize(..5)].to_owned()))),
        ("real", Arc::new(Float64Array::from(column(rng, rows, |rng| reals[rng.usize(..7)])))),
        ("amount", ints(column(rng, rows, |rng| rng.i64(..) >> rng.u32(..64)))),
        ("note", texts(column(rng, rows, |rng| rng.u16(..).to_string().repeat(rng.usize(..40))))),
    ])
}

/// A [`table`] that is now and then empty or tiny, with about `repeats` rows for each `number`.
pub fn any_table(rng: &mut Rng, most_rows: usize, repeats: usize) -> RecordBatch {
    let rows = match rng.u8(..8) {
        0 => 0,
        1 => rng.usize(1..6),
        _ => rng.usize(most_rows / 2..most_rows),
    };
    table(rng, rows, most_rows / repeats)
}

/// A unique `id`, a `key`, and a `note` of `note_bytes`.
pub fn keyed(rows: usize, note_bytes: usize, key: impl Fn(i64) -> Option<i64>) -> RecordBatch {
    let ids = 0..rows as i64;
    let notes = ids
        .clone()
        .map(|id| id.to_string())
        .map(|id| "0".repeat(note_bytes.saturating_sub(id.len())) + &id);
    batch([("id", ints(ids.clone())), ("key", ints(ids.map(key))), ("note", texts(notes))])
}
