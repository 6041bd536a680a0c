//! Folders: which files count, their partitions, and the union of their columns.

use std::fs;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, MapArray, NullArray, RecordBatch, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Field;
use arrow::datatypes::TimeUnit::*;
use tempfile::{TempDir, tempdir};

use super::data::*;
use super::harness::*;
use super::parquet_read::{scan, write_plain};
use crate::ParquetTable;

fn folder_of<'a>(parts: impl IntoIterator<Item = (&'a str, RecordBatch)>) -> TempDir {
    let folder = tempdir().unwrap();
    parts.into_iter().for_each(|(name, part)| write_plain(&folder.path().join(name), &part));
    folder
}

/// Files `a`, `b` and so on, each with one of `columns` as its column `x`.
fn parts(columns: &[ArrayRef]) -> TempDir {
    folder_of(["a", "b", "c"].into_iter().zip(columns.iter().map(|x| batch([("x", x.clone())]))))
}

pub fn typed(text: &str, data_type: &DataType) -> ArrayRef {
    cast(&texts([text.to_owned()]), data_type).unwrap()
}

/// The type of the last column, and its values in the order of the files.
fn last_column(folder: &TempDir) -> (DataType, Vec<Value>) {
    let table = ParquetTable::open(folder.path()).unwrap();
    let rows = scan(&TIGHT, folder.path()).unwrap().rows;
    let values = rows.into_iter().filter_map(|mut row| row.pop()).collect();
    (table.schema().fields().last().unwrap().data_type().clone(), values)
}

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

#[test]
fn a_folder_with_markers_and_column_folders() {
    let parts = [
        "year=2020/city=a%2Fb/part.parquet",
        "year=2021/city=7/part",
        "year=__HIVE_DEFAULT_PARTITION__/city=NULL/part.pq",
        "year=2022/part.parquet",
        "_temporary/part.parquet",
    ];
    let folder = folder_of(parts.into_iter().zip((0..).map(|id| batch([("id", ints([id]))]))));
    for marker in ["_SUCCESS", ".part.parquet.crc", "notes.txt", "year=2020/_metadata"] {
        fs::write(folder.path().join(marker), "x").unwrap();
    }
    scan(&FORCED, folder.path()).unwrap().assert_rows(&[
        vec![Value::Int(0), Value::Int(2020), text("a/b")],
        vec![Value::Int(1), Value::Int(2021), text("7")],
        vec![Value::Int(2), Value::Null, text("NULL")],
        vec![Value::Int(3), Value::Int(2022), Value::Null],
    ]);
}

#[test]
fn a_partition_has_the_type_that_all_its_values_are_spelled_in() {
    for (values, expected) in [
        (["-1", "7"], Int64),
        (["007", "7"], Utf8),
        (["100%FF", "7"], Utf8),
        (["2024-01-02", "2024-02-29"], Date32),
        (["2024-01-02", "2024-02-30"], Utf8),
        (["2024-01-02", "7"], Utf8),
        (["2024-01-02 03%3A04%3A05", "9999-12-31 00:00:00.000001"], Timestamp(Microsecond, None)),
        (["2024-01-02", "2024-01-03 03:04:05.000000001"], Timestamp(Nanosecond, None)),
        (["2024-01-02 03:04:05.000000001", "9999-12-31 00:00:00"], Utf8),
        (
            ["2024-01-02 03:04:05+02", "2024-01-03 03:04:05Z"],
            Timestamp(Microsecond, Some("+00:00".into())),
        ),
    ] {
        let names = values.map(|value| format!("x={value}/part"));
        let folder = folder_of(names.iter().map(|name| (&name[..], batch([("id", ints([1]))]))));
        let values = values
            .iter()
            .flat_map(|value| values_of(&typed(&value.replace("%3A", ":"), &expected)));
        assert_eq!(last_column(&folder), (expected.clone(), values.collect()));
    }
}

#[test]
fn a_partition_takes_the_type_of_files_that_store_it() {
    let stored = batch([("id", ints([1])), ("x", typed("true", &Boolean))]);
    let folder = folder_of([("x=true/a", stored), ("x=false/b", batch([("id", ints([2]))]))]);
    assert_eq!(last_column(&folder), (Boolean, vec![text("false"), text("true")]));

    write_plain(&folder.path().join("x=maybe/c"), &batch([("id", ints([3]))]));
    let message = ParquetTable::open(folder.path()).unwrap_err().to_string();
    assert!(message.contains("x=maybe/c") && message.contains("x=true/a"), "{message}");
}

