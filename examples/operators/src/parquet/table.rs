//! A Parquet file, or a folder of them, and the schema that they have together.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetStatisticsPolicy;

use super::{cannot_read, decode, files, pages};
use crate::error::Result;
use crate::map::{expanded, map_children};
use crate::rows::{common_type, is_bytes};

/// A table to [`scan`](crate::Plan::scan). Opening it reads every footer, and keeps none.
///
/// A folder is searched with its subfolders. Names that start with `_` or `.`, and files that are
/// not Parquet, are passed over. The files must have the same columns, in any order. Folders named
/// `column=value` add that column: an integer if every value is one, and else a string.
#[derive(Clone, Debug)]
pub struct ParquetTable {
    pub(super) root: PathBuf,
    pub(super) files: Arc<[PathBuf]>,
    schema: SchemaRef,
    /// For each column: what decoding it holds, and takes besides at a page's end.
    pub(super) decoding_bytes: Vec<(usize, usize)>,
    pub(super) footer_bytes: usize,
    pub(super) row_groups: usize,
    rows: u64,
}

pub(super) fn read_footer(path: &Path) -> Result<(File, ArrowReaderMetadata)> {
    let file = File::open(path).map_err(|error| cannot_read(path, error))?;
    let options = ArrowReaderOptions::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll);
    let footer = decode(path, || with_wide_timestamps(ArrowReaderMetadata::load(&file, options)?))?;
    Ok((file, footer))
}

/// Reads INT96 in microseconds, as Spark writes it. In nanoseconds, the year 9999 would silently
/// wrap around. A file that names its Arrow types is taken at its word.
fn with_wide_timestamps(footer: ArrowReaderMetadata) -> Result<ArrowReaderMetadata, ParquetError> {
    fn widen(field: &FieldRef, leaves: &mut dyn Iterator<Item = bool>) -> FieldRef {
        if field.data_type().is_nested() {
            return map_children(field, &mut |child| widen(child, leaves));
        }
        let wide = DataType::Timestamp(TimeUnit::Microsecond, None);
        match leaves.next() {
            Some(true) => Arc::new(field.as_ref().clone().with_data_type(wide)),
            _ => Arc::clone(field),
        }
    }
    let mut notes = footer.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let leaves = footer.parquet_schema().columns().iter();
    let mut is_int96 = leaves.map(|leaf| leaf.physical_type() == Type::INT96);
    if notes.any(|note| note.key == ARROW_SCHEMA_META_KEY) || !is_int96.clone().any(|is| is) {
        return Ok(footer);
    }
    let fields: Vec<_> =
        footer.schema().fields().iter().map(|field| widen(field, &mut is_int96)).collect();
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options)
}

