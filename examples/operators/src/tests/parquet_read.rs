//! Scans of files and folders, whole and damaged.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir_testing::seeded_rng;
use parquet_rs::arrow::ArrowWriter;
use parquet_rs::basic::Compression;
use parquet_rs::data_type::{Int96, Int96Type};
use parquet_rs::file::properties::WriterProperties;
use parquet_rs::file::writer::SerializedFileWriter;
use parquet_rs::schema::parser::parse_message_type;
use tempfile::tempdir;

use super::data::*;
use super::harness::*;
use crate::{Flow, OperatorError, ParquetTable, Plan};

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

pub fn write_plain(path: &Path, batch: &RecordBatch) {
    write(path, batch, Compression::UNCOMPRESSED, 1 << 20);
}

pub fn scan(setup: &Setup, path: &Path) -> Result<Execution, Failure> {
    setup.try_run(|plan| scan_all(plan, path))
}

pub fn scan_all(plan: &Plan, path: &Path) -> Result<Flow, OperatorError> {
    let table = ParquetTable::open(path)?;
    plan.scan(&table, &table.schema().fields().iter().map(|field| field.name()).collect::<Vec<_>>())
}

#[test]
fn every_codec() {
    use Compression::*;
    let (folder, table) = (tempdir().unwrap(), table(&mut seeded_rng(), 1000, 50));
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

/// Writes a nested and a plain INT96 column, from Julian days and the nanoseconds into them.
fn write_int96(path: &Path, columns: [&[(u32, u32)]; 2]) {
    let schema = parse_message_type(
        "message m { required group s { required int96 t; } required int96 t; }",
    );
    let (file, schema) = (File::create(path).unwrap(), Arc::new(schema.unwrap()));
    let mut writer = SerializedFileWriter::new(file, schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for values in columns {
        let values = values.iter().map(|&(day, nanos)| Int96::from(vec![nanos, 0, day]));
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int96Type>().write_batch(&Vec::from_iter(values), None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.close().unwrap();
}

#[test]
fn int96_reaches_the_year_9999_or_keeps_its_nanoseconds() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let (far, fine) = ((5_373_484, 0), (2_440_587, 123_456_789));
    for (last, expected) in [(far, "9999-12-31T00:00:00"), (fine, "1969-12-31T00:00:00.123456789")]
    {
        write_int96(&path, [&[far], &[last]]);
        let expected = ["{t: 9999-12-31T00:00:00}", expected].map(|text| Value::Text(text.into()));
        scan(&TIGHT, &path).unwrap().assert_rows(&[expected.to_vec()]);
    }
    write_int96(&path, [&[far, far], &[far, fine]]);
    let error = ParquetTable::open(&path).unwrap_err().to_string();
    assert!(error.contains("column \"t\" has both nanoseconds and"), "{error}");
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
    let (folder, rng) = (tempdir().unwrap(), &mut seeded_rng());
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

#[test]
fn an_encrypted_file_is_called_so_whatever_its_name() {
    let folder = tempdir().unwrap();
    fs::write(
        folder.path().join("part"),
        [b"PARE", &[7; 40][..], &[32, 0, 0, 0], b"PARE"].concat(),
    )
    .unwrap();
    let message = ParquetTable::open(folder.path()).unwrap_err().to_string();
    assert!(message.ends_with("part: it is encrypted; decrypt it first"), "{message}");
}

#[test]
fn an_encrypted_column_is_refused_and_the_others_are_read() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    write_plain(&path, &keyed(20, 5, Some));
    let footer = ParquetTable::open(&path).unwrap().groups()[0].footer(&path).unwrap();
    let (start, length) = footer.row_group(0).column(2).byte_range();
    // A page header and a page, each as its length and its ciphertext.
    let module = |bytes: u64| {
        [&(bytes as u32 - 4).to_le_bytes()[..], &vec![0xc3; bytes as usize - 4]].concat()
    };
    let mut file = fs::read(&path).unwrap();
    file[start as usize..][..length as usize]
        .copy_from_slice(&[module(50), module(length - 50)].concat());
    fs::write(&path, file).unwrap();

    let message = scan(&TIGHT, &path).unwrap_err().message;
    assert!(message.contains("its column \"note\" is encrypted"), "{message}");
    let table = ParquetTable::open(&path).unwrap();
    assert_eq!(TIGHT.run(|plan| plan.scan(&table, &["id", "key"])).rows.len(), 20);
}
