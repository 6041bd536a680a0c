//! DataFusion's spill files, as streams in memweir's storage.
//!
//! A file is whole blocks on disk, and a tail in memory. It can be read while it is written, as a
//! repartition does, and more than once.

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::executor::block_on;
use futures::{Stream, TryStreamExt};
use memweir::limits::Reservation;
use memweir::spill::{Block, OperatorContext, SpillError, SpillReader, SpillStream};
use memweir::{Error, Lock, MemoryError, Task, TrackedFutureExt};

use crate::error::to_datafusion;
use crate::version::since_56;

/// A merge has a reader for each of many files, and DataFusion does not count their buffers.
const BLOCK_BYTES: usize = 128 << 10;
const READ_AHEAD_BLOCKS: usize = 1;
const IN_FLIGHT_BYTES: usize = 6 * BLOCK_BYTES;

/// Makes the files of one query. They share a tracker and the counters of one operator.
#[derive(Debug)]
pub(crate) struct SpillFiles(OperatorContext);

impl SpillFiles {
    /// Held from the query's start, since files are written exactly when memory is short.
    pub(crate) const WORKSPACE_BYTES: usize = 8 * BLOCK_BYTES;

    /// Also returns the reservation of the workspace.
    pub(crate) async fn new(task: &Task) -> Result<(Self, Reservation), MemoryError> {
        let context = OperatorContext::new(&task.stage("DataFusion's spill files"));
        let workspace = context.workspace().hold_minimum(Self::WORKSPACE_BYTES).await?;
        Ok((Self(context), workspace))
    }
}

impl TempFileFactory for SpillFiles {
    fn create_temp_file(&self, _description: &str) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(File { context: self.0.clone(), contents: Arc::default() }))
    }
}

/// A handle to one file. It also serves as the writer.
#[derive(Clone)]
struct File {
    context: OperatorContext,
    contents: Arc<Lock<Contents>>,
}

#[derive(Default)]
struct Contents {
    /// Every block is full, except the last one of a finished file.
    stream: SpillStream,
    tail: Vec<u8>,
    is_finished: bool,
}

impl File {
    async fn append(&self, mut bytes: &[u8]) -> Result<(), Error> {
        if self.contents.lock().is_finished {
            return Err(Error::operator("a spill file was written after it was finished"));
        }
        while !bytes.is_empty() {
            let room_bytes = BLOCK_BYTES - self.contents.lock().tail.len();
            let part;
            (part, bytes) = bytes.split_at(room_bytes.min(bytes.len()));
            if part.len() == room_bytes {
                self.write_block(part).await?;
            } else {
                self.context
                    .tracker()
                    .in_scope(|| self.contents.lock().tail.extend_from_slice(part));
            }
        }
        Ok(())
    }

    /// Writes the tail and `more` as one block.
    async fn write_block(&self, more: &[u8]) -> Result<(), Error> {
        let new_block =
            || self.context.workspace().in_scope(|| Block::try_with_capacity(BLOCK_BYTES));
        // A query that waits for the disk is not deadlocked.
        let _busy = self.context.tracker().worker();
        self.context.drain(IN_FLIGHT_BYTES).await?;
        let mut block = match new_block() {
            Ok(block) => block,
            // Several writers passed `drain` at once, and used up the workspace.
            Err(_) => self.context.drain(0).await.and_then(|()| Ok(new_block()?))?,
        };
        let _entered = self.context.tracker().enter();
        let Contents { stream, tail, .. } = &mut *self.contents.lock();
        if !block.append([tail, more]) {
            return Err(Error::operator("a spill file has two writers"));
        }
        tail.clear();
        Ok(stream.append(self.context.space()?, block)?)
    }

    async fn close(&self) -> Result<(), Error> {
        if !self.contents.lock().tail.is_empty() {
            self.write_block(&[]).await?;
        }
        let mut contents = self.contents.lock();
        (contents.tail, contents.is_finished) = (Vec::new(), true);
        Ok(())
    }
}

impl SpillFile for File {
    fn size(&self) -> Option<u64> {
        let contents = self.contents.lock();
        Some(contents.stream.bytes() + contents.tail.len() as u64)
    }

    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        let reader = Reader { file: self.clone(), position: 0, blocks: None };
        let chunks = futures::stream::try_unfold(reader, |mut reader| {
            let tracker = reader.file.context.tracker().clone();
            async { Ok::<_, Error>(reader.next_chunk().await?.map(|chunk| (chunk, reader))) }
                .tracked(&tracker)
        });
        Ok(Box::pin(chunks.map_err(to_datafusion)))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }

    since_56! {
        fn open_async_writer<'file: 'future, 'future>(
            &'file self,
        ) -> futures::future::BoxFuture<'future, Result<Box<dyn datafusion::execution::AsyncSpillWriter>>> {
            Box::pin(async { Ok(Box::new(self.clone()) as _) })
        }
    }
}

since_56! {
    #[async_trait::async_trait]
    impl datafusion::execution::AsyncSpillWriter for File {
        async fn write_all(&mut self, bytes: Bytes) -> Result<()> {
            self.append(&bytes).await.map_err(to_datafusion)
        }

        async fn finish(&mut self) -> Result<()> {
            self.close().await.map_err(to_datafusion)
        }
    }
}

/// `block_on` is safe here: it waits only for memweir's I/O threads, never for the executor.
impl io::Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        block_on(self.append(bytes)).map_err(|error| io::Error::other(to_datafusion(error)))?;
        Ok(bytes.len())
    }

    /// Readers see the tail already.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for File {
    fn finish(&mut self) -> Result<()> {
        block_on(self.close()).map_err(to_datafusion)
    }
}

struct Reader {
    file: File,
    /// How many bytes have been returned.
    position: u64,
    /// Reads from the block that holds `position` to the end that the file had when this was
    /// created.
    blocks: Option<SpillReader>,
}

impl Reader {
    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let context = &self.file.context;
        let chunk = loop {
            let Some(blocks) = &mut self.blocks else {
                let Contents { stream, tail, .. } = &*self.file.contents.lock();
                if let Some(offset) = self.position.checked_sub(stream.bytes()) {
                    break Bytes::copy_from_slice(&tail[offset as usize..]);
                }
                let first_block = (self.position / BLOCK_BYTES as u64) as usize;
                self.blocks =
                    Some(stream.reader_from(first_block, context.space()?, READ_AHEAD_BLOCKS));
                continue;
            };
            let mut next_block = async || {
                let _busy = context.tracker().worker();
                blocks.next_block().await
            };
            let block = match next_block().await {
                Err(SpillError::Memory(_)) => {
                    let _reservation = context.tracker().reserve(BLOCK_BYTES).await?;
                    next_block().await
                }
                block => block,
            };
            match block? {
                // The block's first bytes may have been returned already, while they were the tail.
                Some(block) => {
                    break Bytes::from_owner(block)
                        .slice((self.position % BLOCK_BYTES as u64) as usize..);
                }
                None => self.blocks = None,
            }
        };
        self.position += chunk.len() as u64;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }
}
