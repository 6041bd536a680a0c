//! Scans of a host's own `ListingTable`s, whose rows, row groups and files are far from ordinary.

mod formats;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Float64Array, Int64Array, ListBuilder, RecordBatch, StringArray, StringBuilder,
};
use datafusion::arrow::compute::cast;
use datafusion::common::DataFusionError;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::datasource::physical_plan::{FileScanConfig, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use datafusion::physical_plan::metrics::MetricValue;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use memweir_operators::batches::live_bytes;
use memweir_testing::seeded_rng;
use tempfile::tempdir;

use crate::support::*;

const KIB: usize = 1 << 10;
const BUDGET_BYTES: usize = 8 * MIB;

fn numbers(rows: usize) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..rows as i64))
}

fn table(rows: usize, text: impl Fn(usize) -> String) -> RecordBatch {
    let bodies = Arc::new(StringArray::from_iter_values((0..rows).map(text)));
    RecordBatch::try_from_iter([("id", numbers(rows)), ("body", bodies)]).unwrap()
}

/// Twice the budget, in 500 rows among 20,000.
fn long_rows_together(row: usize) -> String {
    format!("{row}{}", "x".repeat(if (9000..9500).contains(&row) { 32 * KIB } else { 0 }))
}

fn small_pages() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_write_batch_size(4).set_data_page_size_limit(16 * KIB)
}

fn write(path: &Path, batch: &RecordBatch, properties: WriterPropertiesBuilder) {
    let (file, properties) = (File::create(path).unwrap(), Some(properties.build()));
    let mut writer = ArrowWriter::try_new(file, batch.schema(), properties).unwrap();
    // Parquet 59 recurses for each row group of a batch.
    let (rows, step) = (batch.num_rows(), 500);
    for start in (0..rows).step_by(step) {
        writer.write(&batch.slice(start, step.min(rows - start))).unwrap();
    }
    writer.close().unwrap();
}

/// A session of `rig` and a stock one, each after `statements`.
async fn sessions(rig: &Rig, statements: &[String]) -> [SessionContext; 2] {
    let sessions = [rig.session(1), stock(1)];
    for (session, statement) in
        sessions.iter().flat_map(|it| statements.iter().map(move |sql| (it, sql)))
    {
        session.sql(statement).await.unwrap();
    }
    sessions
}

fn create(format: &str, path: &Path) -> String {
    format!("CREATE EXTERNAL TABLE t STORED AS {format} LOCATION '{}'", path.display())
}

/// Reads all of `t`, and checks its rows, its batches' sizes and the query's peak.
async fn assert_holds(statements: &[String], rows: usize) {
    let rig = Rig::new(BUDGET_BYTES);
    let [ours, stock] = sessions(&rig, statements).await;
    let mut batches =
        execute_stream(plan(&ours, "SELECT * FROM t").await, ours.task_ctx()).unwrap();
    let (mut found_rows, mut count) = (0, 0);
    while let Some(batch) = batches.try_next().await.unwrap() {
        assert!(live_bytes(batch.columns()) <= BUDGET_BYTES / 32);
        (found_rows, count) = (found_rows + batch.num_rows(), count + 1);
    }
    drop(batches);
    assert!(found_rows == rows && count < rows / 2, "{found_rows} rows in {count} batches");
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes < BUDGET_BYTES / 2, "{peak_bytes}");
    assert_same(&ours, &stock, "SELECT id FROM t WHERE body IS NOT NULL").await;
}

