//! Random tables with the values that tend to go wrong.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int32Type};
use datafusion::catalog::MemTable;
use datafusion::prelude::{SessionContext, col};
use fastrand::Rng;

use crate::support::IS_55;

fn nullable<T>(rng: &mut Rng, rows: usize, mut value: impl FnMut(&mut Rng) -> T) -> Vec<Option<T>> {
    (0..rows).map(|_| (rng.u8(..10) > 0).then(|| value(rng))).collect()
}

/// `id` counts up. `k`, `s`, `d` and `f` are keys with repeats and NULLs.
fn table(rng: &mut Rng, rows: usize) -> RecordBatch {
    let odd_floats = [0.0, -0.0, f64::NAN, -f64::NAN, f64::from_bits(!0 >> 1), f64::INFINITY];
    let float = |rng: &mut Rng| {
        odd_floats.get(rng.usize(..60)).copied().unwrap_or(f64::from(rng.i32(-90..90)) / 4.0)
    };
    let word = |rng: &mut Rng| format!("{}{}", "é".repeat(rng.usize(..3) * 9), rng.u8(..80));
    let words = |rng: &mut Rng| StringViewArray::from(nullable(rng, rows, word));
    let dictionary = DataType::Dictionary(Box::new(DataType::UInt16), Box::new(DataType::Utf8));
    let money = Decimal128Array::from(nullable(rng, rows, |rng| rng.i128(-99_999..99_999)));
    let lists = nullable(rng, rows, |rng| vec![Some(rng.i32(..)); rng.usize(..3)]);
    let columns: [(_, ArrayRef, _); 9] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64)), false),
        ("k", Arc::new(Int32Array::from(nullable(rng, rows, |rng| rng.i32(0..400)))), true),
        ("s", Arc::new(words(rng)), true),
        ("d", cast(&words(rng), &dictionary).unwrap(), true),
        ("f", Arc::new(Float64Array::from(nullable(rng, rows, float))), true),
        ("m", Arc::new(money.with_precision_and_scale(12, 2).unwrap()), true),
        ("big", Arc::new(Int64Array::from(nullable(rng, rows, |rng| rng.i64(..)))), true),
        ("flag", Arc::new(BooleanArray::from(nullable(rng, rows, Rng::bool))), true),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// DataFusion 55 leaves it to chance where NaNs and zeros stand in a percentile, so it gets none.
pub fn for_percentiles(sql: &str) -> String {
    let ordinary = "FROM (SELECT * FROM a WHERE (NOT isnan(f) AND abs(f) > 0) IS NOT FALSE) a";
    if IS_55 { sql.replace("FROM a", ordinary) } else { sql.to_owned() }
}

/// Gives each session the tables `a`, a smaller `b`, and `sorted`, which is known to be in order of `id`.
pub fn register(rng: &mut Rng, sessions: [&SessionContext; 2]) {
    for (name, rows, partitions) in
        [("a", 900, rng.usize(1..=5)), ("b", 300, rng.usize(1..=3)), ("sorted", 1200, 1)]
    {
        let all = table(rng, rows);
        let mut batches = vec![Vec::new(); partitions];
        for start in (0..rows).step_by(100) {
            batches[rng.usize(..partitions)].push(all.slice(start, 100));
        }
        let order = (name == "sorted").then(|| vec![col("id").sort(true, false)]);
        for session in sessions {
            let table = MemTable::try_new(all.schema(), batches.clone()).unwrap();
            session
                .register_table(
                    name,
                    Arc::new(table.with_sort_order(Vec::from_iter(order.clone()))),
                )
                .unwrap();
        }
    }
}
