//! One input batch with the numbers and marks of its rows, and its form in a block.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt8Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Field, Schema, UInt8Type};
use memweir::spill::{Block, Record};

use crate::error::Result;
use crate::rows::{Encoded, Placement, RowCodec, pick};

#[derive(Clone, Default)]
pub(super) struct Chunk {
    /// Rows are numbered through the whole input.
    pub(super) rows: Range<u64>,
    pub(super) marks: ScalarBuffer<u8>,
    /// The columns that functions and bounds read.
    pub(super) arguments: Vec<ArrayRef>,
    /// The other columns. Only the cursor at the current row has them.
    pub(super) payload: Vec<ArrayRef>,
}

impl Chunk {
    pub(super) fn len(&self) -> usize {
        self.marks.len()
    }

    #[inline]
    pub(super) fn holds(&self, row: u64) -> bool {
        self.rows.contains(&row)
    }

    /// Where in its columns `row` is.
    #[inline]
    pub(super) fn index(&self, row: u64) -> usize {
        (row - self.rows.start) as usize
    }
}

/// A row's record has the arguments and the mark as its key, so they can be decoded alone.
pub(super) struct ChunkCodec {
    argument_columns: Vec<usize>,
    placement: Placement,
    keys: RowCodec,
    values: RowCodec,
}

/// The records of a chunk.
#[derive(Default)]
pub(super) struct EncodedChunk {
    keys: Encoded,
    values: Encoded,
}

impl EncodedChunk {
    pub(super) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.keys.iter().zip(self.values.iter()).map(|(key, value)| Record { key, value })
    }
}

impl ChunkCodec {
    pub(super) fn new(input: &Schema, argument_columns: Vec<usize>) -> Result<Self> {
        let key_of = |column| argument_columns.iter().position(|&argument| argument == column);
        let placement = Placement::new(0..input.fields().len(), key_of);
        let mut keys = pick(input.fields(), &argument_columns);
        keys.push(Arc::new(Field::new("mark", DataType::UInt8, false)));
        Ok(Self {
            keys: RowCodec::new(&keys, 0)?,
            values: RowCodec::new(&pick(input.fields(), &placement.value_columns), 0)?,
            argument_columns,
            placement,
        })
    }

    pub(super) fn chunk_of(&self, batch: &RecordBatch, first_row: u64, marks: Vec<u8>) -> Chunk {
        Chunk {
            rows: first_row..first_row + batch.num_rows() as u64,
            marks: marks.into(),
            arguments: pick(batch.columns(), &self.argument_columns),
            payload: pick(batch.columns(), &self.placement.value_columns),
        }
    }

    /// The input's columns, from a chunk that has its payload.
    pub(super) fn input_of(&self, chunk: &Chunk) -> Vec<ArrayRef> {
        self.placement.assemble(&chunk.arguments, &chunk.payload)
    }

    pub(super) fn encode(&self, chunk: Chunk) -> Result<EncodedChunk> {
        let (rows, mut encoded) = (chunk.len(), EncodedChunk::default());
        let mut keys = chunk.arguments;
        keys.push(Arc::new(UInt8Array::new(chunk.marks, None)));
        self.keys.encode(&keys, rows, &mut encoded.keys)?;
        self.values.encode(&chunk.payload, rows, &mut encoded.values)?;
        Ok(encoded)
    }

    pub(super) fn decode(&self, block: &Block, rows: Range<u64>, payload: bool) -> Result<Chunk> {
        let mut parts = Vec::with_capacity((rows.end - rows.start) as usize);
        parts.extend(block.records().map(|record| record.key));
        let mut arguments = self.keys.decode(&parts)?;
        let marks = arguments.pop().map(|it| it.as_primitive::<UInt8Type>().values().clone());
        let mut chunk =
            Chunk { rows, marks: marks.unwrap_or_default(), arguments, payload: Vec::new() };
        if payload {
            parts.clear();
            parts.extend(block.records().map(|record| record.value));
            chunk.payload = self.values.decode(&parts)?;
        }
        Ok(chunk)
    }
}
