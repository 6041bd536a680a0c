//! Files whose rows and pages are far from their row group's mean.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, Int64Array, ListBuilder, RecordBatch, StringArray, StringBuilder};
use bytes::Bytes;
use memweir_testing::seeded_rng;
use parquet_rs::arrow::ArrowWriter;
use parquet_rs::basic::{Compression, Encoding};
use parquet_rs::column::page::{CompressedPage, Page, PageWriter};
use parquet_rs::column::reader::ColumnReaderImpl;
use parquet_rs::data_type::Int32Type;
use parquet_rs::file::metadata::ColumnChunkMetaData;
use parquet_rs::file::properties::{WriterProperties, WriterPropertiesBuilder, WriterVersion};
use parquet_rs::file::serialized_reader::SerializedPageReader;
use parquet_rs::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet_rs::schema::parser::parse_message_type;
use parquet_rs::schema::types::SchemaDescriptor;
use tempfile::tempdir;

use super::data::rows_of;
use super::harness::*;
use super::parquet_read::{scan, scan_all};
use crate::ParquetTable;
use crate::parquet::pages::{Strings, Survey};
use crate::parquet::{ParquetWriter, decoded_footer_bytes, footer_range};
use crate::rows::live_bytes;

const KIB: usize = 1 << 10;

fn write(path: &Path, column: ArrayRef, properties: WriterPropertiesBuilder) -> RecordBatch {
    let ids = Arc::new(Int64Array::from_iter_values(0..column.len() as i64));
    let batch = RecordBatch::try_from_iter([("id", ids as ArrayRef), ("body", column)]).unwrap();
    let properties = properties.set_compression(Compression::SNAPPY).build();
    let mut writer =
        ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), Some(properties))
            .unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
    batch
}

/// Scans within the plan's minimum, which it returns, and checks that all of `table` arrives.
fn minimum_to_scan(path: &Path, table: &RecordBatch) -> usize {
    let (plan, bytes) = (TIGHT.plan(), Arc::new(AtomicUsize::new(0)));
    let total = Arc::clone(&bytes);
    scan_all(&plan, path).unwrap().for_each(move |batch| {
        total.fetch_add(live_bytes(batch.columns()), Ordering::Relaxed);
        std::future::ready(Ok(()))
    });
    let minimum_bytes = plan.minimum_bytes();
    let profile = TIGHT.execute(plan, || ()).unwrap();
    assert_eq!(bytes.load(Ordering::Relaxed), live_bytes(table.columns()));
    assert!(profile.peak_bytes <= minimum_bytes, "{} > {minimum_bytes}", profile.peak_bytes);
    minimum_bytes
}

fn texts(rows: usize, long: Range<usize>, long_bytes: usize) -> ArrayRef {
    let text =
        |row| format!("{}{row}", "x".repeat(if long.contains(&row) { long_bytes } else { 0 }));
    Arc::new(StringArray::from_iter_values((0..rows).map(text)))
}

#[test]
fn long_rows_that_come_together() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let small_pages =
        WriterProperties::builder().set_write_batch_size(1).set_data_page_size_limit(KIB);
    let small_pages = small_pages.set_dictionary_enabled(false);
    for properties in
        [small_pages.clone(), small_pages.set_writer_version(WriterVersion::PARQUET_2_0)]
    {
        let table = write(&path, texts(10_000, 5000..5200, 16 * KIB), properties);
        assert!(minimum_to_scan(&path, &table) < 512 * KIB);
    }
}

#[test]
fn a_large_page_after_small_ones_is_in_the_minimum() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let properties = WriterProperties::builder().set_data_page_size_limit(64 << 20);
    let properties = properties.set_dictionary_enabled(false).set_data_page_row_count_limit(1024);
    let table = write(&path, texts(5000, 4096..5000, 8 * KIB), properties);
    assert!(minimum_to_scan(&path, &table) > 7 << 20);
}

#[test]
fn lists_of_a_dictionarys_long_strings() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let (mut lists, frame) = (ListBuilder::new(StringBuilder::new()), "f".repeat(4 * KIB));
    for row in 0..3000 {
        let text = if row % 1000 < 500 { "short" } else { &frame };
        lists.append_option(
            (row % 7 > 0).then(|| [Some(text), None, Some(text)].into_iter().take(row % 4)),
        );
    }
    let table = write(&path, Arc::new(lists.finish()), WriterProperties::builder());
    assert!(minimum_to_scan(&path, &table) < 512 * KIB);
}

