//! Arrow IPC files and streams, whose writer has fixed the size of each batch.
//!
//! DataFusion's reader fetches all columns of a batch, and all batches of a range or of a remote
//! file at once. This one fetches the projected buffers of one message, after it has reserved what
//! they take when decoded. Arrow decodes them, and DataFusion evaluates the projection.

mod decoder;
mod input;
mod layout;

use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::read_footer_length;
use datafusion::arrow::ipc::{Block, Message, root_as_footer, root_as_message};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{ArrowSource, FileOpenFuture, FileOpener};
use datafusion::datasource::projection::{ProjectionOpener, SplitProjection};
use datafusion::execution::async_try_stream;
use datafusion::object_store::ObjectStore;
use decoder::Decoder;
use futures::{FutureExt, StreamExt, TryStreamExt, future};
use input::Input;
use memweir_operators::batches::cut;

use super::budget::{Budget, Emitter, Partition};
use crate::error::naming_file;

/// The footer's length and the magic number, with which a file ends.
const TRAILER_BYTES: usize = 10;

/// Precedes the length of a message, except in the oldest files.
const CONTINUATION: i32 = -1;

#[derive(Clone)]
pub(super) struct IpcOpener {
    store: Arc<dyn ObjectStore>,
    budget: Budget,
    batch_rows: usize,
    columns: Vec<usize>,
    has_footer: bool,
}

impl IpcOpener {
    /// `None` if the partition has another format.
    pub(super) fn of(partition: &Partition) -> Result<Option<Arc<dyn FileOpener>>> {
        let Partition { config, store, budget, batch_rows, .. } = partition;
        let source = &config.file_source;
        let Some(projection) = source.projection().filter(|_| source.is::<ArrowSource>()) else {
            return Ok(None);
        };
        let schema = source.table_schema().file_schema();
        let projection = SplitProjection::new(schema, projection);
        let opener = Self {
            store: Arc::clone(store),
            budget: *budget,
            batch_rows: *batch_rows,
            columns: projection.file_indices.clone(),
            has_footer: source.file_type() == "arrow",
        };
        ProjectionOpener::try_new(projection, Arc::new(opener), schema).map(Some)
    }

    async fn read(&self, file: PartitionedFile, out: &mut Emitter) -> Result<()> {
        let (store, path) = (Arc::clone(&self.store), file.object_meta.location.clone());
        let mut input = Input::open(store, path, self.budget).await?;
        // A batch belongs to the range in which it starts.
        let is_wanted = |offset| file.range.as_ref().is_none_or(|range| range.contains(offset));
        if self.has_footer {
            let (mut decoder, dictionaries, mut batches) = self.read_footer(&mut input).await?;
            batches.retain(|block| is_wanted(block.offset()));
            for block in dictionaries.iter().filter(|_| !batches.is_empty()).chain(&batches) {
                let offset = unsigned(block.offset())?;
                let metadata = read_metadata(&mut input, offset).await?;
                let (metadata, _) = metadata.ok_or_else(|| invalid("a block has no message"))?;
                let body_offset = offset + unsigned(block.metaDataLength().into())?;
                self.give(&mut decoder, &mut input, metadata, body_offset, out).await?;
            }
            return Ok(());
        }
        let first = read_metadata(&mut input, 0).await?;
        let (first, mut offset) = first.ok_or_else(|| invalid("the stream is empty"))?;
        let mut decoder = Decoder::new(parse(&first)?.header_as_schema(), &self.columns)?;
        drop(first);
        while let Some((metadata, body_offset)) = read_metadata(&mut input, offset).await? {
            let message = parse(&metadata)?;
            let is_skipped =
                message.header_as_record_batch().is_some() && !is_wanted(offset.cast_signed());
            offset = input.end_of(body_offset, unsigned(message.bodyLength())?)?;
            if !is_skipped {
                self.give(&mut decoder, &mut input, metadata, body_offset, out).await?;
            }
        }
        Ok(())
    }

    /// Also returns the blocks of the dictionaries and those of the batches.
    async fn read_footer(&self, input: &mut Input) -> Result<(Decoder, Vec<Block>, Vec<Block>)> {
        let before = |end: u64, bytes: usize| {
            end.checked_sub(bytes as u64).ok_or_else(|| invalid("the footer is cut short"))
        };
        let (end, mut trailer) = (before(input.bytes(), TRAILER_BYTES)?, [0; TRAILER_BYTES]);
        input.read(end, &mut trailer).await?;
        let bytes = read_footer_length(trailer)?;
        let footer = input.read_metadata(before(end, bytes)?, bytes as u64).await?;
        let footer = root_as_footer(&footer).map_err(invalid)?;
        let [dictionaries, batches] = [footer.dictionaries(), footer.recordBatches()]
            .map(|blocks| blocks.into_iter().flatten().copied().collect());
        Ok((Decoder::new(footer.schema(), &self.columns)?, dictionaries, batches))
    }

    /// Decodes a message. A batch is cut here, since the projection adds the partition's columns.
    async fn give(
        &self,
        decoder: &mut Decoder,
        input: &mut Input,
        metadata: Vec<u8>,
        body_offset: u64,
        out: &mut Emitter,
    ) -> Result<()> {
        if let Some(batch) = decoder.decode(input, metadata, body_offset).await? {
            for slice in cut(&batch, self.batch_rows, self.budget.batch_bytes()) {
                out.emit(slice).await;
            }
        }
        Ok(())
    }
}

impl FileOpener for IpcOpener {
    fn open(&self, file: PartitionedFile) -> Result<FileOpenFuture> {
        let (opener, path) = (self.clone(), file.object_meta.location.clone());
        let batches = async_try_stream(|mut out| async move { opener.read(file, &mut out).await });
        Ok(future::ok(batches.map_err(move |error| naming_file(error, &path)).boxed()).boxed())
    }
}

/// The metadata of the message at `offset`, and where it ends. A stream needs no end marker.
async fn read_metadata(input: &mut Input, mut offset: u64) -> Result<Option<(Vec<u8>, u64)>> {
    let mut word = [0; 4];
    if input.bytes().saturating_sub(offset) < 4 {
        return Ok(None);
    }
    input.read(offset, &mut word).await?;
    if i32::from_le_bytes(word) == CONTINUATION {
        offset += 4;
        input.read(offset, &mut word).await?;
    }
    Ok(match unsigned(i32::from_le_bytes(word).into())? {
        0 => None,
        bytes => Some((input.read_metadata(offset + 4, bytes).await?, offset + 4 + bytes)),
    })
}

fn parse(metadata: &[u8]) -> Result<Message<'_>> {
    root_as_message(metadata).map_err(invalid)
}

fn unsigned(number: i64) -> Result<u64> {
    number.try_into().map_err(|_| invalid("a length or an offset is negative"))
}

fn invalid(problem: impl ToString) -> DataFusionError {
    ArrowError::IpcError(problem.to_string()).into()
}
