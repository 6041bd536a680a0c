//! Reads row groups, each on the first driver that is free.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use memweir::Lock;
use memweir::spill::OperatorContext;
use parquet_rs::arrow::ProjectionMask;
use parquet_rs::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelectionPolicy,
    RowSelector,
};
use parquet_rs::errors::Result as ParquetResult;
use parquet_rs::file::metadata::{ParquetMetaData, ParquetStatisticsPolicy, RowGroupMetaData};

use super::convert::{as_views, convert};
use super::footer::Footer;
use super::input::Input;
use super::pages::{Piece, PieceLimits, RowGroupPages, Strings, Survey};
use super::{FileGroup, ParquetTable, cannot_read};
use crate::error::{Outcome, Result, column_indices};
use crate::plan::{Flow, Operator, Plan, Port, Step};
use crate::resources::Resources;
use crate::rows::{live_bytes, make_batch, null_row_bytes, pieces, send_pieces};

const MISCOUNTED: &str = "a row group has more or fewer rows than it says";

impl Plan {
    /// Starts a flow from these columns of `table`, in no order.
    ///
    /// Each driver decodes one row group at a time, page by page, so a row group's size does not
    /// matter. Batches are sized by the [pages](super::pages) that they come from. A page is the
    /// least that Parquet can decode, so the minimum is each column's dictionary and its largest
    /// pages, and a few batches. Finding those reads the header of every page, once for a table.
    pub fn scan(&self, table: &ParquetTable, columns: &[impl AsRef<str>]) -> Result<Flow> {
        let columns = column_indices(table.schema(), columns)?;
        let schema = Arc::new(table.schema().project(&columns)?);
        let (mut page_bytes, mut footer_bytes, mut row_groups) = (0, 0, 0);
        for group in table.groups() {
            let positions = positions(group, &columns);
            positions.iter().try_for_each(|&position| group.check_readable(position))?;
            page_bytes = group.decoder_bytes(&positions)?.max(page_bytes);
            footer_bytes = group.footer_bytes.max(footer_bytes);
            row_groups += group.row_groups;
        }
        let resources = self.resources;
        let drivers = resources.drivers().min(row_groups).max(1);
        // Any driver may be the one that opens a file, while others still read the one before.
        let minimum_bytes = page_bytes + resources.scratch_bytes() + footer_bytes;

        let scan = Arc::new(Scan {
            table: table.clone(),
            columns,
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
        Ok(self.leaf(schema, drivers, step))
    }
}

/// The positions in `group` of those of the table's `columns` that it stores, in order.
fn positions(group: &FileGroup, columns: &[usize]) -> Vec<usize> {
    let mut positions: Vec<_> =
        columns.iter().filter_map(|&column| group.position(column)).collect();
    positions.sort_unstable();
    positions.dedup();
    positions
}

struct Scan {
    table: ParquetTable,
    /// The number in the table of each column of `schema`.
    columns: Vec<usize>,
    schema: SchemaRef,
    resources: Resources,
    cursor: Lock<Cursor>,
}

#[derive(Default)]
struct Cursor {
    group: usize,
    next_file: usize,
    footer: Option<Footer>,
    next_part: usize,
    current: Option<Arc<OpenFile>>,
    next_row_group: usize,
}

/// A file with one part of its footer.
struct OpenFile {
    input: Input,
    footer: ArrowReaderMetadata,
    leaves: Vec<(usize, Strings)>,
    /// For each column of the scan.
    sources: Vec<Source>,
    /// What a row takes besides its decoded values: constants, and values in wider types.
    added_row_bytes: usize,
}

enum Source {
    /// The column's number in a decoded batch.
    Decoded(usize),
    /// An array of one row, with the value of every row.
    Constant(ArrayRef),
}

impl OpenFile {
    /// The pages of `group`, and its number of rows. The scan's minimum covers what this allocates.
    fn survey(&self, group: &RowGroupMetaData) -> Result<(RowGroupPages, usize)> {
        let Self { input, leaves, .. } = self;
        let rows = input.decode(|| usize::try_from(group.num_rows()))?;
        let chunks = leaves.iter().filter(|_| rows > 0);
        let chunks = chunks
            .map(|&(leaf, strings)| input.survey(Survey::of_whole(group.column(leaf), strings)));
        let chunks = input.decode(|| chunks.collect::<ParquetResult<Vec<_>>>())?;
        input.decode(|| match chunks.iter().all(|chunk| chunk.rows() == rows) {
            true => Ok((RowGroupPages { chunks }, rows)),
            false => Err(MISCOUNTED),
        })
    }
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
            (cursor.current, cursor.next_row_group) = (None, 0);
            let Some(group) = self.table.groups().get(cursor.group) else { return Ok(None) };
            if let Some(footer) = &cursor.footer
                && let Some(part) = footer.part(cursor.next_part)
            {
                cursor.current = Some(Arc::new(self.open(group, footer.input.clone(), part?)?));
                cursor.next_part += 1;
                continue;
            }
            (cursor.footer, cursor.next_part) = (None, 0);
            match group.files().get(cursor.next_file) {
                Some(path) => {
                    let input = Input::open(path)?;
                    cursor.footer =
                        Some(group.read_footer(&input, ParquetStatisticsPolicy::SkipAll)?);
                    cursor.next_file += 1;
                }
                None => (cursor.group, cursor.next_file) = (cursor.group + 1, 0),
            }
        }
    }

