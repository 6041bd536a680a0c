//! Chooses the unit of INT96 timestamps. They hold nanoseconds in any year, which no Arrow type
//! does.

use std::sync::Arc;

use parquet_rs::basic::Type as PhysicalType;
use parquet_rs::column::reader::ColumnReaderImpl;
use parquet_rs::data_type::{Int96, Int96Type};
use parquet_rs::errors::Result as ParquetResult;
use parquet_rs::file::metadata::{ColumnChunkMetaData, ParquetStatisticsPolicy};
use parquet_rs::file::serialized_reader::SerializedPageReader;

use super::cannot_read;
use super::footer::Footer;
use super::input::Input;
use crate::error::Result;

const BATCH_ROWS: usize = 1024;

/// Reads the footer of a file for the first time, with the unit that each INT96 column needs.
pub(super) fn footer_with_units(input: &Input) -> Result<Footer> {
    let footer = Footer::read(input, ParquetStatisticsPolicy::SkipAll, &[])?;
    match &finer_columns(input, &footer)?[..] {
        [] => Ok(footer),
        finer => Footer::read(input, ParquetStatisticsPolicy::SkipAll, finer),
    }
}

/// The columns that `footer` decodes in microseconds and that have finer digits. Finding out takes
/// a scan of them, except in Spark's files, which never have any.
fn finer_columns(input: &Input, footer: &Footer) -> Result<Vec<usize>> {
    let file = footer.first.file_metadata();
    let mut keys = file.key_value_metadata().into_iter().flatten();
    if keys.any(|entry| entry.key.starts_with("org.apache.spark.")) {
        return Ok(Vec::new());
    }
    let (leaves, mut finer) = (file.schema_descr(), Vec::new());
    for &column in
        footer.decoding.overridden.iter().filter(|at| !footer.decoding.encrypted.contains(at))
    {
        let mut found = Found::default();
        let own = (0..leaves.num_columns()).filter(|&leaf| {
            leaves.get_column_root_idx(leaf) == column
                && leaves.column(leaf).physical_type() == PhysicalType::INT96
        });
        for leaf in own {
            for part in footer.parts() {
                for group in part?.row_groups() {
                    let rows = group.num_rows() as usize;
                    input.decode(|| found.add(input, group.column(leaf), rows))?;
                }
            }
        }
        if found.has_nanoseconds && found.is_out_of_range {
            let name = footer.schema.field(column).name();
            let problem = format_args!(
                "its column \"{name}\" has both nanoseconds and a time outside the years 1677 to \
                 2262, and no timestamp type holds both"
            );
            return Err(cannot_read(input.path(), problem));
        }
        finer.extend(found.has_nanoseconds.then_some(column));
    }
    Ok(finer)
}

#[derive(Default)]
struct Found {
    has_nanoseconds: bool,
    is_out_of_range: bool,
}

impl Found {
    fn add(
        &mut self,
        input: &Input,
        chunk: &ColumnChunkMetaData,
        rows: usize,
    ) -> ParquetResult<()> {
        let pages = SerializedPageReader::new(Arc::new(input.clone()), chunk, rows, None)?;
        let mut reader =
            ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), Box::new(pages));
        loop {
            let (mut definitions, mut repetitions, mut values) =
                (vec![], vec![], Vec::<Int96>::new());
            let (_, _, levels) = reader.read_records(
                BATCH_ROWS,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut values,
            )?;
            if levels == 0 {
                return Ok(());
            }
            for value in values {
                let (micros, nanos) = (value.to_micros(), value.to_nanos());
                // Both sides wrap alike, so they differ only if there are finer digits.
                self.has_nanoseconds |= nanos != micros.wrapping_mul(1000);
                self.is_out_of_range |= (nanos / 1000).abs_diff(micros) > 1;
            }
        }
    }
}
