//! Types and names come out of a file as they went in.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date64Array, FixedSizeBinaryArray, IntervalMonthDayNanoArray, RecordBatch,
};
use arrow::datatypes::DataType::*;
use arrow::datatypes::TimeUnit::*;
use arrow::datatypes::{IntervalMonthDayNano, Schema};
use base64::prelude::{BASE64_STANDARD, Engine};
use parquet_rs::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet_rs::arrow::arrow_writer::ArrowWriterOptions;
use parquet_rs::arrow::{
    ARROW_SCHEMA_META_KEY, ArrowWriter, add_encoded_arrow_schema_to_metadata, encode_arrow_schema,
};
use parquet_rs::basic::{EdgeInterpolationAlgorithm, LogicalType, Repetition, Type as Physical};
use parquet_rs::file::metadata::KeyValue;
use parquet_rs::file::properties::WriterProperties;
use parquet_rs::schema::parser::parse_message_type;
use parquet_rs::schema::types::{SchemaDescriptor, Type, TypePtr};
use tempfile::tempdir;

use super::data::*;
use super::harness::*;
use super::parquet_folders::{list, structure, typed};
use super::parquet_read::{scan, scan_all, write_plain};
use crate::error::Result;
use crate::parquet::ParquetWriter;
use crate::{Aggregate, Flow, Plan, SortKey, WindowFunction};

type Reader = ParquetRecordBatchReaderBuilder<File>;

fn types(columns: &str) -> Vec<TypePtr> {
    parse_message_type(&format!("message m {{ {columns} }}")).unwrap().get_fields().to_vec()
}

/// Writes `batch` as another tool would: under these Parquet types, and with `hint` or none.
fn write_as(path: &Path, batch: &RecordBatch, types: Vec<TypePtr>, hint: Option<&Schema>) {
    let root = Type::group_type_builder("m").with_fields(types).build().unwrap();
    let mut properties = WriterProperties::new();
    hint.inspect(|hint| add_encoded_arrow_schema_to_metadata(hint, &mut properties));
    let options = ArrowWriterOptions::new()
        .with_properties(properties)
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(SchemaDescriptor::new(Arc::new(root)));
    let file = File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new_with_options(file, batch.schema(), options).unwrap();
    writer.write(batch).unwrap();
    writer.close().unwrap();
}

/// Writes a flow to `path`, and opens that with the Parquet library alone.
pub fn written(path: &Path, build: impl FnOnce(&Plan) -> Result<Flow>) -> Reader {
    let plan = FORCED.plan();
    let output = build(&plan).unwrap().write_parquet(path).unwrap();
    FORCED.execute(plan, || _ = output.commit().unwrap()).unwrap();
    Reader::try_new(File::open(path).unwrap()).unwrap()
}

/// Sorts the file in place.
pub fn sorted(path: &Path) -> Reader {
    written(path, |plan| scan_all(plan, path)?.sort(&[SortKey::ascending("id")]))
}

fn types_in(reader: &Reader) -> &[TypePtr] {
    reader.parquet_schema().root_schema().get_fields()
}

#[test]
fn an_interval_keeps_its_months_days_and_time() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let packed = [14, 3, 4_000_000_000].map(u32::to_le_bytes).concat();
    let term: ArrayRef = Arc::new(FixedSizeBinaryArray::try_from_iter([packed].iter()).unwrap());
    let table =
        batch([("id", ints([1])), ("term", term.clone()), ("terms", list("element", term))]);
    let stored = types(
        "required int64 id; required fixed_len_byte_array(12) term (INTERVAL);
         required group terms (LIST) { repeated group list { required fixed_len_byte_array(12) element (INTERVAL); } }",
    );
    write_as(&path, &table, stored.clone(), None);
    let term = "14 mons 3 days 1111 hours 6 mins 40.000000000 secs";
    let expected =
        [vec![Value::Int(1), Value::Text(term.into()), Value::Text(format!("[{term}]"))]];
    scan(&TIGHT, &path).unwrap().assert_rows(&expected);
    assert_eq!(types_in(&sorted(&path)), stored);
    scan(&TIGHT, &path).unwrap().assert_rows(&expected);
}

