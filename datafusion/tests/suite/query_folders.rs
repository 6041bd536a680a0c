//! The `sql` example reads folders, and writes its result, as `weir` does.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::basic::{LogicalType, TimeUnit};
use datafusion::parquet::data_type::{Int96, Int96Type};
use datafusion::parquet::file::writer::SerializedFileWriter;
use datafusion::parquet::schema::parser::parse_message_type;
use memweir_operators::parquet::ParquetWriter;
use tempfile::TempDir;

use crate::query_file::job::{Job, Output};
use crate::support::{Rig, rows_of, stock};

struct Data(TempDir);

impl Data {
    /// Each file holds the result of its query.
    async fn of(files: &[(&str, &str)]) -> Self {
        let data = Self(tempfile::tempdir().unwrap());
        for (name, sql) in files {
            let batches = stock(1).sql(sql).await.unwrap().collect().await.unwrap();
            let mut writer =
                ArrowWriter::try_new(data.create(name), batches[0].schema(), None).unwrap();
            batches.iter().for_each(|batch| writer.write(batch).unwrap());
            writer.close().unwrap();
        }
        data
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn create(&self, name: &str) -> File {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        File::create(self.path(name)).unwrap()
    }

    /// The header and the rows of the result, which is left as the table `result`.
    async fn query(&self, sql: &str) -> Result<Vec<String>, String> {
        let (query, result) = (self.path("query.sql"), self.path("result.parquet"));
        fs::write(&query, sql).unwrap();
        let (job, rig) = (Job::open(self.0.path(), &query).unwrap(), Rig::forced());
        job.run(rig.session(2), Output::File(&result))
            .await
            .map_err(|error| format!("{error:#}"))?;
        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(result).unwrap()).unwrap();
        let header =
            reader.schema().fields().iter().map(|field| format!("{}|", field.name())).collect();
        let rows = reader.build().unwrap().flat_map(|batch| rows_of(&batch.unwrap()));
        Ok(std::iter::once(header).chain(rows).collect())
    }
}

#[tokio::test]
async fn partitions_are_columns_and_prune() {
    let data = Data::of(&[
        ("t/day=2024-01-02/name=NULL/part.parquet", "SELECT 1 id"),
        ("t/day=2024-01-03/name=__HIVE_DEFAULT_PARTITION__/part", "SELECT 2 id"),
        ("t/day=2024-01-03/name=a%2F%25 [b]/part.pq", "SELECT 3 id"),
        ("t/_temporary/part.parquet", "SELECT 4 id"),
        ("days.parquet", "SELECT DATE '2024-01-02' AS day"),
    ])
    .await;
    assert_eq!(
        data.query("SELECT *, name IS NULL n FROM t ORDER BY id").await.unwrap(),
        [
            "id|day|name|n|",
            "1|2024-01-02|NULL|false|",
            "2|2024-01-03|NULL|true|",
            "3|2024-01-03|a/% [b]|false|"
        ]
    );
    let joined =
        data.query("SELECT id, t.day, days.day FROM t JOIN days ON t.day = days.day").await;
    assert_eq!(joined.unwrap(), ["id|day|day_1|", "1|2024-01-02|2024-01-02|"]);
    let plan =
        data.query("EXPLAIN SELECT id FROM t WHERE day < '2024-01-03'").await.unwrap().concat();
    assert!(plan.contains("day=2024-01-02") && !plan.contains("day=2024-01-03"), "{plan}");
    assert_eq!(data.query("SELECT id FROM t WHERE name = 'none'").await.unwrap(), ["id|"]);
}

#[tokio::test]
async fn files_are_united_by_name_and_still_filtered_in_the_scan() {
    let data = Data::of(&[
        ("t/a", "SELECT 1::INT id, arrow_cast(1000, 'Timestamp(ms)') AS at, [{a: 1}] s"),
        ("t/b", "SELECT 'x' note, 2 \"ID\", arrow_cast(5, 'Timestamp(ns)') AS at, [{b: 2}] s"),
    ])
    .await;
    let rows = [
        "id|at|s|note|",
        "1|1970-01-01T00:00:01|[{a: 1, b: NULL}]|NULL|",
        "2|1970-01-01T00:00:00.000000005|[{a: NULL, b: 2}]|x|",
    ];
    assert_eq!(data.query("SELECT * FROM t ORDER BY id").await.unwrap(), rows);
    assert_eq!(
        data.query("SELECT * FROM t WHERE at > '1970-01-01T00:00:00.5'").await.unwrap(),
        rows[..2]
    );
    let totals = data.query("SELECT count(*), count(note), max(id), max(at) FROM t").await;
    assert_eq!(totals.unwrap()[1], "2|1|2|1970-01-01T00:00:01|");
    let plan = data.query("EXPLAIN SELECT note FROM t WHERE id = 2").await.unwrap().concat();
    assert_eq!(plan.matches("pruning_predicate").count(), 2, "{plan}");
}

