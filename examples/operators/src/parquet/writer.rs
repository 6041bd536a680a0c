//! Writes batches to a Parquet file in the types that other readers know, or refuses a column.

use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use parquet_rs::arrow::arrow_writer::ArrowWriterOptions;
use parquet_rs::arrow::{ArrowSchemaConverter, ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet_rs::basic::{Compression, ConvertedType};
use parquet_rs::errors::ParquetError;
use parquet_rs::file::metadata::KeyValue;
use parquet_rs::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet_rs::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::convert::{PACKED_INTERVAL, convert};
use super::logical::{self, LOGICAL_TYPE_KEY};
use super::partial::PartialFile;
use super::{cannot_write, metadata};
use crate::error::{OperatorError, Result};
use crate::map::expanded;
use crate::names::with_unique_names;
use crate::os::explain;
use crate::rows::size::cut;
use crate::rows::{make_batch, widest_row_bytes};

/// Each column chunk's metadata stays in memory until the end, so chunks must not be tiny.
pub(super) const LEAST_CHUNK_BYTES: usize = 16 << 10;

/// What an encoder with a dictionary holds for a column, however few values it has seen.
pub(super) const COLUMN_BYTES: usize = 128 << 10;

/// How often an encoder holds a value at worst: converted, in its dictionary or its page, in a page
/// that is compressed, and as the least and the greatest of its page and of its chunk.
const VALUE_COPIES: usize = 7;

/// Writes batches from one thread to a file, as [`write_parquet`](crate::Flow::write_parquet) does
/// for a flow. Until [`commit`](Self::commit), a file at its path stays as it is.
pub struct ParquetWriter {
    format: Format,
    writer: ArrowWriter<File>,
    partial: PartialFile,
    /// The most that is encoded before the size of the row group is checked.
    slice_bytes: usize,
}

impl ParquetWriter {
    /// It holds a whole row group in memory, and ends one at about `row_group_bytes`, or 16 KiB for
    /// each column if that is more. The footer takes about 1 KiB for each column of each row group.
    pub fn create(path: impl AsRef<Path>, schema: &Schema, row_group_bytes: usize) -> Result<Self> {
        let format = Format::new(path.as_ref(), schema)?;
        let columns = format.parquet.num_columns().max(1);
        let row_group_bytes = row_group_bytes.max(columns * LEAST_CHUNK_BYTES);
        let properties = format
            .properties(row_group_bytes)
            .set_max_row_group_bytes(Some(row_group_bytes))
            .set_dictionary_enabled(columns * COLUMN_BYTES <= 2 * row_group_bytes);
        let (writer, partial) = format.create(properties)?;
        Ok(Self { format, writer, partial, slice_bytes: row_group_bytes / 8 })
    }

    /// What [`write`](Self::write) takes besides the row group, because of the batch's longest row.
    pub fn bytes_to_write(&self, batch: &RecordBatch) -> usize {
        VALUE_COPIES * widest_row_bytes(batch.columns())
    }

    /// Appends rows. A value that Parquet cannot hold exactly is an error that names its column.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        for slice in cut(batch, usize::MAX / 2, self.slice_bytes) {
            let slice = self.format.store(&slice)?;
            self.writer.write(&slice).map_err(|error| self.format.failed(error))?;
        }
        Ok(())
    }

    /// Finishes the file, flushes it to disk and gives it its name. Returns its number of rows.
    pub fn commit(mut self) -> Result<u64> {
        let footer = self.writer.finish().map_err(|error| self.format.failed(error))?;
        self.partial.commit(self.writer.inner()).map_err(|error| self.format.failed(error))?;
        Ok(footer.file_metadata().num_rows() as u64)
    }
}

impl fmt::Debug for ParquetWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParquetWriter").field("path", &self.format.path).finish_non_exhaustive()
    }
}

/// How the batches of one schema are stored in one file.
pub(super) struct Format {
    pub(super) path: PathBuf,
    /// The schema of the batches that the encoder gets.
    stored: SchemaRef,
    /// The Arrow schema that is stored in the file, with the file's key-value metadata.
    hint: Schema,
    pub(super) parquet: SchemaDescriptor,
}

impl Format {
    pub(super) fn new(path: &Path, schema: &Schema) -> Result<Self> {
        let fields = with_unique_names(schema.fields().to_vec());
        let (mut stored, mut hints, mut types) = (Vec::new(), Vec::new(), Vec::new());
        for field in &fields {
            let column = with_types(field, stored_type);
            types.push(
                parquet_type(field, &column).map_err(|problem| refuse(path, field, problem))?,
            );
            stored.push(column);
            // With the hint, Arrow's readers restore a Date64 from a DATE.
            hints.push(with_types(field, |leaf| {
                stored_type(leaf).filter(|_| *leaf != DataType::Date64)
            }));
        }
        let root = Type::group_type_builder("arrow_schema").with_fields(types).build();
        let metadata =
            metadata::assemble(&Schema::new_with_metadata(fields, schema.metadata().clone()));
        Ok(Self {
            path: path.to_owned(),
            stored: Arc::new(Schema::new(stored)),
            hint: Schema::new_with_metadata(hints, metadata),
            parquet: SchemaDescriptor::new(Arc::new(
                root.map_err(|error| cannot_write(path, error))?,
            )),
        })
    }