fn annotated(name: &str, logical: LogicalType) -> TypePtr {
    let leaf = Type::primitive_type_builder(name, Physical::BYTE_ARRAY);
    Arc::new(
        leaf.with_repetition(Repetition::REQUIRED)
            .with_logical_type(Some(logical))
            .build()
            .unwrap(),
    )
}

fn variant(children: &str) -> TypePtr {
    let group = Type::group_type_builder("v").with_repetition(Repetition::REQUIRED);
    let group = group.with_logical_type(Some(LogicalType::variant(Some(1))));
    Arc::new(group.with_fields(types(children)).build().unwrap())
}

#[test]
fn logical_types_that_arrow_lacks_are_kept() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let (bytes, noon) = (|| typed("bytes", &Binary), typed("12:00:00", &Time64(Microsecond)));
    let table = batch([
        ("id", ints([1])),
        ("t", noon.clone()),
        ("s", structure([("kind", bytes()), ("t", noon)])),
        ("b", bytes()),
        ("g", bytes()),
        ("h", bytes()),
        ("v", structure([("metadata", bytes()), ("value", bytes())])),
    ]);
    let mut stored = types(
        "required int64 id; required int64 t (TIME(MICROS,true));
         required group s { required binary kind (ENUM); required int64 t (TIME(MICROS,true)); }
         required binary b (BSON);",
    );
    stored.extend([
        annotated("g", LogicalType::geometry(Some("EPSG:3857".into()))),
        annotated("h", LogicalType::geography(None, Some(EdgeInterpolationAlgorithm::KARNEY))),
        variant("required binary metadata; required binary value;"),
    ]);
    for hint in [None, Some(&**table.schema_ref())] {
        write_as(&path, &table, stored.clone(), hint);
        assert_eq!(types_in(&sorted(&path)), stored);
        scan(&TIGHT, &path).unwrap().assert_rows(&rows_of(&table));
    }
    let functions = [Aggregate::Max("t".into()), Aggregate::CountDistinct("id".into())];
    let grouped = written(&path, |plan| scan_all(plan, &path)?.aggregate(&["g"], &functions));
    let expected = types("required int64 max_t (TIME(MICROS,true));");
    assert_eq!(types_in(&grouped)[0], stored[4]);
    let logical = |column: &TypePtr| column.get_basic_info().logical_type_ref().cloned();
    assert_eq!(logical(&types_in(&grouped)[1]), logical(&expected[0]));
}

#[test]
fn files_that_encode_a_logical_type_differently_conflict() {
    let bytes = || typed("bytes", &Binary);
    let geometry = |crs: &str| (bytes(), annotated("v", LogicalType::geometry(Some(crs.into()))));
    let shredded = |name: &str, stored: &str, column| {
        let children = format!("required binary metadata; required {stored} {name};");
        (structure([("metadata", bytes()), (name, column)]), variant(&children))
    };
    for parts in [
        [geometry("EPSG:3857"), geometry("EPSG:4326")],
        [shredded("value", "binary", bytes()), shredded("typed_value", "int64", ints([1]))],
    ] {
        let folder = tempdir().unwrap();
        for (name, (column, stored)) in ["a", "b"].into_iter().zip(parts) {
            write_as(&folder.path().join(name), &batch([("v", column)]), vec![stored], None);
        }
        let message = scan(&TIGHT, folder.path()).unwrap_err().message;
        assert!(message.contains("/b: its column \"v\"") && message.ends_with("/a"), "{message}");
    }
}

#[test]
fn a_named_zone_survives_a_writer_that_changed_the_unit() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let paris = |unit| Timestamp(unit, Some("Europe/Paris".into()));
    let table = |unit| {
        batch([("id", ints([1])), ("at", arrow::compute::cast(&ints([0]), &paris(unit)).unwrap())])
    };
    let stored = types("required int64 id; required int64 at (TIMESTAMP(MILLIS,true));");
    write_as(&path, &table(Millisecond), stored, Some(&table(Second).schema()));
    assert_eq!(sorted(&path).build().unwrap().next().unwrap().unwrap(), table(Millisecond));
}