#[tokio::test]
async fn long_rows_that_come_together_in_a_row_group_above_the_limit() {
    let folder = tempdir().unwrap();
    let (path, table) = (folder.path().join("t.parquet"), table(20_000, long_rows_together));
    for codec in [Compression::UNCOMPRESSED, Compression::SNAPPY] {
        write(&path, &table, small_pages().set_dictionary_enabled(false).set_compression(codec));
        assert_holds(&[create("PARQUET", &path)], 20_000).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_share_short_ranges_unless_the_host_can_tell_them_apart() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    let groups = WriterProperties::builder().set_max_row_group_row_count(Some(170));
    write(&path, &table(4000, |row| row.to_string()), groups);
    let [ours, stock] = [Rig::new(256 * MIB).session(2), stock(2)];
    for session in [&ours, &stock] {
        session.sql("SET datafusion.optimizer.repartition_file_min_size = 1000").await.unwrap();
        session.sql("SET datafusion.execution.batch_size = 100").await.unwrap();
        session.sql(&create("PARQUET", &path)).await.unwrap();
    }
    let (combined, apart) =
        ("SELECT id % 9, max(body) FROM t GROUP BY 1", "SELECT * FROM t WHERE body <> '7'");
    for (sql, expected) in [(combined, 8), (apart, 2)] {
        let plan = assert_same(&ours, &stock, sql).await;
        let scan = find(&plan, "DataSourceExec").unwrap().downcast_ref::<DataSourceExec>().unwrap();
        let files = scan.data_source().downcast_ref::<FileScanConfig>().unwrap();
        assert_eq!(files.file_groups.iter().map(|group| group.len()).sum::<usize>(), expected);
    }
}

#[tokio::test]
async fn strings_that_expand_from_a_dictionary_or_from_prefixes() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    let table = table(4000, |row| format!("{}{}", "x".repeat(row / 2000 * 8 * KIB), row % 3));
    let prefixes = WriterProperties::builder().set_writer_version(WriterVersion::PARQUET_2_0);
    for properties in [WriterProperties::builder(), prefixes.set_dictionary_enabled(false)] {
        write(&path, &table, properties);
        for views in [true, false] {
            let layout =
                format!("SET datafusion.execution.parquet.schema_force_view_types = {views}");
            assert_holds(&[layout, create("PARQUET", &path)], 4000).await;
        }
    }
}

#[tokio::test]
async fn many_columns_whose_pages_together_exceed_the_limit() {
    let (folder, rows) = (tempdir().unwrap(), 20_000_i64);
    let path = folder.path().join("t.parquet");
    let column = |number: i64| -> (String, ArrayRef) {
        let values = (0..rows).map(|row| (row % (number + 2) > 0).then_some(row * number));
        let column: ArrayRef = match number % 8 {
            0 => Arc::new(Int64Array::from_iter(values.map(|value| Some(value? % 300)))),
            1 => Arc::new(StringArray::from_iter(values.map(|value| Some(value?.to_string())))),
            _ => Arc::new(Int64Array::from_iter_values((0..rows).map(|row| row * number))),
        };
        (format!("c{number}"), column)
    };
    let mut properties = WriterProperties::builder().set_dictionary_enabled(false);
    for number in (0..64).step_by(8) {
        properties = properties.set_column_dictionary_enabled(format!("c{number}").into(), true);
    }
    let table = RecordBatch::try_from_iter((0..64).map(column)).unwrap();
    write(&path, &table, properties.set_compression(Compression::SNAPPY));

    let rig = Rig::new(BUDGET_BYTES);
    let [ours, _] = sessions(&rig, &[create("PARQUET", &path)]).await;
    let mut batches =
        execute_stream(plan(&ours, "SELECT * FROM t").await, ours.task_ctx()).unwrap();
    let mut start = 0;
    while let Some(batch) = batches.try_next().await.unwrap() {
        for (found, expected) in
            batch.columns().iter().zip(table.slice(start, batch.num_rows()).columns())
        {
            assert_eq!(&cast(found, expected.data_type()).unwrap(), expected);
        }
        start += batch.num_rows();
    }
    drop(batches);
    assert_eq!(start, table.num_rows());
    assert!(rig.settle().await.peak_bytes < BUDGET_BYTES / 2);
}

