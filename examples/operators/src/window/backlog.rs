//! The input rows that some cursor has yet to read.
//!
//! The latest few chunks stay as they came, so cursors that are close together cost no copy. An
//! older chunk that is still needed is encoded into a block, which can be revoked.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::datatypes::Schema;
use memweir::spill::{Block, OperatorContext, Phase, Record, Spillable, varint};

use super::blocks::{Blocks, ReadAhead};
use super::chunk::{Chunk, ChunkCodec};
use super::marks::{LastKeys, Marker};
use crate::error::{Outcome, Result, column_index};
use crate::plan::Port;
use crate::resources::Resources;
use crate::rows::live_bytes;

/// The chunk of the current row, and one on each side.
const RECENT_CHUNKS: usize = 3;

/// What encoding or decoding a row takes besides its data.
const ROW_BYTES: usize = 48;

/// The workspace for one cursor's blocks from disk. A block can be twice the size of its batch.
pub(super) fn reader_bytes(resources: &Resources) -> usize {
    4 * resources.batch_bytes()
}

/// Collects what the functions and bounds of a window need of its backlog.
pub(super) struct Needs<'a> {
    input: &'a Schema,
    /// The input column of each of a chunk's arguments.
    pub(super) columns: Vec<usize>,
    pub(super) cursors: usize,
}

impl<'a> Needs<'a> {
    pub(super) fn new(input: &'a Schema) -> Self {
        Self { input, columns: Vec::new(), cursors: 0 }
    }

    /// Where the column is among a chunk's arguments.
    pub(super) fn argument(&mut self, name: &str) -> Result<usize> {
        let column = column_index(self.input, name)?;
        Ok(self.columns.iter().position(|&known| known == column).unwrap_or_else(|| {
            self.columns.push(column);
            self.columns.len() - 1
        }))
    }

    pub(super) fn arguments(&mut self, names: &[String]) -> Result<Vec<usize>> {
        names.iter().map(|name| self.argument(name)).collect()
    }

    pub(super) fn cursor(&mut self) -> Cursor {
        self.cursors += 1;
        Cursor { id: self.cursors - 1, chunk: Chunk::default(), has_payload: false, ahead: None }
    }
}

/// A reader of the backlog. Each row that it moves to is in its chunk or after it.
pub(super) struct Cursor {
    id: usize,
    pub(super) chunk: Chunk,
    has_payload: bool,
    ahead: ReadAhead,
}

impl Cursor {
    pub(super) fn with_payload(self) -> Self {
        Self { has_payload: true, ..self }
    }
}

/// A chunk that is in a block.
struct Stored {
    rows: Range<u64>,
    bytes: usize,
}

pub(super) struct Backlog<'a> {
    pub(super) port: Port,
    pub(super) context: &'a OperatorContext,
    pub(super) resources: Resources,
    marker: &'a Marker,
    codec: &'a ChunkCodec,
    blocks: &'a Blocks,
    /// The number of the block of the first of `stored`.
    first_block: usize,
    stored: VecDeque<Stored>,
    /// The chunks after those, each with its bytes.
    recent: VecDeque<(Chunk, usize)>,
    /// For each cursor, the first row that it may still ask for.
    wanted: Vec<u64>,
    last_keys: LastKeys,
    received_rows: u64,
    has_ended: bool,
}

impl<'a> Backlog<'a> {
    pub(super) fn new(
        port: Port,
        context: &'a OperatorContext,
        blocks: &'a Blocks,
        marker: &'a Marker,
        codec: &'a ChunkCodec,
        resources: Resources,
        cursors: usize,
    ) -> Self {
        Self {
            port,
            context,
            resources,
            marker,
            codec,
            blocks,
            first_block: 0,
            stored: VecDeque::new(),
            recent: VecDeque::new(),
            wanted: vec![0; cursors],
            last_keys: LastKeys::default(),
            received_rows: 0,
            has_ended: false,
        }
    }