#[test]
fn dates_and_seconds_are_not_written_as_bare_integers() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let table = batch([
        ("days", list("element", typed("2024-02-29", &Date64))),
        ("at", typed("2024-02-29T01:02:03", &Timestamp(Second, None))),
        ("time", typed("01:02:03", &Time32(Second))),
    ]);
    let reader = written(&path, |plan| Ok(input(plan, &table)));
    let stored = types(
        "required group days (LIST) { repeated group list { required int32 element (DATE); } }
         required int64 at (TIMESTAMP(MILLIS,false)); required int32 time (TIME(MILLIS,false));",
    );
    assert_eq!(types_in(&reader), stored);
    assert_eq!(reader.schema().field(0), table.schema().field(0));
    scan(&TIGHT, &path).unwrap().assert_rows(&rows_of(&table));
}

#[test]
fn a_value_that_parquet_cannot_hold_is_refused_by_name() {
    let folder = tempdir().unwrap();
    let interval = |months, nanos| -> ArrayRef {
        Arc::new(IntervalMonthDayNanoArray::from(vec![IntervalMonthDayNano::new(months, 0, nanos)]))
    };
    let dates =
        [1, 86_400_000 << 32].map(|millis| Arc::new(Date64Array::from(vec![millis])) as ArrayRef);
    let months = Arc::new(arrow::array::IntervalYearMonthArray::from(vec![-1]));
    let intervals = [interval(-1, 0), interval(0, 1), interval(0, 1_000_000 << 32), months];
    for column in intervals.into_iter().chain(dates) {
        let table = batch([("odd", column)]);
        let mut writer =
            ParquetWriter::create(folder.path().join("out"), &table.schema(), 1).unwrap();
        let message = writer.write(&table).unwrap_err().to_string();
        assert!(message.contains("Parquet cannot hold column \"odd\""), "{message}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn names_never_repeat() {
    let folder = tempdir().unwrap();
    let (path, out) = (folder.path().join("table.parquet"), folder.path().join("out.parquet"));
    let table = batch([
        ("count", ints([1])),
        ("count", ints([2])),
        ("count_1", ints([3])),
        ("rank", ints([4])),
    ]);
    write_plain(&path, &table);
    scan(&TIGHT, &path).unwrap().assert_rows(&rows_of(&table));
    let names = |schema: &Schema| {
        schema.fields().iter().map(|field| field.name().clone()).collect::<Vec<_>>()
    };

    let plan = TIGHT.plan();
    let ranked = scan_all(&plan, &path).unwrap().window(&[], &[], &[WindowFunction::Rank]).unwrap();
    assert_eq!(names(ranked.schema()), ["count", "count_2", "count_1", "rank", "rank_1"]);
    let counted =
        ranked.aggregate(&["count"], &[Aggregate::CountRows, Aggregate::CountRows]).unwrap();
    assert_eq!(names(counted.schema()), ["count", "count_1", "count_2"]);
    let reader = written(&out, |plan| scan_all(plan, &path)?.select(&["rank", "rank"]));
    assert_eq!(names(reader.schema()), ["rank", "rank_1"]);
}

#[test]
fn integers_of_128_bits_are_refused_by_name() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    // The hints for two widths differ in that one byte.
    let [narrow, mut wide] = [Int32, Int64].map(|width| {
        let schema = batch([("huge", list("item", typed("1", &width)))]).schema();
        BASE64_STANDARD.decode(encode_arrow_schema(&schema)).unwrap()
    });
    wide.iter_mut()
        .zip(narrow)
        .filter(|(wide, narrow)| **wide != *narrow)
        .for_each(|(width, _)| *width = 128);
    let table = batch([("huge", list("item", ints([1])))]);
    let options = ArrowWriterOptions::new().with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(File::create(&path).unwrap(), table.schema(), options)
            .unwrap();
    writer.append_key_value_metadata(KeyValue::new(
        ARROW_SCHEMA_META_KEY.into(),
        BASE64_STANDARD.encode(wide),
    ));
    writer.close().unwrap();
    let message = scan(&TIGHT, &path).unwrap_err().message;
    assert!(message.contains("its column \"huge\" has 128-bit integers"), "{message}");
}
