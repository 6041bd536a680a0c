//! Scans of files and folders, whole and damaged.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use tempfile::tempdir;

use super::data::*;
use super::harness::*;
use crate::{OperatorError, ParquetTable};

fn write(path: &Path, batch: &RecordBatch, compression: Compression, group_rows: usize) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let properties = WriterProperties::builder()
        .set_compression(compression)
        .set_max_row_group_row_count(Some(group_rows));
    let mut writer =
        ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), Some(properties.build()))
            .unwrap();
    writer.write(batch).unwrap();
    writer.close().unwrap();
}

fn write_plain(path: &Path, batch: &RecordBatch) {
    write(path, batch, Compression::UNCOMPRESSED, 1 << 20);
}

pub fn scan(setup: &Setup, path: &Path) -> Result<Run, Failure> {
    setup.try_run(|plan| {
        let table = ParquetTable::open(path)?;
        plan.scan(
            &table,
            &table.schema().fields().iter().map(|field| field.name()).collect::<Vec<_>>(),
        )
    })
}

#[test]
fn every_codec() {
    use Compression::*;
    let (folder, table) = (tempdir().unwrap(), table(&mut seeded(), 1000, 50));
    let path = folder.path().join("table.parquet");
    let leveled = [GZIP(Default::default()), BROTLI(Default::default()), ZSTD(Default::default())];
    for codec in [UNCOMPRESSED, SNAPPY, LZ4, LZ4_RAW].into_iter().chain(leveled) {
        println!("{codec}");
        write(&path, &table, codec, 300);
        scan(&Setup { drivers: 3, ..TIGHT }, &path).unwrap().assert_rows(&rows_of(&table));
    }
}

#[test]
fn no_rows_and_no_columns() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    for rows in [0, 700] {
        write_plain(&path, &keyed(rows, 5, Some));
        let table = ParquetTable::open(&path).unwrap();
        assert_eq!((table.rows(), table.schema().fields().len()), (rows as u64, 3));
        assert_eq!(scan(&TIGHT, &path).unwrap().rows.len(), rows);
        assert_eq!(TIGHT.run(|plan| plan.scan(&table, &[""; 0])).rows.len(), rows);
    }
}

#[test]
fn one_row_group_far_above_the_limit() {
    let (folder, table) = (tempdir().unwrap(), keyed(20_000, 2000, Some));
    let path = folder.path().join("table.parquet");
    write_plain(&path, &table);
    let run = scan(&TIGHT, &path).unwrap();
    run.assert_rows(&rows_of(&table));
    assert!(
        fs::metadata(&path).unwrap().len() > 4 * run.budget_bytes as u64,
        "{}",
        run.budget_bytes
    );
}

#[test]
fn a_folder_with_markers_and_column_folders() {
    let folder = tempdir().unwrap();
    let parts = [
        "year=2020/city=a%2Fb/part.parquet",
        "year=2021/city=7/part",
        "year=__HIVE_DEFAULT_PARTITION__/city=NULL/part.pq",
    ];
    for (id, part) in (0..).zip(parts) {
        write_plain(&folder.path().join(part), &batch([("id", ints([id]))]));
    }
    write_plain(&folder.path().join("_temporary/part.parquet"), &batch([("id", ints([9]))]));
    for marker in ["_SUCCESS", ".part.parquet.crc", "notes.txt", "year=2020/_metadata"] {
        fs::write(folder.path().join(marker), "x").unwrap();
    }
    let text = |text: &str| Value::Text(text.into());
    scan(&FORCED, folder.path()).unwrap().assert_rows(&[
        vec![Value::Int(0), Value::Int(2020), text("a/b")],
        vec![Value::Int(1), Value::Int(2021), text("7")],
        vec![Value::Int(2), Value::Null, Value::Null],
    ]);
}

