//! A file's key-value metadata reaches the output as far as it still holds.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use parquet_rs::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};
use tempfile::tempdir;

use super::data::{batch, ints};
use super::harness::TIGHT;
use super::parquet_folders::typed;
use super::parquet_read::{scan, scan_all, write_plain};
use super::parquet_types::{sorted, written};
use crate::{Join, JoinType, WindowFunction};

const SPARK_SCHEMA: &str = "org.apache.spark.sql.parquet.row.metadata";

fn write_with(path: &Path, batch: RecordBatch, entries: &[(&str, Value)]) {
    let entries = entries.iter().map(|(key, value)| (*key, value.to_string()));
    let schema = batch
        .schema()
        .as_ref()
        .clone()
        .with_metadata(arrow::datatypes::Metadata::from_iter(entries));
    write_plain(path, &batch.with_schema(Arc::new(schema)).unwrap());
}

/// From the footer itself, where readers that know nothing of Arrow look.
fn entry(reader: &ParquetRecordBatchReaderBuilder<File>, key: &str) -> Value {
    let entries = reader.metadata().file_metadata().key_value_metadata().unwrap();
    let text = entries.iter().find(|entry| entry.key == key).and_then(|entry| entry.value.as_ref());
    text.map_or(Value::Null, |text| serde_json::from_str(text).unwrap())
}

fn column(name: &str, numpy_type: &str) -> Value {
    let pandas_type = numpy_type.to_lowercase();
    json!({ "name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type })
}

fn pandas(index: Value, columns: &[Value]) -> Value {
    json!({ "index_columns": index, "columns": columns, "column_indexes": [] })
}

#[test]
fn keys_are_kept_but_a_description_of_other_columns_is_not() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let mut frame = pandas(json!(["ref", "id"]), &[column("id", "int64"), column("ref", "Int64")]);
    frame["attributes"] = json!({ "unit": "m" });
    let entries = [("pandas", frame), ("owner", json!("sales")), (SPARK_SCHEMA, json!({}))];
    write_with(&path, batch([("id", ints([2, 1])), ("ref", ints([Some(1), None]))]), &entries);
    let reader = sorted(&path);
    entries.iter().for_each(|(key, value)| assert_eq!(entry(&reader, key), *value));
    assert!(reader.schema().fields().iter().all(|field| field.metadata().is_empty()));

    let reader =
        written(&path, |plan| scan_all(plan, &path)?.window(&[], &[], &[WindowFunction::Rank]));
    assert_eq!(
        [entry(&reader, "owner"), entry(&reader, SPARK_SCHEMA)],
        [json!("sales"), Value::Null]
    );
    assert_eq!(entry(&reader, "pandas")["columns"], entries[0].1["columns"]);
}

#[test]
fn a_range_index_is_dropped_because_rows_move() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let range = json!([{ "kind": "range", "name": "n", "start": 5, "stop": 7, "step": 1 }]);
    write_with(
        &path,
        batch([("id", ints([2, 1]))]),
        &[("pandas", pandas(range, &[column("id", "int64")]))],
    );
    assert_eq!(entry(&sorted(&path), "pandas"), pandas(json!([]), &[column("id", "int64")]));
}

#[test]
fn a_columns_entry_follows_it_through_a_union_and_a_join() {
    let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
    for (name, id, numpy_type) in
        [("a", ints([1]), "int64"), ("b", typed("2", &DataType::Int32), "Int32")]
    {
        let frame = pandas(json!(["id"]), &[column("id", numpy_type)]);
        write_with(&folder.path().join(name), batch([("id", id)]), &[("pandas", frame)]);
    }
    let reader = written(&out.path().join("out"), |plan| {
        let on = Join::new(JoinType::Left, &[("id", "id")]);
        scan_all(plan, folder.path())?.join(scan_all(plan, folder.path())?, &on)
    });
    let columns = [column("id", "Int64"), column("id_right", "Int64")];
    assert_eq!(entry(&reader, "pandas"), pandas(json!(["id"]), &columns));
}

#[test]
fn geoparquet_keeps_what_holds_for_every_file() {
    let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
    let geo = |column: Value| json!({ "version": "1.1.0", "primary_column": "g", "columns": { "g": column } });
    let write = |name: &str, crs: &str, at: i32| {
        let column = json!({ "encoding": "WKB", "crs": crs, "geometry_types": ["Point"], "bbox": [at, at, at, at] });
        let part = batch([("id", ints([1])), ("g", typed("point", &DataType::Binary))]);
        write_with(&folder.path().join(name), part, &[("geo", geo(column.clone()))]);
        geo(column)
    };
    let copy =
        || entry(&written(&out.path().join("out"), |plan| scan_all(plan, folder.path())), "geo");
    assert_eq!(write("a", "EPSG:3857", 1), copy());
    write("b", "EPSG:3857", 2);
    assert_eq!(copy(), geo(json!({ "encoding": "WKB", "crs": "EPSG:3857", "geometry_types": [] })));
    write("c", "EPSG:4326", 2);
    let message = scan(&TIGHT, folder.path()).unwrap_err().message;
    assert!(message.contains("another coordinate system"), "{message}");
}