impl ParquetTable {
    /// Opens a file or a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let root = path.as_ref().to_owned();
        let files: Arc<[PathBuf]> = files::list(&root)?.into();
        let schema = Arc::new(Schema::empty());
        let mut table = Self {
            root,
            files,
            schema,
            decoding_bytes: Vec::new(),
            footer_bytes: 0,
            row_groups: 0,
            rows: 0,
        };
        let mut fields: Option<Vec<FieldRef>> = None;
        for path in Arc::clone(&table.files).iter() {
            let (file, footer) = read_footer(path)?;
            let mut own: Vec<FieldRef> = footer.schema().fields().iter().map(expanded).collect();
            for (name, value) in files::partition_values(&table.root, path) {
                let data_type = value.as_deref().map_or(DataType::Null, partition_type);
                if !own.iter().any(|field| *field.name() == name) {
                    own.push(Arc::new(Field::new(name, data_type, true)));
                }
            }
            let fields = fields.get_or_insert_with(|| own.clone());
            unite(fields, &own, footer.schema()).map_err(|problem| {
                cannot_read(path, format_args!("{problem}, unlike {}", table.files[0].display()))
            })?;
            decode(path, || table.measure(fields, &file, &footer))?;
        }
        table.schema = Arc::new(Schema::new(fields.unwrap_or_default()));
        Ok(table)
    }

    /// The columns. A dictionary has the type of its values, and INT96 is in microseconds unless
    /// the file names its Arrow types.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// How many rows the footers say that it has.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    fn measure(
        &mut self,
        fields: &[FieldRef],
        file: &File,
        footer: &ArrowReaderMetadata,
    ) -> Result<(), &'static str> {
        let (metadata, leaves) = (footer.metadata(), footer.parquet_schema());
        self.footer_bytes = self.footer_bytes.max(metadata.memory_size());
        self.row_groups += metadata.num_row_groups();
        let rows: i64 = metadata.row_groups().iter().map(|group| group.num_rows()).sum();
        // Some writers leave the file's own count at zero.
        if ![0, rows].contains(&metadata.file_metadata().num_rows()) {
            return Err("its row groups do not add up to its row count");
        }
        self.rows += u64::try_from(rows).map_err(|_| "its row count is negative")?;
        let mut sizes = vec![(0, 0); footer.schema().fields().len()];
        for leaf in 0..leaves.num_columns() {
            let chunks = metadata.row_groups().iter().map(|group| group.column(leaf));
            if let Some(largest) = chunks.max_by_key(|chunk| chunk.uncompressed_size()) {
                let (size, (held_bytes, turning_bytes)) = (
                    &mut sizes[leaves.get_column_root_idx(leaf)],
                    pages::decoding_bytes(file, largest),
                );
                *size = (size.0 + held_bytes, turning_bytes.max(size.1));
            }
        }
        self.decoding_bytes.resize(fields.len(), (0, 0));
        for (field, known) in fields.iter().zip(&mut self.decoding_bytes) {
            let size = footer.schema().index_of(field.name()).map_or((0, 0), |index| sizes[index]);
            *known = (known.0.max(size.0), known.1.max(size.1));
        }
        Ok(())
    }
}

/// A value is an integer only if it would be written the same way again, so `007` stays text.
fn partition_type(value: &str) -> DataType {
    if value.parse::<i64>().is_ok_and(|number| number.to_string() == value) {
        DataType::Int64
    } else {
        DataType::Utf8
    }
}

/// Widens `fields` to hold those of one more file, of which `stored` are inside it.
fn unite(fields: &mut [FieldRef], own: &[FieldRef], stored: &Schema) -> Result<(), String> {
    if let Some(extra) =
        own.iter().find(|field| !fields.iter().any(|known| known.name() == field.name()))
    {
        return Err(format!("it has a column \"{}\"", extra.name()));
    }
    for (index, known) in fields.iter_mut().enumerate() {
        let mut candidates = own.get(index).into_iter().chain(own);
        let field = candidates
            .find(|field| field.name() == known.name())
            .ok_or_else(|| format!("it has no column \"{}\"", known.name()))?;
        let (ours, theirs) = (known.data_type(), field.data_type());
        let is_folder = stored.index_of(field.name()).is_err();
        // Only differences that no value can tell: an empty part's, or a layout's.
        let data_type = match (ours, theirs) {
            _ if ours == theirs
                || theirs.is_null()
                || (ours.is_nested() && ours.equals_datatype(theirs) && ours.contains(theirs)) =>
            {
                Some(ours.clone())
            }
            _ if ours.is_null() => Some(theirs.clone()),
            _ if is_folder => Some(DataType::Utf8),
            _ if [ours, theirs].iter().all(|side| is_bytes(side))
                || [ours, theirs].iter().all(|side| side.is_integer()) =>
            {
                common_type(known, field).ok()
            }
            _ => None,
        };
        let data_type = data_type
            .ok_or_else(|| format!("its column \"{}\" has type {theirs}", known.name()))?;
        let is_nullable = known.is_nullable() || field.is_nullable();
        *known =
            Arc::new(known.as_ref().clone().with_data_type(data_type).with_nullable(is_nullable));
    }
    Ok(())
}