#[test]
fn parts_may_differ_in_order_width_and_layout_but_not_in_columns() {
    let folder = tempdir().unwrap();
    let (second, word) = (folder.path().join("b.parquet"), texts(["w".to_owned()]));
    write_plain(
        &folder.path().join("a.parquet"),
        &batch([("id", ints([1 << 40])), ("word", word.clone())]),
    );
    let narrow = cast(&ints([2]), &DataType::Int16).unwrap();
    write_plain(
        &second,
        &batch([("word", cast(&word, &DataType::LargeUtf8).unwrap()), ("id", narrow)]),
    );
    let expected = [1 << 40, 2].map(|id| vec![Value::Int(id), Value::Text("w".into())]);
    scan(&TIGHT, folder.path()).unwrap().assert_rows(&expected);

    for (part, problem) in [
        (batch([("id", ints([2]))]), "it has no column \"word\""),
        (batch([("id", ints([2])), ("word", ints([2]))]), "its column \"word\" has type Int64"),
        (
            batch([("id", ints([2])), ("word", word), ("more", ints([2]))]),
            "it has a column \"more\"",
        ),
    ] {
        write_plain(&second, &part);
        let message = ParquetTable::open(folder.path()).unwrap_err().to_string();
        assert!(message.contains(problem) && message.contains("b.parquet"), "{message}");
    }
}

#[test]
fn int96_reaches_the_year_9999() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let schema = parse_message_type(
        "message m { required group s { required int96 t; } required int96 t; }",
    );
    let mut writer = SerializedFileWriter::new(
        File::create(&path).unwrap(),
        Arc::new(schema.unwrap()),
        Arc::default(),
    )
    .unwrap();
    let mut group = writer.next_row_group().unwrap();
    while let Some(mut column) = group.next_column().unwrap() {
        let julian_day = 5_373_484;
        column
            .typed::<Int96Type>()
            .write_batch(&[Int96::from(vec![0, 0, julian_day])], None, None)
            .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.close().unwrap();
    let expected =
        ["{t: 9999-12-31T00:00:00}", "9999-12-31T00:00:00"].map(|text| Value::Text(text.into()));
    scan(&TIGHT, &path).unwrap().assert_rows(&[expected.to_vec()]);
}

#[test]
fn an_unknown_column_lists_those_there_are() {
    let folder = tempdir().unwrap();
    write_plain(&folder.path().join("table.parquet"), &keyed(1, 1, Some));
    let error =
        TIGHT.plan().scan(&ParquetTable::open(folder.path()).unwrap(), &["kye"]).unwrap_err();
    assert_eq!(error.to_string(), "there is no column \"kye\"; the columns are: id, key, note");
}

#[test]
fn a_truncated_file_is_an_error() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    write_plain(&path, &keyed(20, 5, Some));
    let whole = fs::read(&path).unwrap();
    for length in (0..whole.len()).step_by(7) {
        fs::write(&path, &whole[..length]).unwrap();
        assert!(matches!(ParquetTable::open(folder.path()), Err(OperatorError::Read { .. })));
    }
}

#[test]
fn a_flipped_bit_never_panics_or_changes_the_row_count() {
    let (folder, rng) = (tempdir().unwrap(), &mut seeded());
    let path = folder.path().join("table.parquet");
    write(&path, &keyed(40, 5, |id| (id > 3).then_some(id % 4)), Compression::SNAPPY, 20);
    let (whole, mut errors) = (fs::read(&path).unwrap(), 0);
    for _ in 0..300 {
        let mut damaged = whole.clone();
        damaged[rng.usize(..whole.len())] ^= 1 << rng.u8(..8);
        fs::write(&path, damaged).unwrap();
        // These pages have no checksums, so a flipped value can pass for a real one.
        match scan(&Setup { drivers: 1, ..ROOMY }, &path) {
            Ok(run) => assert_eq!(run.rows.len(), 40),
            Err(failure) => {
                assert!(
                    failure.kind == "Operator(Read" && failure.message.contains("table.parquet"),
                    "{failure:?}"
                );
                errors += 1;
            }
        }
    }
    assert!(errors > 0);
}