#[tokio::test]
async fn long_lines_of_csv_and_json() {
    let folder = tempdir().unwrap();
    let lines = |line: fn(usize, String) -> String| -> String {
        (6000..10_000).map(|row| line(row, long_rows_together(row)) + "\n").collect()
    };
    let (csv, json) = (folder.path().join("t.csv"), folder.path().join("t.json"));
    fs::write(&csv, "id,body\n".to_owned() + &lines(|id, body| format!("{id},\"b\n{body}\"")))
        .unwrap();
    fs::write(&json, lines(|id, body| format!(r#"{{"id": {id}, "body": "{body}"}}"#))).unwrap();
    for (format, path) in [("CSV", csv), ("JSON", json)] {
        let rig = Rig::new(BUDGET_BYTES);
        // DataFusion 55 cannot infer the columns of this CSV.
        let columns =
            if IS_55 && format == "CSV" { "(id BIGINT, body TEXT) STORED" } else { "STORED" };
        let [ours, stock] =
            sessions(&rig, &[create(format, &path).replace("STORED", columns)]).await;
        assert_same(&ours, &stock, "SELECT id, octet_length(body) FROM t").await;
        let peak_bytes = rig.settle().await.peak_bytes;
        assert!(peak_bytes < BUDGET_BYTES / 2, "{format}: {peak_bytes}");
    }
}

#[tokio::test]
async fn pieces_give_datafusions_rows_under_any_settings() {
    let (folder, rng) = (tempdir().unwrap(), &mut seeded_rng());
    let path = folder.path().join("t.parquet");
    for _ in 0..3 {
        let (rows, long) = (6000, rng.usize(..5000));
        let width =
            |row: usize| if (long..long + 700).contains(&row) { 2 * KIB } else { row % 200 };
        let text = |row: usize| format!("{}{}", row % 1500, "x".repeat(width(row)));
        let mut lists = ListBuilder::new(StringBuilder::new());
        for row in 0..rows {
            let items = (0..rng.usize(..4)).map(|at| (at != 1).then(|| text(row + at)));
            lists.append_option((row % 11 > 0).then_some(items));
        }
        let plain = table(rows, text);
        let columns = [
            ("id", numbers(rows)),
            ("body", Arc::clone(plain.column(1))),
            ("tags", Arc::new(lists.finish())),
        ];
        let version = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0][rng.usize(..2)];
        let properties = small_pages()
            .set_writer_version(version)
            .set_data_page_row_count_limit(rng.usize(50..3000))
            .set_max_row_group_row_count(Some(rng.usize(1000..7000)))
            .set_dictionary_page_size_limit(rng.usize(..64 * KIB) + 1)
            .set_bloom_filter_enabled(rng.bool())
            .set_statistics_enabled(
                [EnabledStatistics::Chunk, EnabledStatistics::Page][rng.usize(..2)],
            )
            .set_compression([Compression::UNCOMPRESSED, Compression::SNAPPY][rng.usize(..2)]);
        write(&path, &RecordBatch::try_from_iter(columns).unwrap(), properties);

        let set =
            |name: &str, value: bool| format!("SET datafusion.execution.parquet.{name} = {value}");
        for is_filtered in [false, true] {
            let mut statements = vec![
                set("pushdown_filters", is_filtered),
                set("schema_force_view_types", rng.bool()),
                create("PARQUET", &path).replace("LOCATION", "WITH ORDER (id) LOCATION"),
            ];
            if !IS_55 {
                statements.insert(0, set("enable_exact_reverse_scan", true));
            }
            let rig = Rig::new(2 * BUDGET_BYTES);
            let [ours, stock] = sessions(&rig, &statements).await;
            let (all, from) = (
                "id, left(body, 4), octet_length(body), cardinality(tags), left(tags[1], 4)",
                rng.usize(..rows),
            );
            for sql in [
                format!("SELECT {all}, file_row_index() FROM t ORDER BY id"),
                format!("SELECT {all} FROM t WHERE id BETWEEN {from} AND {from} + 2500 OR id < 60"),
                format!("SELECT {all} FROM t WHERE id % 3 = 0 AND body LIKE '1%'"),
                format!("SELECT {all} FROM t ORDER BY id DESC LIMIT {from}"),
                format!("SELECT {all} FROM t LIMIT {from}"),
                format!("SELECT count(*) FROM t WHERE id > {from} OR body LIKE '1%'"),
            ] {
                assert_same(&ours, &stock, &sql).await;
            }
        }
    }
}

#[tokio::test]
async fn a_hosts_selection_of_rows_is_kept() {
    let folder = tempdir().unwrap();
    let (path, table) = (folder.path().join("t.parquet"), table(12_000, long_rows_together));
    write(
        &path,
        &table,
        small_pages().set_dictionary_enabled(false).set_max_row_group_row_count(Some(4600)),
    );
    let chosen = [10..20, 9001..9003, 9100..9300, 11_990..12_000];
    let selection = RowSelection::from_consecutive_ranges(chosen.clone().into_iter(), 12_000);
    let file = PartitionedFile::from_path(path.display().to_string()).unwrap();
    let source = Arc::new(ParquetSource::new(table.schema()));
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source)
        .with_file(file.with_extension(ParquetRowSelection::new(selection)));
    let scan: Arc<dyn ExecutionPlan> = DataSourceExec::from_data_source(config.build());

    let rig = Rig::new(BUDGET_BYTES);
    let (ours, expected) = (rig.session(1), chosen.into_iter().flatten());
    let state = ours.state();
    let scan = state.physical_optimizers().last().unwrap().optimize(scan, state.config_options());
    let found = run(&ours, scan.unwrap()).await.unwrap();
    assert!(
        found.into_iter().eq(expected.map(|row| format!("{row}|{}|", long_rows_together(row))))
    );
    assert!(rig.settle().await.peak_bytes < BUDGET_BYTES / 2);
}

#[tokio::test]
async fn a_page_or_a_footer_that_cannot_fit_is_refused_before_it_is_decoded() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    let large_page = WriterProperties::builder()
        .set_data_page_size_limit(64 * MIB)
        .set_dictionary_enabled(false);
    let many_groups = WriterProperties::builder()
        .set_max_row_group_row_count(Some(1))
        .set_dictionary_enabled(false);
    for (table, properties) in [
        (table(10_000, long_rows_together), large_page),
        (table(6000, |_| String::new()), many_groups),
    ] {
        write(&path, &table, properties.set_compression(Compression::SNAPPY));
        let rig = Rig::new(BUDGET_BYTES);
        let ours = rig.session(1);
        let outcome = async {
            ours.sql(&create("PARQUET", &path)).await?;
            ours.sql("SELECT * FROM t").await?.collect().await
        };
        let error: DataFusionError = outcome.await.map(drop).unwrap_err();
        assert!(error.to_string().contains("does not fit"), "{error}");
        assert!(rig.settle().await.peak_bytes < BUDGET_BYTES);
    }
}