#[test]
fn table_formats_are_refused_by_name() {
    for (marker, name) in [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-9f.metadata.json", "Iceberg"),
        ("metadata/v2.metadata.json.gz", "Iceberg"),
    ] {
        let folder = folder_of([("lake/data/day=1/part.parquet", keyed(1, 1, Some))]);
        let marker = folder.path().join("lake").join(marker);
        fs::create_dir(marker.parent().unwrap()).unwrap();
        fs::write(marker, "").unwrap();
        for path in ["", "lake", "lake/data", "lake/data/day=1"] {
            let message = ParquetTable::open(folder.path().join(path)).unwrap_err().to_string();
            assert!(message.contains(name), "{path}: {message}");
        }
        let file = ParquetTable::open(folder.path().join("lake/data/day=1/part.parquet"));
        assert_eq!(file.unwrap().rows(), 1);
    }
    let plain = folder_of([("metadata/part.parquet", keyed(1, 1, Some))]);
    fs::write(plain.path().join("metadata/sales.metadata.json"), "{}").unwrap();
    assert_eq!(ParquetTable::open(plain.path()).unwrap().rows(), 1);
}

#[test]
fn columns_are_matched_by_name_in_any_order_and_case() {
    let folder = folder_of([
        ("a", batch([("id", ints([1])), ("gone", ints([5]))])),
        ("b", batch([("added", typed("x", &Utf8)), ("ID", ints([2]))])),
    ]);
    scan(&TIGHT, folder.path()).unwrap().assert_rows(&[
        vec![Value::Int(1), Value::Int(5), Value::Null],
        vec![Value::Int(2), Value::Null, text("x")],
    ]);

    write_plain(&folder.path().join("c"), &batch([("ID", ints([3])), ("id", ints([4]))]));
    let table = ParquetTable::open(folder.path()).unwrap();
    TIGHT.run(|plan| plan.scan(&table, &["id", "ID"])).assert_rows(&[
        vec![Value::Int(1), Value::Null],
        vec![Value::Null, Value::Int(2)],
        vec![Value::Int(4), Value::Int(3)],
    ]);
}

#[test]
fn a_column_takes_the_type_that_holds_every_file() {
    let zoned = |unit, zone: &str| Timestamp(unit, Some(zone.into()));
    for (first, second, united) in [
        (("1099511627776", Int64), ("2", Int16), Int64),
        (("255", UInt8), ("-2", Int32), Int32),
        (("255", UInt8), ("-2", Int8), Int64),
        (("18446744073709551615", UInt64), ("-2", Int64), Decimal128(20, 0)),
        (("1.5", Float32), ("0.1", Float64), Float64),
        (("9007199254740992", Int64), ("0.1", Float64), Float64),
        (("1.25", Decimal128(3, 2)), ("1000.5", Decimal128(5, 1)), Decimal128(6, 2)),
        (("a", Utf8), ("b", LargeUtf8), LargeUtf8),
        (
            ("01:02:03", Time32(Millisecond)),
            ("01:02:03.000004", Time64(Microsecond)),
            Time64(Microsecond),
        ),
        (
            ("2024-01-02", Date32),
            ("2024-01-02T03:04:05", Timestamp(Microsecond, None)),
            Timestamp(Microsecond, None),
        ),
        (
            ("2024-01-02T03:04:05Z", zoned(Millisecond, "+02:00")),
            ("2024-01-02T03:04:05.000000006Z", zoned(Nanosecond, "+00:00")),
            zoned(Nanosecond, "+02:00"),
        ),
    ] {
        let folder = parts(&[
            typed(first.0, &first.1),
            typed(second.0, &second.1),
            Arc::new(NullArray::new(1)),
        ]);
        let values =
            [first.0, second.0].into_iter().flat_map(|value| values_of(&typed(value, &united)));
        assert_eq!(last_column(&folder), (united.clone(), values.chain([Value::Null]).collect()));
    }
}

pub fn structure<const N: usize>(columns: [(&str, ArrayRef); N]) -> ArrayRef {
    Arc::new(StructArray::from(batch(columns)))
}

/// One row, of all `items`.
pub fn list(name: &str, items: ArrayRef) -> ArrayRef {
    let item = Arc::new(Field::new(name, items.data_type().clone(), false));
    Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([items.len()]), items, None))
}