    /// Gives `cursor` the chunk of `row`, which it does not have. False if the input ends before it.
    pub(super) async fn seek(&mut self, cursor: &mut Cursor, row: u64) -> Outcome<bool> {
        if self.has_ended && row >= self.received_rows {
            return Ok(false);
        }
        cursor.chunk = Chunk::default();
        self.skip_to(cursor, row);
        while row >= self.received_rows {
            if !self.receive().await? {
                return Ok(false);
            }
        }
        match self.recent.iter().find(|(chunk, _)| chunk.holds(row)) {
            Some((chunk, _)) => (cursor.chunk, cursor.ahead) = (chunk.clone(), None),
            None => cursor.chunk = self.restore(cursor, row).await?,
        }
        if !cursor.has_payload {
            cursor.chunk.payload = Vec::new();
        }
        self.skip_to(cursor, cursor.chunk.rows.end);
        Ok(true)
    }

    /// Notes that `cursor` will not seek before `row`, and frees what no cursor can ask for.
    pub(super) fn skip_to(&mut self, cursor: &Cursor, row: u64) {
        self.wanted[cursor.id] = self.wanted[cursor.id].max(row);
        let wanted = self.wanted.iter().copied().min().unwrap_or(row);
        self.recent.retain(|(chunk, _)| chunk.rows.end > wanted);
        let passed = self.stored.partition_point(|chunk| chunk.rows.end <= wanted);
        if passed > 0 {
            self.stored.drain(..passed);
            self.first_block += passed;
            self.blocks.release_before(self.first_block);
        }
    }

    async fn receive(&mut self) -> Outcome<bool> {
        // Long rows come one to a chunk, so fewer of those stay.
        let most_bytes = RECENT_CHUNKS * self.resources.batch_bytes();
        while (self.recent.len() >= RECENT_CHUNKS
            || self.recent.iter().map(|(_, bytes)| bytes).sum::<usize>() > most_bytes)
            && let Some((chunk, bytes)) = self.recent.pop_front()
        {
            self.store(chunk, bytes).await?;
        }
        let Some(batch) = self.port.recv().await else {
            self.has_ended = true;
            return Ok(false);
        };
        let (rows, bytes) = (batch.num_rows(), live_bytes(batch.columns()));
        if rows > 0 {
            let _room = self.context.reserve(|| 2 * bytes + ROW_BYTES * rows).await?;
            let marks = self.marker.mark(&batch, &mut self.last_keys)?;
            self.recent.push_back((self.codec.chunk_of(&batch, self.received_rows, marks), bytes));
            self.received_rows += rows as u64;
        }
        Ok(true)
    }

    async fn store(&mut self, chunk: Chunk, bytes: usize) -> Outcome {
        let (context, blocks, rows) = (self.context, self.blocks, chunk.rows.clone());
        let room = context.reserve(|| 2 * bytes + ROW_BYTES * chunk.len()).await?;
        let encoded = context.timed(Phase::Serialise, || self.codec.encode(chunk))?;
        drop(room);

        let bytes = encoded.records().map(stored_bytes).sum();
        // Spilling a block allocates its index entry and its request before it frees anything.
        let estimate = || Block::footprint(bytes) + blocks.revocable_bytes() / 32;
        let _room = context.reserve_in(context.workspace(), estimate).await?;
        let mut block = context.workspace().in_scope(|| Block::try_with_capacity(bytes))?;
        let count = encoded.records().filter(|&record| block.push_record(record)).count();
        debug_assert_eq!(count as u64, rows.end - rows.start);
        blocks.push(block, count as u64);
        self.stored.push_back(Stored { rows, bytes });
        Ok(())
    }

    async fn restore(&mut self, cursor: &mut Cursor, row: u64) -> Outcome<Chunk> {
        let (context, codec, has_payload) = (self.context, self.codec, cursor.has_payload);
        let index = self.stored.partition_point(|chunk| chunk.rows.end <= row);
        let (rows, bytes) = (self.stored[index].rows.clone(), self.stored[index].bytes);
        let count = (rows.end - rows.start) as usize;
        let _room = context.reserve(|| 2 * bytes + ROW_BYTES * count).await?;
        let decode = |block: &Block| {
            context.timed(Phase::Recover, || codec.decode(block, rows, has_payload))
        };
        let (number, buffer_bytes) = (self.first_block + index, reader_bytes(&self.resources));
        Ok(self.blocks.read(number, &mut cursor.ahead, context, buffer_bytes, decode).await??)
    }
}

/// What `record` takes in a block. Its maximum would double the blocks of short rows.
fn stored_bytes(record: Record<'_>) -> usize {
    let part = |bytes: &[u8]| varint::len(bytes.len() as u128) + bytes.len();
    part(record.key) + part(record.value)
}