#[tokio::test]
async fn many_files_are_pruned_and_keep_one_set_of_metrics() {
    let folder = tempdir().unwrap();
    for file in 0..200 {
        let table = table(10, |row| format!("{file:03}{row}"));
        write(&folder.path().join(format!("{file}.parquet")), &table, WriterProperties::builder());
    }
    let rig = Rig::new(BUDGET_BYTES);
    let [ours, stock] = sessions(&rig, &[create("PARQUET", folder.path())]).await;
    let plan = assert_same(&ours, &stock, "SELECT * FROM t WHERE body >= '150'").await;
    let metrics = find(&plan, "DataSourceExec").unwrap().metrics().unwrap();
    assert!(metrics.iter().count() < 100 && metrics.output_rows() == Some(500), "{metrics}");
    let pruned = metrics.iter().find_map(|metric| match metric.value() {
        MetricValue::PruningMetrics { name, pruning_metrics } if name.starts_with("files_") => {
            Some(pruning_metrics.pruned())
        }
        _ => None,
    });
    assert_eq!(pruned, Some(150));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_frame_of_a_compressed_text_file_is_read() {
    let (folder, writer) = (tempdir().unwrap(), stock(1));
    let (frame, file) = (folder.path().join("frame.csv.zst"), folder.path().join("all.csv.zst"));
    let format = "OPTIONS ('format.compression' 'zstd', 'format.has_header' 'false')";
    rows(&writer, &format!("COPY (SELECT 7) TO '{}' STORED AS CSV {format}", frame.display()))
        .await
        .unwrap();
    fs::write(&file, fs::read(frame).unwrap().repeat(3)).unwrap();
    let session = Rig::new(BUDGET_BYTES).session(1);
    let create = format!(
        "CREATE EXTERNAL TABLE t (n INT) STORED AS CSV LOCATION '{}' {format}",
        file.display()
    );
    rows(&session, &create).await.unwrap();
    assert_eq!(rows(&session, "SELECT n FROM t").await.unwrap(), ["7|"; 3]);
}

#[tokio::test]
async fn a_nan_is_kept_beside_one_other_value() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    let floats: ArrayRef = Arc::new(Float64Array::from(vec![1.5, f64::NAN]));
    write(
        &path,
        &RecordBatch::try_from_iter([("f", floats)]).unwrap(),
        WriterProperties::builder(),
    );
    let [ours, _] = sessions(&Rig::new(BUDGET_BYTES), &[create("PARQUET", &path)]).await;
    assert_eq!(rows(&ours, "SELECT f FROM t").await.unwrap(), ["1.5|", "NaN|"]);
    assert_eq!(rows(&ours, "SELECT f FROM t ORDER BY f DESC LIMIT 1").await.unwrap(), ["NaN|"]);
}