#[test]
fn nested_columns_are_united_throughout() {
    let first = list("item", structure([("a", typed("1", &Int32)), ("b", typed("x", &Utf8))]));
    let second = list("element", structure([("c", ints([3])), ("a", ints([1 << 40]))]));
    let List(item) = second.data_type() else { unreachable!() };
    let second = cast(&second, &LargeList(item.clone())).unwrap();
    let expected = ["[{a: 1, b: x, c: NULL}]", "[{a: 1099511627776, b: NULL, c: 3}]"];
    assert_eq!(last_column(&parts(&[first, second])).1, expected.map(text));

    let map = |[entries, key, value]: [&str; 3], values| -> ArrayRef {
        let pairs = StructArray::from(batch([(key, typed("k", &Utf8)), (value, values)]));
        let field = Arc::new(Field::new(entries, Struct(pairs.fields().clone()), false));
        Arc::new(MapArray::new(field, OffsetBuffer::from_lengths([1]), pairs, None, false))
    };
    let maps = [
        map(["entries", "keys", "values"], typed("1", &Int8)),
        map(["key_value", "key", "value"], ints([300])),
    ];
    assert_eq!(last_column(&parts(&maps)).1, ["{k: 1}", "{k: 300}"].map(text));
}

#[test]
fn a_conflict_names_the_two_files() {
    let [naive, zoned] = [None, Some("+00:00".into())]
        .map(|zone| typed("2024-01-02", &Timestamp(Microsecond, zone)));
    for (second, third) in
        [(ints([1]), typed("1", &Utf8)), (naive, zoned), (list("item", ints([1])), ints([1]))]
    {
        let folder = parts(&[Arc::new(NullArray::new(1)), second.clone(), third.clone()]);
        let [b, c] = ["b", "c"].map(|name| folder.path().join(name).display().to_string());
        assert_eq!(
            ParquetTable::open(folder.path()).unwrap_err().to_string(),
            format!(
                "cannot read {c}: its column \"x\" has type {}, but {} in {b}",
                third.data_type(),
                second.data_type()
            )
        );
    }
}

#[test]
fn a_value_that_the_united_type_would_change_is_refused() {
    for columns in [
        [ints([(1 << 53) + 1]), typed("0.5", &Float64)],
        [list("item", ints([(1 << 53) + 1])), list("item", typed("0.5", &Float64))],
        [
            typed("9999-12-31", &Timestamp(Microsecond, None)),
            typed("2024-01-02", &Timestamp(Nanosecond, None)),
        ],
    ] {
        let message = scan(&TIGHT, parts(&columns).path()).unwrap_err().message;
        assert!(message.contains("/a: its column \"x\" does not fit"), "{message}");
    }
}

#[test]
fn a_partition_that_cannot_be_reached_or_read_is_an_error() {
    use std::os::unix::ffi::OsStrExt;
    let folder = folder_of([("day=1/part", batch([("id", ints([1]))]))]);
    let refusal = || ParquetTable::open(folder.path()).unwrap_err().to_string();
    let link = folder.path().join("day=2");
    std::os::unix::fs::symlink("unmounted", &link).unwrap();
    assert!(refusal().contains("day=2"), "{}", refusal());

    fs::remove_file(link).unwrap();
    fs::create_dir(folder.path().join(std::ffi::OsStr::from_bytes(b"day=\xfc"))).unwrap();
    assert!(refusal().contains("not UTF-8"), "{}", refusal());
}

#[test]
fn a_folder_names_its_column_in_any_case() {
    let (stored, bare) =
        (batch([("id", ints([1])), ("Year", ints([7]))]), batch([("id", ints([2]))]));
    let folder = folder_of([("YEAR=8/part", bare.clone()), ("old", stored), ("year=9/part", bare)]);
    let (data_type, mut years) = last_column(&folder);
    years.sort();
    assert_eq!((data_type, years), (Int64, [7, 8, 9].map(Value::Int).to_vec()));
}

#[test]
fn a_folders_value_is_never_rounded_to_the_type_that_files_store() {
    for (stored, data_type, value, is_exact) in [
        ("1.5", Decimal128(5, 1), "1.20", true),
        ("1.5", Decimal128(5, 1), "1.25", false),
        ("2024-01-01", Date32, "2024-01-01T23:00:00-05:00", false),
        ("2024-01-01", Timestamp(Microsecond, None), "2024-01-01T23:00:00-05:00", false),
        ("2024-01-01", Timestamp(Microsecond, None), "2024-01-01 23:00:00", true),
    ] {
        let (stored, name) = (batch([("x", typed(stored, &data_type))]), format!("x={value}/part"));
        let folder = folder_of([("old", stored), (&name, batch([("id", ints([1]))]))]);
        assert_eq!(ParquetTable::open(folder.path()).is_ok(), is_exact, "{value}");
    }
}
