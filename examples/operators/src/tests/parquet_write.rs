//! Output that appears whole or not at all.

use std::fs;
use std::path::Path;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, UnionFields, UnionMode};
use memweir_testing::seeded_rng;
use tempfile::tempdir;

use super::data::*;
use super::harness::*;
use super::parquet_read::scan;
use crate::{OperatorError, ParquetOutput, SortKey};

fn write_sorted(table: &RecordBatch, path: &Path, end: impl FnOnce(ParquetOutput)) {
    let plan = FORCED.plan();
    let sorted = input(&plan, table).sort(&[SortKey::ascending("id")]).unwrap();
    let output = sorted.write_parquet(path).unwrap();
    FORCED.execute(plan, || end(output)).unwrap();
}

#[test]
fn sorted_rows_of_every_kind_read_back_in_order() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.parquet");
    let nested = super::payload::storable()
        .into_iter()
        .map(|column| batch([("id", ints(0..column.len() as i64)), ("payload", column)]));
    for table in nested.chain([table(&mut seeded_rng(), 3000, 50), keyed(0, 0, Some)]) {
        println!("{}", table.schema());
        write_sorted(&table, &path, |output| {
            assert_eq!(output.commit().unwrap(), table.num_rows() as u64)
        });
        assert!(scan(&TIGHT, &path).unwrap().rows == rows_of(&table));
    }
}

#[test]
fn several_drivers_write_one_file() {
    let (folder, table) = (tempdir().unwrap(), table(&mut seeded_rng(), 5000, 50));
    let (path, setup) = (folder.path().join("out.parquet"), Setup { drivers: 3, ..TIGHT });
    let plan = setup.plan();
    let output = input(&plan, &table).write_parquet(&path).unwrap();
    setup.execute(plan, || assert_eq!(output.commit().unwrap(), 5000)).unwrap();
    scan(&setup, &path).unwrap().assert_rows(&rows_of(&table));
}

#[test]
fn an_output_that_is_dropped_leaves_the_old_file_alone() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.parquet");
    fs::write(&path, "old").unwrap();
    write_sorted(&keyed(2000, 50, Some), &path, |_output| {
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "a kill would leave a file");
    });
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn what_cannot_be_written_is_refused_before_the_plan_runs() {
    let (folder, plan) = (tempdir().unwrap(), TIGHT.plan());
    let fields = UnionFields::try_new([0], [Field::new("a", DataType::Int32, true)]).unwrap();
    let union = batch([("union", new_null_array(&DataType::Union(fields, UnionMode::Sparse), 1))]);
    let table = keyed(1, 1, Some);
    for (table, name) in [(&table, ""), (&table, "missing/out.parquet"), (&union, "out.parquet")] {
        let refused = input(&plan, table).write_parquet(folder.path().join(name));
        assert!(matches!(refused, Err(OperatorError::Write { .. })), "{refused:?}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_wide_table_is_written_in_the_minimum() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.parquet");
    let payloads = super::payload::storable().into_iter().cycle().take(20).enumerate();
    let columns = payloads.map(|(number, column)| (number.to_string(), column, true));
    let id = ("id".to_owned(), ints(0..500), false);
    let table = RecordBatch::try_from_iter_with_nullable(columns.chain([id])).unwrap();
    write_sorted(&table, &path, |output| assert_eq!(output.commit().unwrap(), 500));
    assert!(scan(&TIGHT, &path).unwrap().rows == rows_of(&table));
}
