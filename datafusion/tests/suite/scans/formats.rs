//! Arrow IPC, JSON arrays and a host's own format.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::ipc::CompressionType;
use datafusion::arrow::ipc::writer::{
    DictionaryHandling, FileWriter, IpcWriteOptions, StreamWriter,
};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileScanConfigBuilder, FileSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::memory::InMemory;
use datafusion::object_store::{ObjectStore, ObjectStoreExt};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::{FutureExt, StreamExt, future, stream};
use memweir_testing::seeded_rng;
use tempfile::tempdir;

use super::{BUDGET_BYTES, KIB, create, long_rows_together, sessions, table};
use crate::support::*;

const CODECS: [Option<CompressionType>; 3] =
    [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)];

fn ipc(batches: &[RecordBatch], is_stream: bool, codec: Option<CompressionType>) -> Vec<u8> {
    let options = IpcWriteOptions::default().try_with_compression(codec).unwrap();
    let options = options.with_dictionary_handling(DictionaryHandling::Delta);
    let schema = batches[0].schema();
    if is_stream {
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
        batches.iter().for_each(|batch| writer.write(batch).unwrap());
        return writer.into_inner().unwrap();
    }
    let mut writer = FileWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn slices(batch: &RecordBatch, rows: usize) -> Vec<RecordBatch> {
    let starts = (0..batch.num_rows()).step_by(rows);
    starts.map(|start| batch.slice(start, rows.min(batch.num_rows() - start))).collect()
}

async fn batch_of(sql: &str) -> RecordBatch {
    let batches = stock(1).sql(sql).await.unwrap().collect().await.unwrap();
    concat_batches(&batches[0].schema(), &batches).unwrap()
}

#[tokio::test]
async fn an_arrow_batch_or_dictionary_that_cannot_fit_is_refused_unless_it_is_not_read() {
    let (folder, rng) = (tempdir().unwrap(), &mut seeded_rng());
    let path = folder.path().join("t.arrow");
    let text = "repeat(lpad(value || '', 32), 1024)";
    for body in [text.to_owned(), format!("arrow_cast({text}, 'Dictionary(Int32, Utf8)')")] {
        let table =
            [batch_of(&format!("SELECT {body} AS body, value AS id FROM range(300)")).await];
        for codec in CODECS {
            fs::write(&path, ipc(&table, rng.bool(), codec)).unwrap();
            let rig = Rig::new(BUDGET_BYTES);
            let [ours, stock] = sessions(&rig, &[create("ARROW", &path)]).await;
            assert_same(&ours, &stock, "SELECT id FROM t").await;
            assert!(rig.settle().await.peak_bytes < BUDGET_BYTES / 4);

            let error = rows(&ours, "SELECT * FROM t").await.map(drop).unwrap_err();
            assert!(matches!(error, DataFusionError::ResourcesExhausted(_)), "{error}");
            assert!(error.to_string().contains("t.arrow, or write it in smaller"), "{error}");
            assert!(rig.settle().await.peak_bytes < BUDGET_BYTES / 4);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ranges_and_remote_arrow_files_are_read_a_batch_at_a_time() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.arrow");
    let batches = slices(&table(1000, |row| format!("{row:16}").repeat(KIB)), 30);
    for (is_stream, is_remote) in [(false, false), (false, true), (true, true)] {
        // DataFusion 55 cannot read the schema of such a file.
        if IS_55 && is_remote && !is_stream {
            continue;
        }
        let (rig, store) = (Rig::new(BUDGET_BYTES), Arc::new(InMemory::new()));
        let contents = ipc(&batches, is_stream, None);
        fs::write(&path, &contents).unwrap();
        store.put(&"t.arrow".into(), contents.into()).await.unwrap();
        let (ours, stock) = (rig.session(2), stock(1));
        for session in [&ours, &stock] {
            session.register_object_store(&"memory://".parse().unwrap(), store.clone());
            let path = if is_remote { Path::new("memory:///t.arrow") } else { &path };
            session.sql(&create("ARROW", path)).await.unwrap();
        }
        assert_same(&ours, &stock, "SELECT id, octet_length(body) FROM t").await;
        let peak_bytes = rig.settle().await.peak_bytes;
        assert!(peak_bytes < BUDGET_BYTES / 2, "{peak_bytes}");
    }
}

#[tokio::test]
async fn arrow_columns_of_any_layout_are_projected() {
    let (folder, rng) = (tempdir().unwrap(), &mut seeded_rng());
    let path = folder.path().join("part=7/t.arrow");
    fs::create_dir(path.parent().unwrap()).unwrap();
    let columns = [
        "NULL",
        "value % 3 = 0",
        "arrow_cast(text, 'Utf8View')",
        "arrow_cast(text, 'LargeUtf8')",
        "arrow_cast(text, 'Dictionary(Int32, Utf8)')",
        "arrow_cast(text, 'RunEndEncoded(\"run_ends\": non-null Int32, \"values\": Utf8)')",
        "CAST(value AS DECIMAL(30, 2))",
        "[arrow_cast(text, 'Utf8View'), NULL]",
        "arrow_cast([value, 1], 'FixedSizeList(2, Int64)')",
        "arrow_cast([value, 1], 'ListView(Int64)')",
        "struct(value, arrow_cast(text, 'Dictionary(Int16, Utf8)'), [text])",
        "MAP {'key': text}",
        "value",
    ];
    let named = columns.iter().enumerate().map(|(at, column)| format!("{column} AS c{at}"));
    let text = "CASE WHEN value % 5 > 0 THEN repeat(value || '', 9) END AS text";
    let named = named.collect::<Vec<_>>().join(", ");
    let rows_up_to = |end| format!("SELECT {named} FROM (SELECT *, {text} FROM range({end}))");
    // The second batch extends the dictionaries of the first.
    let batches = [batch_of(&rows_up_to(40)).await, batch_of(&rows_up_to(90)).await];
    for (codec, is_stream) in CODECS.into_iter().flat_map(|codec| [(codec, false), (codec, true)]) {
        let contents = ipc(&batches, is_stream, codec);
        fs::write(&path, &contents).unwrap();
        let rig = Rig::new(BUDGET_BYTES);
        let [ours, stock] = sessions(&rig, &[create("ARROW", folder.path())]).await;
        let mut names: Vec<_> = (0..columns.len()).map(|at| format!("c{at}")).collect();
        rng.shuffle(&mut names);
        for chosen in names.chunks(3).map(|names| names.join(", ")) {
            assert_same(&ours, &stock, &format!("SELECT {chosen}, part IS NULL FROM t")).await;
        }
        assert_same(&ours, &stock, "SELECT * EXCLUDE (part) FROM t").await;
        assert_same(&ours, &stock, "SELECT count(*) FROM t").await;

        fs::write(&path, &contents[..contents.len() - 100]).unwrap();
        let error = rows(&ours, "SELECT c1 FROM t").await.unwrap_err();
        assert!(
            error.to_string().contains(["footer", "cut short"][usize::from(is_stream)]),
            "{error}"
        );
    }
}

#[tokio::test]
async fn long_elements_of_a_json_array() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("t.json");
    let element = |id| {
        let body = long_rows_together(id);
        format!(r#"{{"id": {id}, "odd": ["],\"}}", "\\"], "body": "{body}"}}"#)
    };
    let elements: Vec<_> = (8000..9300).map(element).collect();
    fs::write(&path, format!(" [\n{}\n]\n", elements.join(" ,\n"))).unwrap();
    let rig = Rig::new(BUDGET_BYTES);
    let create = create("JSON", &path) + " OPTIONS ('format.newline_delimited' 'false')";
    let whole_files = "SET datafusion.optimizer.repartition_file_scans = false".to_owned();
    let [ours, stock] = sessions(&rig, &[whole_files, create]).await;
    assert_same(&ours, &stock, "SELECT id, odd, octet_length(body) FROM t").await;
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes < BUDGET_BYTES / 2, "{peak_bytes}");

    for (text, cause) in [(r#"[{"id": 1},"#, "ends inside"), (r#"{"id": 1}"#, "outside its array")]
    {
        fs::write(&path, text).unwrap();
        let error = rows(&ours, "SELECT id FROM t").await.unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("t.json"), "{error}");
    }
}

/// Each of its files has the same rows, which it makes in batches of the size that it is given.
#[derive(Clone)]
struct HostFormat {
    schema: TableSchema,
    metrics: ExecutionPlanMetricsSet,
    batch_rows: usize,
}

const HOST_ROWS: usize = 10_000;

impl FileOpener for HostFormat {
    fn open(&self, _: PartitionedFile) -> Result<FileOpenFuture> {
        let rows = self.batch_rows;
        let batches = (0..HOST_ROWS).step_by(rows).map(move |start| {
            Ok(table(rows.min(HOST_ROWS - start), |row| long_rows_together(start + row)))
        });
        Ok(future::ok(stream::iter(batches).boxed()).boxed())
    }
}

impl FileSource for HostFormat {
    fn create_file_opener(
        &self,
        _: Arc<dyn ObjectStore>,
        _: &FileScanConfig,
        _: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        Ok(Arc::new(self.clone()))
    }

    fn table_schema(&self) -> &TableSchema {
        &self.schema
    }

    fn with_batch_size(&self, batch_rows: usize) -> Arc<dyn FileSource> {
        Arc::new(Self { batch_rows, ..self.clone() })
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    fn file_type(&self) -> &str {
        "host"
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}

#[tokio::test]
async fn long_rows_of_a_hosts_format() {
    let schema = table(0, long_rows_together).schema().into();
    let source = HostFormat { schema, metrics: ExecutionPlanMetricsSet::new(), batch_rows: 1 };
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source));
    let scan =
        DataSourceExec::from_data_source(config.with_file(PartitionedFile::new("t", 1)).build());

    let rig = Rig::new(BUDGET_BYTES);
    let ours = rig.session(1);
    let state = ours.state();
    let scan = state.physical_optimizers().last().unwrap().optimize(scan, state.config_options());
    let found = run(&ours, scan.unwrap()).await.unwrap();
    let bodies = found.iter().map(|row| row.split('|').nth(1).unwrap());
    assert!(bodies.eq((0..HOST_ROWS).map(long_rows_together)));
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes < BUDGET_BYTES / 2, "{peak_bytes}");
}

#[tokio::test]
async fn an_error_names_the_damaged_file() {
    let batch = table(2000, |row| format!("row {row}"));
    for format in ["parquet", "arrow", "csv", "json"] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("damaged").with_extension(format);
        let writer = stock(1);
        writer.register_batch("batch", batch.clone()).unwrap();
        rows(&writer, &format!("COPY batch TO '{}'", path.display())).await.unwrap();
        let [ours, _] = sessions(&Rig::new(BUDGET_BYTES), &[create(format, &path)]).await;

        let mut contents = fs::read(&path).unwrap();
        let start = if format == "parquet" { 4 } else { contents.len() - 60 };
        contents[start..][..40].fill(0xff);
        fs::write(&path, contents).unwrap();
        let error = rows(&ours, "SELECT * FROM t").await.unwrap_err().to_string();
        assert!(error.contains(&format!("damaged.{format})")), "{error}");
    }
}
