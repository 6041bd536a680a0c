//! Reads row groups, each on the first driver that is free.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use memweir::spill::OperatorContext;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};

use super::table::{ParquetTable, read_footer};
use super::{cannot_read, decode, files};
use crate::error::{Outcome, Result, column_indices};
use crate::map::{cast_batch, expanded};
use crate::plan::{Flow, Operator, Plan, Port, Step};
use crate::resources::Resources;
use crate::rows::{live_bytes, make_batch, pieces};
use memweir::Lock;

impl Plan {
    /// Starts a flow from these columns of `table`, in no order.
    ///
    /// Each driver decodes one row group at a time, page by page, so a row group's size does not
    /// matter. Its minimum is a page and the dictionary of each column, and a few batches. A page
    /// is the least that Parquet can decode, so the largest must fit, and with it the largest row.
    pub fn scan(&self, table: &ParquetTable, columns: &[impl AsRef<str>]) -> Result<Flow> {
        let indices = column_indices(table.schema(), columns)?;
        let schema = Arc::new(table.schema().project(&indices)?);
        let sizes = indices.iter().map(|&index| table.decoding_bytes[index]);
        let page_bytes = sizes.clone().map(|size| size.0).sum::<usize>()
            + sizes.map(|size| size.1).max().unwrap_or(0);
        let resources = self.resources;
        let drivers = resources.drivers().min(table.row_groups).max(1);
        // Any driver may be the one that opens a file, while others still read the one before.
        let minimum_bytes = page_bytes + resources.scratch_bytes() + table.footer_bytes;

        let scan = Arc::new(Scan {
            table: table.clone(),
            schema: Arc::clone(&schema),
            resources,
            cursor: Lock::default(),
        });
        let name = table.root.file_name().unwrap_or(table.root.as_os_str()).to_string_lossy();
        let step = Step::new(format!("scan {name}"), minimum_bytes, 0, move |context| {
            let scan = Arc::clone(&scan);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some((file, row_group)) = scan.next_row_group()? {
                    scan.read(&mut port, &context, &file, row_group).await?;
                }
                Ok(())
            })
        });
        Ok(self.source(schema, drivers, step))
    }
}

struct Scan {
    table: ParquetTable,
    schema: SchemaRef,
    resources: Resources,
    cursor: Lock<Cursor>,
}

#[derive(Default)]
struct Cursor {
    next_file: usize,
    current: Option<Arc<OpenFile>>,
    next_row_group: usize,
}

struct OpenFile {
    number: usize,
    footer: ArrowReaderMetadata,
}

/// Strings are decoded as views. A batch of them costs little however long they are, and can be
/// cut to size before any is copied.
fn as_views(field: &FieldRef) -> FieldRef {
    let data_type = match expanded(field).data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        _ => return Arc::clone(field),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

impl Scan {
    fn next_row_group(&self) -> Result<Option<(Arc<OpenFile>, usize)>> {
        let cursor = &mut *self.cursor.lock();
        loop {
            if let Some(file) = cursor
                .current
                .as_ref()
                .filter(|file| cursor.next_row_group < file.footer.metadata().num_row_groups())
            {
                cursor.next_row_group += 1;
                return Ok(Some((Arc::clone(file), cursor.next_row_group - 1)));
            }
            cursor.current = None;
            let Some(path) = self.table.files.get(cursor.next_file) else { return Ok(None) };
            let (_, footer) = read_footer(path)?;
            let views =
                Schema::new(footer.schema().fields().iter().map(as_views).collect::<Vec<_>>());
            let options = ArrowReaderOptions::new().with_schema(Arc::new(views));
            let footer = decode(path, || {
                ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options)
            })?;
            let current = Some(Arc::new(OpenFile { number: cursor.next_file, footer }));
            *cursor = Cursor { next_file: cursor.next_file + 1, current, next_row_group: 0 };
        }
    }

    async fn read(
        &self,
        port: &mut Port,
        context: &OperatorContext,
        file: &OpenFile,
        row_group: usize,
    ) -> Outcome {
        let (path, footer) = (&self.table.files[file.number], &file.footer);
        let group = footer.metadata().row_group(row_group);
        let roots = self
            .schema
            .fields()
            .iter()
            .filter_map(|field| footer.schema().index_of(field.name()).ok());
        let projection = ProjectionMask::roots(footer.parquet_schema(), roots);
        let chunks =
            group.columns().iter().enumerate().filter(|(leaf, _)| projection.leaf_included(*leaf));
        // A value takes a view or a number once decoded, however well it was packed.
        let decoded_bytes = chunks
            .map(|(_, chunk)| chunk.uncompressed_size().max(chunk.num_values().saturating_mul(16)));
        let row_bytes = decoded_bytes.fold(0, i64::saturating_add) / group.num_rows().max(1);
        let batch_rows = (self.resources.batch_bytes() / row_bytes.max(1) as usize)
            .clamp(1, self.resources.batch_rows());

        // Each reader has its own descriptor, because clones of one would share a position.
        let input = File::open(path).map_err(|error| cannot_read(path, error))?;
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(input, footer.clone());
        let builder = builder
            .with_row_groups(vec![row_group])
            .with_projection(projection)
            .with_batch_size(batch_rows);
        let mut reader = decode(path, || builder.build())?;
        let mut rows = 0;
        loop {
            let room =
                context.reserve(|| (row_bytes.max(0) as usize).saturating_mul(batch_rows)).await?;
            let Some(batch) = decode(path, || reader.next().transpose())? else { break };
            let batch = self.arrange(path, &batch)?;
            drop(room);
            rows += batch.num_rows() as i64;
            for piece in pieces(&batch, &self.resources) {
                let copies = piece.schema_ref().fields() != self.schema.fields();
                let room = context
                    .reserve(|| if copies { live_bytes(piece.columns()) } else { 0 })
                    .await?;
                let piece = cast_batch(&piece, &self.schema)?;
                drop(room);
                port.send(piece).await;
            }
        }
        if rows != group.num_rows() {
            let problem = format_args!(
                "it is damaged: a row group has {rows} rows, not {}",
                group.num_rows()
            );
            return Err(cannot_read(path, problem).into());
        }
        Ok(())
    }

    /// Puts the columns in the order asked for, and adds those that the file's folders stand for.
    fn arrange(&self, path: &Path, batch: &RecordBatch) -> Result<RecordBatch> {
        let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
            Some(column) => Ok(Arc::clone(column)),
            None => {
                let mut values = files::partition_values(&self.table.root, path).into_iter();
                let (_, value) = values
                    .find(|(name, _)| name == field.name())
                    .ok_or_else(|| cannot_read(path, "it changed while it was being read"))?;
                Ok(match field.data_type() {
                    DataType::Null => {
                        arrow::array::new_null_array(&DataType::Null, batch.num_rows())
                    }
                    _ => Arc::new(StringArray::from(vec![value.as_deref(); batch.num_rows()]))
                        as ArrayRef,
                })
            }
        };
        let columns: Vec<ArrayRef> =
            self.schema.fields().iter().map(column).collect::<Result<_>>()?;
        let mut pairs = columns.iter().zip(self.schema.fields());
        if pairs.all(|(column, field)| column.data_type() == field.data_type()) {
            return make_batch(&self.schema, columns, batch.num_rows());
        }
        let fields = self.schema.fields().iter().zip(&columns).map(|(field, column)| {
            field.as_ref().clone().with_data_type(column.data_type().clone())
        });
        make_batch(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, batch.num_rows())
    }
}
