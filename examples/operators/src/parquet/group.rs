//! The files of a table that are decoded alike.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use parquet::file::metadata::{ParquetMetaData, ParquetStatisticsPolicy};

use super::footer::{Decoding, Footer};
use super::input::Input;
use super::unite::{conflict, unite};
use super::{cannot_read, pages};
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
    /// By position: the bytes that decoding holds throughout, and the extra bytes while it loads a
    /// page.
    pub(super) decoding_bytes: Vec<(usize, usize)>,
    pub(super) footer_bytes: usize,
    pub(super) row_groups: usize,
    pub(super) rows: u64,
}

impl FileGroup {
    pub(super) fn new(decoding: Arc<Decoding>, fields: Vec<FieldRef>) -> Self {
        Self {
            files: Vec::new(),
            decoding,
            decoding_bytes: vec![(0, 0); fields.len()],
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
        footer: &ParquetMetaData,
        fields: &[FieldRef],
    ) -> Result<()> {
        self.files.push(input.path().to_owned());
        for (known, field) in self.fields.iter_mut().zip(fields) {
            *known = unite(known, field)
                .ok_or_else(|| conflict((input.path(), field), (&self.files[0], known)))?;
        }
        input.decode(|| self.measure(input, footer))
    }

    fn measure(&mut self, input: &Input, footer: &ParquetMetaData) -> Result<(), &'static str> {
        let leaves = footer.file_metadata().schema_descr();
        self.footer_bytes = self.footer_bytes.max(footer.memory_size());
        self.row_groups += footer.num_row_groups();
        let rows: i64 = footer.row_groups().iter().map(|group| group.num_rows()).sum();
        // Some writers leave the file's own count at zero.
        if ![0, rows].contains(&footer.file_metadata().num_rows()) {
            return Err("its row groups do not add up to its row count");
        }
        self.rows += u64::try_from(rows).map_err(|_| "its row count is negative")?;
        let mut sizes = vec![(0, 0); self.fields.len()];
        for leaf in 0..leaves.num_columns() {
            let position = leaves.get_column_root_idx(leaf);
            let chunks = footer.row_groups().iter().map(|group| group.column(leaf));
            if let Some(largest) = chunks.max_by_key(|chunk| chunk.uncompressed_size())
                && !self.decoding.encrypted.contains(&position)
            {
                let (held_bytes, transient_bytes) = pages::decoding_bytes(input.file(), largest);
                sizes[position] =
                    (sizes[position].0 + held_bytes, transient_bytes.max(sizes[position].1));
            }
        }
        for (known, size) in self.decoding_bytes.iter_mut().zip(sizes) {
            *known = (known.0.max(size.0), known.1.max(size.1));
        }
        Ok(())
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
        self.read_footer(&Input::open(file)?, ParquetStatisticsPolicy::KeepAll)
    }

    pub(super) fn read_footer(
        &self,
        input: &Input,
        statistics: ParquetStatisticsPolicy,
    ) -> Result<ParquetMetaData> {
        let footer = Footer::read(input, statistics, &self.decoding.in_nanoseconds)?;
        if footer.decoding != *self.decoding {
            return Err(cannot_read(input.path(), "it changed while it was being read"));
        }
        Ok(footer.metadata)
    }
}