    /// Settings with which the encoders hold little besides a row group.
    pub(super) fn properties(&self, row_group_bytes: usize) -> WriterPropertiesBuilder {
        let columns = self.parquet.num_columns().max(1);
        let page_bytes = (row_group_bytes / (8 * columns)).clamp(8 << 10, 1 << 20);
        WriterProperties::builder()
            .set_data_page_size_limit(page_bytes)
            .set_dictionary_page_size_limit(page_bytes)
            // Indexes of pages would stay in memory until the end, and grow with the file.
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
    }

    pub(super) fn create(
        &self,
        properties: WriterPropertiesBuilder,
    ) -> Result<(ArrowWriter<File>, PartialFile)> {
        let entries = self.hint.metadata().iter();
        let entries = entries.map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let mut properties = properties
            .set_compression(Compression::SNAPPY)
            .set_key_value_metadata(Some(entries.collect()))
            .build();
        add_encoded_arrow_schema_to_metadata(&self.hint, &mut properties);
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_parquet_schema(self.parquet.clone())
            .with_skip_arrow_metadata(true);
        let (partial, file) = PartialFile::create(&self.path)?;
        let writer = ArrowWriter::try_new_with_options(file, Arc::clone(&self.stored), options);
        Ok((writer.map_err(|error| self.failed(error))?, partial))
    }

    /// The batch as the encoder takes it.
    pub(super) fn store(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let column = |(column, field): (&ArrayRef, &FieldRef)| {
            convert(column, field.data_type()).map_err(|error| refuse(&self.path, field, error))
        };
        let columns = batch.columns().iter().zip(self.stored.fields()).map(column);
        make_batch(&self.stored, columns.collect::<Result<_>>()?, batch.num_rows())
    }

    pub(super) fn failed(&self, error: impl Into<ParquetError>) -> OperatorError {
        let problem = match error.into() {
            ParquetError::External(cause) => {
                cause.downcast_ref::<io::Error>().map_or_else(|| cause.to_string(), explain)
            }
            error => error.to_string(),
        };
        cannot_write(&self.path, problem)
    }
}

fn refuse(path: &Path, column: &Field, problem: impl fmt::Display) -> OperatorError {
    cannot_write(path, format_args!("Parquet cannot hold column \"{}\" ({problem})", column.name()))
}

/// The type to convert a leaf to first, if the encoder would write it as a bare integer or not at
/// all.
fn stored_type(leaf: &DataType) -> Option<DataType> {
    Some(match leaf {
        DataType::Date64 => DataType::Date32,
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Interval(_) => PACKED_INTERVAL,
        _ => return None,
    })
}

/// The column with the leaf types that `change` gives, and without this crate's own metadata.
fn with_types(column: &FieldRef, change: impl Fn(&DataType) -> Option<DataType>) -> FieldRef {
    let plain = expanded(column);
    let changes =
        logical::fields_of(&plain).values().any(|leaf| change(leaf.data_type()).is_some());
    let column = logical::map_nodes(if changes { &plain } else { column }, |_, mut field| {
        field.metadata_mut().remove(LOGICAL_TYPE_KEY);
        match change(field.data_type()) {
            Some(data_type) => field.with_data_type(data_type),
            None => field,
        }
    });
    Arc::new(metadata::without_notes(Arc::unwrap_or_clone(column)))
}

/// The type that the encoder would give `stored`, with the logical types that `column` carries.
fn parquet_type(column: &FieldRef, stored: &FieldRef) -> Result<TypePtr, ParquetError> {
    let converted = ArrowSchemaConverter::new().convert(&Schema::new([Arc::clone(stored)]))?;
    let fields = logical::fields_of(&expanded(column));
    let annotated = logical::map_types(&converted.root_schema().get_fields()[0], |node, plain| {
        let Some(field) = fields.get(&node) else { return Ok(plain) };
        let annotation = logical::annotation(field)
            .map_err(|name| ParquetError::NYI(format!("the logical type {name}")))?;
        match (field.data_type(), annotation) {
            (DataType::Interval(_), _) => {
                logical::rebuild(&plain, plain.name(), ConvertedType::INTERVAL, None)
            }
            (_, None) => Ok(plain),
            (_, annotation) => {
                logical::rebuild(&plain, plain.name(), ConvertedType::NONE, annotation)
            }
        }
    });
    annotated.map(Arc::new)
}
