//! Dictionaries and runs, which memweir's operators expand and then restore.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, DictionaryArray, Int8Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionContext;
use memweir_operators::cast_exactly;

use crate::support::*;

const BATCH_ROWS: i64 = 500;

fn register(context: &SessionContext, batches: &[RecordBatch]) {
    let table = MemTable::try_new(batches[0].schema(), vec![batches.to_vec()]).unwrap();
    context.register_table("t", Arc::new(table)).unwrap();
}

fn batch(number: i64, column: ArrayRef) -> RecordBatch {
    let ids = Int64Array::from_iter_values(number * BATCH_ROWS..(number + 1) * BATCH_ROWS);
    RecordBatch::try_from_iter_with_nullable([
        ("id", Arc::new(ids) as _, false),
        ("c", column, true),
    ])
    .unwrap()
}

/// The one column of `sql`, which has one batch.
async fn column(sql: &str) -> ArrayRef {
    let batches = stock(1).sql(sql).await.unwrap().collect().await.unwrap();
    Arc::clone(batches[0].column(0))
}

fn dictionary(values: DataType) -> DataType {
    DataType::Dictionary(Box::new(DataType::Int8), Box::new(values))
}

const QUERIES: [(&str, &str); 5] = [
    ("MemweirHashJoinExec", "SELECT x.c, y.id FROM t x JOIN t y ON x.id = y.id + 1"),
    ("MemweirSortExec", "SELECT c, id FROM t ORDER BY id * 7 % 1000, id"),
    ("MemweirWindowExec", "SELECT c, count(*) OVER (PARTITION BY id % 3) FROM t"),
    ("MemweirAggregateExec", "SELECT c, sum(id) FROM t GROUP BY c"),
    (
        "MemweirFilterExec",
        "SELECT c, sum(id) AS n FROM t GROUP BY c HAVING sum(id) % 4 = 0 ORDER BY n",
    ),
];

#[tokio::test(flavor = "multi_thread")]
async fn a_column_of_any_encoding_spills_and_keeps_its_type() {
    let word = "CASE WHEN value % 11 > 0 THEN arrow_cast('w' || (value / 7 % 40), 'Utf8') END";
    let list = |item| DataType::new_list(item, true);
    let runs = DataType::RunEndEncoded(
        Arc::new(Field::new("run_ends", DataType::Int16, false)),
        Arc::new(Field::new("values", DataType::Utf8, true)),
    );
    let field = Field::new("w", dictionary(DataType::Utf8), true);
    let cases = [
        (word.to_owned(), dictionary(DataType::Utf8)),
        (word.to_owned(), runs),
        (format!("[{word}, 'x']"), list(dictionary(DataType::Utf8))),
        (format!("[{word}]"), dictionary(list(DataType::Utf8))),
        (format!("named_struct('w', {word})"), DataType::Struct(vec![field].into())),
    ];
    let rig = Rig::forced();
    for (expr, data_type) in cases {
        let plain = column(&format!("SELECT {expr} FROM range({BATCH_ROWS})")).await;
        let encoded = cast_exactly(&plain, &data_type).unwrap();
        // The reference has no encoding, so it does not depend on that cast.
        let (ours, reference) = (rig.session(2), stock(2));
        register(&ours, &[0, 1, 2].map(|number| batch(number, Arc::clone(&encoded))));
        register(&reference, &[0, 1, 2].map(|number| batch(number, Arc::clone(&plain))));
        assert_same_values(&ours, &reference).await;
    }
    assert!(rig.spilled_bytes() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn dictionaries_with_more_values_together_than_their_keys_can_number() {
    let (mut encoded, mut plain) = (Vec::new(), Vec::new());
    for number in 0..6 {
        let words = column(&format!("SELECT 'w{number}-' || value FROM range(100)")).await;
        let keys = Int8Array::from_iter_values((0..BATCH_ROWS).map(|row| (row % 100) as i8));
        let column = Arc::new(DictionaryArray::new(keys, Arc::clone(&words))) as ArrayRef;
        plain.push(batch(number, cast_exactly(&column, words.data_type()).unwrap()));
        encoded.push(batch(number, column));
    }
    let rig = Rig::forced();
    let (ours, reference) = (rig.session(1), stock(1));
    register(&ours, &encoded);
    register(&reference, &plain);
    assert_same_values(&ours, &reference).await;
    let last = "SELECT id % 3 AS k, last_value(c ORDER BY id) FROM t GROUP BY k ORDER BY k";
    assert_eq!(rows(&ours, last).await.unwrap(), rows(&reference, last).await.unwrap());
}

async fn assert_same_values(ours: &SessionContext, reference: &SessionContext) {
    for (name, sql) in QUERIES {
        let plan = plan(ours, sql).await;
        let shown = format!("{:?}\n{}", plan.schema(), text(&plan));
        assert!(count(&plan, name) > 0, "{shown}");
        let mut found = run(ours, plan).await.unwrap_or_else(|error| panic!("{shown}{error}"));
        let mut expected = rows(reference, sql).await.unwrap();
        if name != "MemweirSortExec" {
            found.sort_unstable();
            expected.sort_unstable();
        }
        assert!(found == expected, "{shown}");
    }
}