    fn open(
        &self,
        group: &FileGroup,
        input: Input,
        footer: Arc<ParquetMetaData>,
    ) -> Result<OpenFile> {
        let options = ArrowReaderOptions::new().with_schema(Arc::clone(group.schema()));
        let footer = input.decode(|| ArrowReaderMetadata::try_new(footer, options))?;

        let positions = positions(group, &self.columns);
        let (mut sources, mut added_row_bytes) = (Vec::new(), 0);
        for (&column, field) in self.columns.iter().zip(self.schema.fields()) {
            sources.push(match group.position(column) {
                Some(position) => {
                    if group.schema().field(position).data_type() != as_views(field).data_type() {
                        added_row_bytes += null_row_bytes(std::slice::from_ref(field));
                    }
                    Source::Decoded(positions.partition_point(|&other| other < position))
                }
                None => {
                    let value = self.table.constant(input.path(), field)?;
                    added_row_bytes += live_bytes(std::slice::from_ref(&value));
                    Source::Constant(value)
                }
            });
        }
        let leaves = group.leaves(footer.parquet_schema(), &positions);
        Ok(OpenFile { input, footer, leaves, sources, added_row_bytes })
    }

    async fn read(
        &self,
        port: &mut Port,
        context: &OperatorContext,
        file: &OpenFile,
        row_group: usize,
    ) -> Outcome {
        let (pages, rows) = file.survey(file.footer.metadata().row_group(row_group))?;
        let batch_bytes = self.resources.batch_bytes();
        let batch_rows = self.resources.batch_rows().min(batch_bytes / file.added_row_bytes.max(1));
        let limits = PieceLimits { batch_rows, batch_bytes, stored_bytes: usize::MAX };
        for piece in pages.pieces(0..rows, limits) {
            self.read_piece(port, context, file, row_group, &pages, piece).await?;
        }
        Ok(())
    }

    async fn read_piece(
        &self,
        port: &mut Port,
        context: &OperatorContext,
        file: &OpenFile,
        row_group: usize,
        pages: &RowGroupPages,
        Piece { rows, batch_rows }: Piece,
    ) -> Outcome {
        let OpenFile { input, footer, leaves, .. } = file;
        let leaves = leaves.iter().map(|&(leaf, _)| leaf);
        let selection = vec![RowSelector::skip(rows.start), RowSelector::select(rows.len())];
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(input.clone(), footer.clone())
                .with_row_groups(vec![row_group])
                .with_projection(ProjectionMask::leaves(footer.parquet_schema(), leaves))
                .with_row_selection(selection.into())
                .with_row_selection_policy(RowSelectionPolicy::Selectors)
                .with_batch_size(batch_rows);
        let mut reader = input.decode(|| builder.build())?;
        for start in rows.clone().step_by(batch_rows) {
            let wanted = start..rows.end.min(start + batch_rows);
            let bytes = pages.bytes_to_decode(wanted.clone(), start == rows.start);
            let room = context
                .reserve(|| bytes.saturating_add(file.added_row_bytes * wanted.len()))
                .await?;
            let batch = input.decode(|| reader.next().transpose())?;
            let batch = batch.filter(|batch| batch.num_rows() == wanted.len());
            let batch = self.arrange(file, &input.decode(|| batch.ok_or(MISCOUNTED))?)?;
            drop(room);
            for piece in pieces(&batch, &self.resources) {
                let copies = piece.schema_ref().fields() != self.schema.fields();
                let room = context
                    .reserve(|| if copies { live_bytes(piece.columns()) } else { 0 })
                    .await?;
                let piece = self.convert(input.path(), &piece)?;
                drop(room);
                send_pieces(port, piece, &self.resources).await;
            }
        }
        Ok(())
    }

    /// Puts the columns in the order asked for, and adds those that the file does not store.
    fn arrange(&self, file: &OpenFile, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = file.sources.iter().map(|source| match source {
            Source::Decoded(index) => Ok(Arc::clone(batch.column(*index))),
            Source::Constant(value) => {
                take(value, &UInt32Array::from_value(0, batch.num_rows()), None)
            }
        });
        let columns: Vec<ArrayRef> = columns.collect::<Result<_, _>>()?;
        let mut pairs = columns.iter().zip(self.schema.fields());
        if pairs.all(|(column, field)| column.data_type() == field.data_type()) {
            return make_batch(&self.schema, columns, batch.num_rows());
        }
        let fields = self.schema.fields().iter().zip(&columns).map(|(field, column)| {
            field.as_ref().clone().with_data_type(column.data_type().clone())
        });
        make_batch(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, batch.num_rows())
    }

    fn convert(&self, path: &Path, batch: &RecordBatch) -> Result<RecordBatch> {
        let column = |(column, field): (&ArrayRef, &FieldRef)| {
            convert(column, field.data_type()).map_err(|error| {
                let (name, data_type) = (field.name(), field.data_type());
                let problem = format_args!(
                    "its column \"{name}\" does not fit {data_type}, the type that the files have together ({error})"
                );
                cannot_read(path, problem)
            })
        };
        let columns = batch.columns().iter().zip(self.schema.fields()).map(column);
        make_batch(&self.schema, columns.collect::<Result<_>>()?, batch.num_rows())
    }
}
