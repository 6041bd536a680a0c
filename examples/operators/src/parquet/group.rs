//! The files of a table that are decoded alike.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use memweir::Lock;
use parquet_rs::file::metadata::{ParquetMetaData, ParquetStatisticsPolicy};
use parquet_rs::schema::types::SchemaDescriptor;

use super::cannot_read;
use super::footer::{Decoding, Footer};
use super::input::Input;
use super::pages::{Strings, Survey, in_turn};
use super::unite::{conflict, unite};
use crate::error::Result;

/// Files of a [`ParquetTable`](super::ParquetTable) that store the same columns in the same types.
///
/// A column's *position* is its number in [`schema`](Self::schema).
#[derive(Debug)]
pub struct FileGroup {
    files: Vec<PathBuf>,
    decoding: Arc<Decoding>,
    /// The columns that these files would have as a table of their own, by position.
    pub(super) fields: Vec<FieldRef>,
    /// Maps a column's number in the table to its position.
    pub(super) positions: HashMap<usize, usize>,
    /// What [`decoder_bytes`](Self::decoder_bytes) has found, since a plan is built many times.
    known_bytes: Lock<HashMap<Vec<usize>, usize>>,
    /// The most that a driver holds of a footer.
    pub(super) footer_bytes: usize,
    pub(super) row_groups: usize,
    pub(super) rows: u64,
}

impl FileGroup {
    pub(super) fn new(decoding: Arc<Decoding>, fields: Vec<FieldRef>) -> Self {
        Self {
            files: Vec::new(),
            decoding,
            known_bytes: Lock::default(),
            fields,
            positions: HashMap::new(),
            footer_bytes: 0,
            row_groups: 0,
            rows: 0,
        }
    }

    pub(super) fn add(
        &mut self,
        input: &Input,
        footer: &Footer,
        fields: &[FieldRef],
    ) -> Result<()> {
        self.files.push(input.path().to_owned());
        for (known, field) in self.fields.iter_mut().zip(fields) {
            *known = unite(known, field)
                .ok_or_else(|| conflict((input.path(), field), (&self.files[0], known)))?;
        }
        let mut rows = 0_i64;
        for (number, part) in footer.parts().enumerate() {
            // A later part is held beside the first, and beside its own encoding while it is decoded.
            let (part, copies) = (part?, if number == 0 { 1 } else { 3 });
            let part_bytes = part.memory_size().max(footer.first.memory_size());
            self.footer_bytes = self.footer_bytes.max(copies * part_bytes);
            self.row_groups += part.num_row_groups();
            rows = part
                .row_groups()
                .iter()
                .map(|group| group.num_rows())
                .fold(rows, i64::saturating_add);
        }
        self.rows += input.decode(|| match footer.first.file_metadata().num_rows() {
            // Some writers leave the file's own count at zero.
            stated if stated != 0 && stated != rows => {
                Err("its row groups do not add up to its row count")
            }
            _ => u64::try_from(rows).map_err(|_| "its row count is negative"),
        })?;
        Ok(())
    }

    /// The leaf columns at these `positions`, and how their strings are decoded.
    pub(super) fn leaves(
        &self,
        schema: &SchemaDescriptor,
        positions: &[usize],
    ) -> Vec<(usize, Strings)> {
        let leaf = |leaf| {
            let position = schema.get_column_root_idx(leaf);
            positions.binary_search(&position).ok()?;
            Some(match self.schema().field(position).data_type() {
                DataType::Utf8View | DataType::BinaryView => (leaf, Strings::Views),
                _ => (leaf, Strings::Copies),
            })
        };
        (0..schema.num_columns()).filter_map(leaf).collect()
    }

    /// The most that a decoder holds for the columns at `positions`, which are in order. It reads the
    /// header of each of their pages, because any may be the largest.
    pub(super) fn decoder_bytes(&self, positions: &[usize]) -> Result<usize> {
        if let Some(&bytes) = self.known_bytes.lock().get(positions) {
            return Ok(bytes);
        }
        let mut most_bytes = 0;
        for path in &self.files {
            let input = Input::open(path)?;
            let footer = self.read_footer(&input, ParquetStatisticsPolicy::SkipAll)?;
            let leaves = self.leaves(footer.first.file_metadata().schema_descr(), positions);
            for part in footer.parts() {
                for group in part?.row_groups().iter().filter(|group| group.num_rows() > 0) {
                    let sizes = leaves.iter().map(|&(leaf, strings)| {
                        let survey = Survey::of_whole(group.column(leaf), strings);
                        input.survey(survey.headers_only()).map(|chunk| chunk.decoder_bytes())
                    });
                    let sizes = input.decode(|| sizes.collect::<Result<Vec<_>, _>>())?;
                    most_bytes = in_turn(sizes.into_iter()).max(most_bytes);
                }
            }
        }
        self.known_bytes.lock().insert(positions.to_vec(), most_bytes);
        Ok(most_bytes)
    }

    /// At least one, in the order of their names.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The schema to pass to the decoder. Strings are views.
    pub fn schema(&self) -> &SchemaRef {
        &self.decoding.schema
    }

    /// The position of the table's column of this number, if these files store it. Otherwise it is
    /// a [`constant`](super::ParquetTable::constant) in each.
    pub fn position(&self, column: usize) -> Option<usize> {
        self.positions.get(&column).copied()
    }

    /// Whether the column has another type or name than the decoder would infer. Statistics that
    /// were converted without [`schema`](Self::schema) do not apply to it.
    pub fn is_overridden(&self, position: usize) -> bool {
        self.decoding.overridden.contains(&position)
    }

    /// Refuses a column that is encrypted. The file's other columns can be read.
    pub fn check_readable(&self, position: usize) -> Result<()> {
        match self.fields.get(position).filter(|_| self.decoding.encrypted.contains(&position)) {
            Some(field) => {
                let problem =
                    format_args!("its column \"{}\" is encrypted; decrypt it first", field.name());
                Err(cannot_read(&self.files[0], problem))
            }
            None => Ok(()),
        }
    }

    /// Whether [`schema`](Self::schema) fits only the footers that [`footer`](Self::footer) gives,
    /// as for files with an INTERVAL or a repeated name.
    pub fn rewrites_footers(&self) -> bool {
        self.decoding.is_rewritten
    }

    /// Reads the footer of one of its files.
    pub fn footer(&self, file: &Path) -> Result<ParquetMetaData> {
        let footer = self.read_footer(&Input::open(file)?, ParquetStatisticsPolicy::KeepAll)?;
        let mut groups = Vec::new();
        for part in footer.parts() {
            for group in part?.row_groups() {
                let ordinal = groups.len().try_into();
                let ordinal =
                    ordinal.map_err(|_| cannot_read(file, "it has too many row groups"))?;
                let numbered = group.clone().into_builder().set_ordinal(ordinal);
                groups.push(footer.input.decode(|| numbered.build())?);
            }
        }
        Ok(ParquetMetaData::new(footer.first.file_metadata().clone(), groups))
    }

    pub(super) fn read_footer(
        &self,
        input: &Input,
        statistics: ParquetStatisticsPolicy,
    ) -> Result<Footer> {
        let footer = Footer::read(input, statistics, &self.decoding.in_nanoseconds)?;
        if footer.decoding != self.decoding {
            return Err(cannot_read(input.path(), "it changed while it was being read"));
        }
        Ok(footer)
    }
}
