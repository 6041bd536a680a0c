//! One merge of some runs, a chunk of records at a time.
//!
//! Each run's cursor marks a chunk, and a loser tree picks the chunk whose last key is least. With
//! one record in a chunk, that is a plain merge. With many, the output is in no order, but it is
//! a range of keys once it also has the records of the waiting chunks up to that least key.

use std::task::{Context, Poll};

use memweir_arena::prefetch;
use memweir_tracker::Reservation;

use super::entries::ENTRY_BYTES;
use super::forecast::Forecast;
use super::loser_tree::LoserTree;
use super::output::Output;
use super::prefix::{LAST_PREFIX, Prefix, prefix_of};
use super::run_reader::RunReader;
use crate::error::Error;
use crate::row_layout::RowLayout;
use crate::storage::Block;

const MOST_PREFETCH_BYTES: usize = 2 << 10;

#[derive(Debug)]
pub(super) struct Pass {
    cursors: Vec<Cursor>,
    /// The start of each chunk's last key, side by side because they are compared so often.
    prefixes: Vec<Prefix>,
    /// Cursors whose blocks have run out, and which must be refilled before the next comparison.
    empty: Vec<usize>,
    tree: Option<LoserTree>,
    forecast: Forecast,
    /// A chunk ends with the record that takes it past this, counting the records' entries.
    chunk_bytes: usize,
    layout: Option<RowLayout>,
    _buffers: Option<Reservation>,
}

#[derive(Debug)]
struct Cursor {
    reader: RunReader,
    /// `None` once the run has ended.
    block: Option<Block>,
    chunk: Chunk,
}

/// Adjacent records in a block.
#[derive(Clone, Copy, Debug, Default)]
struct Chunk {
    start: usize,
    /// Where the last record starts.
    last: usize,
    end: usize,
    rows: usize,
}

impl Cursor {
    #[inline]
    fn last_key(&self) -> Option<&[u8]> {
        Some(self.block.as_ref()?.record_at(self.chunk.last).key)
    }

    /// Marks the chunk from `start`, and returns the prefix of its last key.
    #[inline(always)]
    fn mark(&mut self, start: usize, chunk_bytes: usize) -> Prefix {
        let Some(block) = &self.block else { return LAST_PREFIX };
        let (last, rows) =
            if chunk_bytes == 0 { (start, 1) } else { skip(block, start, chunk_bytes) };
        let mut records = block.records_from(last);
        let record = records.next();
        let end = if record.is_some() { records.offset() } else { block.len() };
        self.chunk = Chunk { start, last, end, rows };
        // There are more runs than the processor's own prefetcher can follow.
        for line in 1..4 + chunk_bytes.min(MOST_PREFETCH_BYTES) / 64 {
            prefetch(block.as_ptr().wrapping_add(end + 64 * line));
        }
        prefix_of(record.unwrap_or_default().key)
    }

    /// The records before the chunk's last one that do not exceed `bound`, and how many they are.
    fn up_to(&self, bound: &[u8]) -> (&[u8], usize) {
        let (Some(block), Chunk { start, rows, .. }) = (&self.block, self.chunk) else {
            return (&[], 0);
        };
        let (mut records, mut end, mut taken) = (block.records_from(start), start, 0);
        while taken + 1 < rows && records.next().is_some_and(|record| record.key <= bound) {
            (end, taken) = (records.offset(), taken + 1);
        }
        (&block[start..end], taken)
    }
}

/// Where the last record of the chunk from `start` begins, and how many records the chunk has.
#[inline(never)]
fn skip(block: &Block, start: usize, chunk_bytes: usize) -> (usize, usize) {
    let (mut records, mut last, mut rows) = (block.records_from(start), start, 1);
    while records.next().is_some()
        && let end = records.offset()
        && end < block.len()
        && end - start + rows * ENTRY_BYTES <= chunk_bytes
    {
        (last, rows) = (end, rows + 1);
    }
    (last, rows)
}

#[inline(always)]
fn precedes(cursors: &[Cursor], prefixes: &[Prefix], left: usize, right: usize) -> bool {
    let split = |[high, middle, low]: Prefix| (u128::from(high) << 64 | u128::from(middle), low);
    let ((left_high, left_low), (right_high, right_low)) =
        (split(prefixes[left]), split(prefixes[right]));
    if (left_high == right_high) & (left_low == right_low) {
        return key_precedes(&cursors[left], &cursors[right]);
    }
    (left_high < right_high) | ((left_high == right_high) & (left_low < right_low))
}

#[inline(never)]
fn key_precedes(left: &Cursor, right: &Cursor) -> bool {
    left.last_key().is_some_and(|left| right.last_key().is_none_or(|right| left < right))
}