#[tokio::test]
async fn what_cannot_be_read_exactly_is_refused() {
    let data = Data::of(&[
        ("lake/part.parquet", "SELECT 1 id"),
        ("clash/a", "SELECT 1 id"),
        ("clash/b", "SELECT 'x' id"),
        ("rounded/a", "SELECT 9007199254740993 id"),
        ("rounded/b", "SELECT 0.5::DOUBLE id"),
    ])
    .await;
    data.create("lake/_delta_log/0.json");
    for (table, named) in
        [("lake", "Delta Lake"), ("clash", "clash/a"), ("rounded", "\"id\" does not fit")]
    {
        let message = data.query(&format!("SELECT * FROM {table}")).await.unwrap_err();
        assert!(message.contains(named), "{message}");
        assert!(!data.path("result.parquet").exists());
    }
}

#[tokio::test]
async fn sparks_last_day_is_in_the_year_9999() {
    let data = Data::of(&[]).await;
    let schema = Arc::new(parse_message_type("message spark { required int96 until; }").unwrap());
    let mut writer =
        SerializedFileWriter::new(data.create("t.parquet"), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let julian_days = [2_440_588, 5_373_484].map(|day| Int96::from(vec![0, 0, day]));
    column.typed::<Int96Type>().write_batch(&julian_days, None, None).unwrap();
    column.close().and_then(|()| group.close()).unwrap();
    writer.close().unwrap();
    for sql in ["SELECT max(until) FROM t", "SELECT until FROM t WHERE until > DATE '2000-01-01'"] {
        assert_eq!(data.query(sql).await.unwrap()[1..], ["9999-12-31T00:00:00|"]);
    }
}

#[tokio::test]
async fn an_interval_keeps_its_months() {
    let data = Data::of(&[]).await;
    data.query("SELECT INTERVAL '14 months 3 days 2 seconds' term").await.unwrap();
    let later = data.query("SELECT TIMESTAMP '2000-01-01' + term FROM result").await;
    assert_eq!(later.unwrap()[1..], ["2001-03-04T00:00:02|"]);
}

#[tokio::test]
async fn a_logical_type_reaches_the_result_and_hinders_no_plan() {
    let data = Data::of(&[]).await;
    let noon = ScalarValue::Time64Microsecond(Some(43_200_000_000));
    let is_utc = std::collections::HashMap::from([("adjusted_to_utc".to_owned(), String::new())]);
    let zoned = Field::new("t", noon.data_type(), true).with_metadata(is_utc);
    let batch =
        RecordBatch::try_new(Arc::new(Schema::new(vec![zoned])), vec![noon.to_array().unwrap()])
            .unwrap();
    let mut writer =
        ParquetWriter::create(data.path("z.parquet"), &batch.schema(), 1 << 20).unwrap();
    writer.write(&batch).and_then(|()| writer.commit()).unwrap();
    for (sql, is_zoned) in [
        ("SELECT a.t AS renamed FROM z a JOIN z b ON a.t = b.t GROUP BY a.t ORDER BY 1", true),
        ("CREATE VIEW v AS SELECT t FROM z UNION SELECT t FROM z; SELECT * FROM v", true),
        (
            "WITH RECURSIVE r AS (SELECT t FROM z UNION SELECT arrow_cast('12:00', 'Time64(us)') FROM r) SELECT 1::BIGINT FROM r",
            false,
        ),
    ] {
        assert_eq!(data.query(sql).await.unwrap().len(), 2, "{sql}");
        let reader = ParquetRecordBatchReaderBuilder::try_new(
            File::open(data.path("result.parquet")).unwrap(),
        );
        let column = reader.unwrap().parquet_schema().column(0);
        let expected = is_zoned.then(|| LogicalType::time(true, TimeUnit::MICROS));
        assert_eq!(column.logical_type_ref(), expected.as_ref(), "{sql}");
    }
}