#[test]
fn a_long_footer_is_decoded_in_parts() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(1));
    let table = write(&path, texts(5000, 0..0, 0), properties);
    let run = scan(&Setup { drivers: 2, ..TIGHT }, &path).unwrap();
    run.assert_rows(&rows_of(&table));

    let whole = ParquetTable::open(&path).unwrap().groups()[0].footer(&path).unwrap();
    assert_eq!(whole.num_row_groups(), 5000);
    assert!(run.budget_bytes < whole.memory_size(), "{}", run.budget_bytes);
    let file = std::fs::read(&path).unwrap();
    let range = footer_range(&file, file.len() as u64).unwrap();
    let footer = &file[range.start as usize..range.end as usize];
    assert!(decoded_footer_bytes(&footer[..KIB], footer.len()).unwrap() >= whole.memory_size());
    assert_eq!(decoded_footer_bytes(&footer[..10], footer.len()), None);
}

/// A page of `repeated int32`, from each value's repetition level and the value.
fn list_page(values: &[(u8, i32)]) -> CompressedPage {
    let levels = |level: fn(u8) -> u8| {
        let runs = values.iter().flat_map(move |&(repetition, _)| [2, level(repetition)]);
        (2 * values.len() as u32).to_le_bytes().into_iter().chain(runs)
    };
    let plain = values.iter().flat_map(|(_, value)| value.to_le_bytes());
    let buf: Bytes = levels(|level| level).chain(levels(|_| 1)).chain(plain).collect();
    let bytes = buf.len();
    let page = Page::DataPage {
        buf,
        num_values: values.len() as u32,
        encoding: Encoding::PLAIN,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    CompressedPage::new(page, bytes)
}

#[test]
fn an_excerpt_has_its_rows_where_lists_go_on_in_the_next_page() {
    let rng = &mut seeded_rng();
    let schema = parse_message_type("message m { repeated int32 a; }").unwrap();
    let column = SchemaDescriptor::new(Arc::new(schema)).column(0);
    let described = |bytes: &Bytes| {
        let chunk = ColumnChunkMetaData::builder(Arc::clone(&column));
        chunk.set_total_compressed_size(bytes.len() as i64).build().unwrap()
    };
    let lengths = (0..100).map(|row| (row, rng.usize(1..12)));
    let values: Vec<_> = lengths
        .flat_map(|(row, length)| (0..length).map(move |at| (u8::from(at > 0), row)))
        .collect();
    let mut file = TrackedWrite::new(Vec::new());
    for page in values.chunks(rng.usize(1..20)) {
        SerializedPageWriter::new(&mut file).write_page(list_page(page)).unwrap();
    }
    let file = Bytes::from(file.into_inner().unwrap());
    let read = |range: Range<u64>| file.slice(range.start as usize..range.end as usize);

    let mut survey = Survey::of_whole(&described(&file), Strings::Copies);
    while let Some(request) = survey.request() {
        survey.push(read(request.range)).unwrap();
    }
    let chunk = survey.finish();
    assert_eq!(chunk.rows(), 100);
    for start in 0..100 {
        let rows = start..rng.usize(start + 1..=100);
        let contents = chunk.excerpt_ranges(rows.clone()).into_iter().map(read).collect();
        let bytes = chunk.excerpt(rows.clone(), contents).unwrap().bytes;
        let pages =
            SerializedPageReader::new(Arc::new(bytes.clone()), &described(&bytes), 100, None);
        let mut reader =
            ColumnReaderImpl::<Int32Type>::new(Arc::clone(&column), Box::new(pages.unwrap()));
        assert_eq!(reader.skip_records(start).unwrap(), start);
        let (mut definitions, mut repetitions, mut found) = (vec![], vec![], vec![]);
        reader
            .read_records(rows.len(), Some(&mut definitions), Some(&mut repetitions), &mut found)
            .unwrap();
        let expected =
            values.iter().map(|&(_, row)| row).filter(|&row| rows.contains(&(row as usize)));
        assert_eq!(found, expected.collect::<Vec<_>>(), "{rows:?}");
    }
}

#[test]
fn a_writer_holds_little_for_many_columns_or_long_rows() {
    let folder = tempdir().unwrap();
    let column = |number| {
        (format!("c{number}"), Arc::new(Int64Array::from_iter_values(0..1000)) as ArrayRef)
    };
    let wide = RecordBatch::try_from_iter((0..200).map(column)).unwrap();
    let long = RecordBatch::try_from_iter([("body", texts(200, 0..200, 64 * KIB))]).unwrap();
    for table in [wide, long] {
        let runtime = memweir::Runtime::builder().budget(1 << 30).build().unwrap();
        let task = runtime.query("write").start().unwrap();
        let rows = task.in_scope(|| {
            let mut writer =
                ParquetWriter::create(folder.path().join("out"), &table.schema(), 1 << 20)?;
            writer.write(&table)?;
            writer.commit()
        });
        assert_eq!(rows.unwrap(), table.num_rows() as u64);
        assert!(task.peak_bytes() < 6 << 20, "{}", task.peak_bytes());
    }
}