impl Pass {
    /// There is at least one reader. `buffers` is held for their blocks.
    pub fn new(
        readers: impl Iterator<Item = RunReader>,
        spare_buffers: usize,
        buffers: Option<Reservation>,
    ) -> Self {
        let cursor = |reader| Cursor { reader, block: None, chunk: Chunk::default() };
        let cursors: Vec<Cursor> = readers.map(cursor).collect();
        Self {
            prefixes: vec![LAST_PREFIX; cursors.len()],
            empty: (0..cursors.len()).collect(),
            tree: None,
            forecast: Forecast::new(cursors.len(), spare_buffers),
            chunk_bytes: 0,
            layout: None,
            cursors,
            _buffers: buffers,
        }
    }

    pub fn runs(&self) -> usize {
        self.cursors.len()
    }

    pub fn reader(&self, run: usize) -> &RunReader {
        &self.cursors[run].reader
    }

    pub fn readers(&mut self) -> impl Iterator<Item = &mut RunReader> {
        self.cursors.iter_mut().map(|cursor| &mut cursor.reader)
    }

    pub fn resident_bytes(&self) -> usize {
        self.cursors.iter().map(|cursor| cursor.reader.resident_bytes()).sum()
    }

    /// Reads on in the runs that need it, and gives the size of the least chunk's last record. An
    /// error comes with its run. The runs after that one are left for the next call.
    pub fn poll_refill(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<usize>, (usize, Error)>> {
        let Self { cursors, prefixes, empty, tree, forecast, chunk_bytes, layout, .. } = self;
        let had_empty = !empty.is_empty();
        // All are polled before any is waited for, so that the first reads overlap.
        let mut failure = Ok(());
        empty.retain(|&run| {
            if failure.is_err() {
                return true;
            }
            match forecast.poll_next(run, &mut cursors[run].reader, cx) {
                Poll::Ready(Ok(Some(block)))
                    if *layout.get_or_insert(block.layout()) != block.layout() =>
                {
                    failure = Err((run, Error::Driver("runs of two row layouts cannot be merged")));
                }
                Poll::Ready(Ok(block)) => {
                    cursors[run].block = block;
                    prefixes[run] = cursors[run].mark(0, *chunk_bytes);
                    return false;
                }
                Poll::Ready(Err(error)) => failure = Err((run, error)),
                Poll::Pending => {}
            }
            true
        });
        failure?;
        if !empty.is_empty() {
            return Poll::Pending;
        }
        forecast.read_ahead(|run| cursors[run].reader.poll_next(cx));

        let precedes = |left, right| precedes(cursors, prefixes, left, right);
        if let Some(tree) = tree.as_mut().filter(|_| had_empty) {
            tree.replay(precedes);
        }
        let winner = tree.get_or_insert_with(|| LoserTree::new(cursors.len(), precedes)).winner();
        let Cursor { block, chunk, .. } = &cursors[winner];
        Poll::Ready(Ok(block.as_ref().map(|block| block.record_at(chunk.last).max_stored_bytes())))
    }

    /// Makes chunks of `chunk_bytes` from now on. Call [`poll_refill`](Self::poll_refill) next.
    pub fn set_chunk_bytes(&mut self, chunk_bytes: usize) {
        if std::mem::replace(&mut self.chunk_bytes, chunk_bytes) != chunk_bytes {
            for (cursor, prefix) in self.cursors.iter_mut().zip(&mut self.prefixes) {
                *prefix = cursor.mark(cursor.chunk.start, chunk_bytes);
            }
            self.tree = None;
        }
    }

    /// Copies chunks until `output` is full or a cursor needs a block. Returns whether `output` is
    /// complete.
    pub fn fill(&mut self, output: &mut Output) -> bool {
        let Self { cursors, prefixes, empty, tree: Some(tree), layout: Some(layout), .. } = self
        else {
            return true;
        };
        output.block = std::mem::take(&mut output.block).with_layout(*layout);
        loop {
            let winner = tree.winner();
            let cursor = &mut cursors[winner];
            let (Some(block), Chunk { start, end, rows, .. }) = (&cursor.block, cursor.chunk)
            else {
                return true;
            };
            let bytes = end - start + rows * output.entry_bytes;
            if bytes > output.room_bytes {
                complete_range(cursors, winner, output);
                return true;
            }
            output.room_bytes -= bytes;
            output.append(winner, &block[start..end], rows);
            if end == block.len() {
                cursor.block = None;
                empty.push(winner);
                return false;
            }
            prefixes[winner] = cursor.mark(end, output.chunk_bytes);
            tree.replay(|left, right| precedes(cursors, prefixes, left, right));
        }
    }
}

/// Moves the waiting records up to the winner's last key. Every chunk keeps its last record, so the
/// tree stays valid.
fn complete_range(cursors: &mut [Cursor], winner: usize, output: &mut Output) {
    if output.chunk_bytes == 0 {
        return;
    }
    for run in 0..cursors.len() {
        let (records, rows) = cursors[run].up_to(cursors[winner].last_key().unwrap_or_default());
        if rows > 0 {
            output.append(run, records, rows);
            let (bytes, chunk) = (records.len(), &mut cursors[run].chunk);
            (chunk.start, chunk.rows) = (chunk.start + bytes, chunk.rows - rows);
        }
    }
}
