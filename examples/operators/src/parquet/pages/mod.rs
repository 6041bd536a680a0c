//! What decoding a row group will take, known from its pages before any of it is allocated.
//!
//! A footer gives only totals, and rows may differ a millionfold. So a [`Survey`] reads the header of
//! each page of a column chunk. It looks inside a page only if the header does not bound what its
//! rows decode to: for lists, and for strings that are copied out of a dictionary or share prefixes.
//!
//! A decoder has one batch size for as long as it lives. [`RowGroupPages`] therefore cuts a row group
//! into *pieces*, each for a decoder of its own, and says what to reserve for each batch.

mod chunk;
mod encodings;
mod excerpt;
mod header;
mod rows;
mod survey;
mod trim;

use std::ops::Range;

pub use chunk::{ChunkPages, Strings};
pub use excerpt::Excerpt;
pub use survey::{Request, Survey};

/// A new decoder loads its pages again, so a piece ends early for larger batches only after this
/// many small ones, and only if they can grow by [`LEAST_GROWTH`].
const LEAST_BATCHES: usize = 256;
const LEAST_GROWTH: usize = 8;

/// How large pieces and their batches may be. A batch has at least a row, and a piece reads at
/// least a page of each column.
#[derive(Clone, Copy, Debug)]
pub struct PieceLimits {
    /// The most rows in a batch.
    pub batch_rows: usize,
    /// The most decoded bytes in a batch.
    pub batch_bytes: usize,
    /// The most bytes that a piece's pages take in the file.
    pub stored_bytes: usize,
}

/// Rows of a row group that one decoder reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Their numbers in the row group.
    pub rows: Range<usize>,
    /// The decoder's batch size.
    pub batch_rows: usize,
}

/// The pages of those columns of a row group that are read.
#[derive(Debug, Default)]
pub struct RowGroupPages {
    /// One for each leaf column.
    pub chunks: Vec<ChunkPages>,
}

impl RowGroupPages {
    /// About how large the batch of `rows` is.
    pub fn batch_bytes(&self, rows: Range<usize>) -> usize {
        self.chunks.iter().map(|chunk| chunk.batch_bytes(&rows)).fold(0, usize::saturating_add)
    }

    /// What to reserve before `rows` are decoded as one batch, by a decoder that is new or that has
    /// just read the rows before them.
    pub fn bytes_to_decode(&self, rows: Range<usize>, is_new: bool) -> usize {
        in_turn(self.chunks.iter().map(|chunk| chunk.bytes_to_decode(&rows, is_new)))
    }

    /// The batch size at which the first batch of `rows` is within `limits`.
    pub fn fitting_rows(&self, rows: Range<usize>, limits: PieceLimits) -> usize {
        let mut count = limits.batch_rows.max(1);
        loop {
            let batch = first(&rows, count);
            let bytes = self.batch_bytes(batch.clone());
            if bytes <= limits.batch_bytes || count == 1 {
                return count;
            }
            // An eighth stays free, so that slightly longer rows do not end the piece.
            let share = 0.875 * limits.batch_bytes as f64 / bytes as f64;
            count = ((batch.len() as f64 * share) as usize).max(1);
        }
    }

    /// Cuts `rows` into pieces, in order.
    pub fn pieces(&self, mut rows: Range<usize>, limits: PieceLimits) -> Vec<Piece> {
        let mut pieces = Vec::new();
        while !rows.is_empty() {
            let most_rows = self.trimmed_rows(rows.start, limits).unwrap_or(usize::MAX);
            let stored = self.stored_prefix(&first(&rows, most_rows), limits.stored_bytes);
            let piece = self.first_piece(stored, limits);
            rows.start = piece.rows.end;
            pieces.push(piece);
        }
        pieces
    }

    /// If the pages of `row` are together too large to hold, how many rows a piece from there on may
    /// have. Its [`Excerpt`]s then keep only those rows of each page.
    pub fn trimmed_rows(&self, row: usize, limits: PieceLimits) -> Option<usize> {
        let pages =
            self.chunks.iter().filter_map(|chunk| chunk.trimmable_pages(&(row..row + 1))?.first());
        let (bytes, row_bytes) = pages.fold((0, 0.0), |(bytes, row_bytes), page| {
            let own_bytes = page.header.bytes;
            (bytes + own_bytes, row_bytes + own_bytes as f64 / page.rows.len() as f64)
        });
        // Each piece decompresses its pages whole, so such pieces are twice the usual size.
        let piece_bytes = limits.stored_bytes.saturating_mul(2);
        (bytes / 2 > piece_bytes).then(|| ((piece_bytes as f64 / row_bytes) as usize).max(1))
    }

    fn first_piece(&self, rows: Range<usize>, limits: PieceLimits) -> Piece {
        let (batch_rows, mut rest) = (self.fitting_rows(rows.clone(), limits), rows.clone());
        let larger_rows = batch_rows.saturating_mul(LEAST_GROWTH);
        for batches in 1.. {
            rest.start = first(&rest, batch_rows).end;
            let fits = |count| self.batch_bytes(first(&rest, count)) <= limits.batch_bytes;
            let may_grow =
                batches >= LEAST_BATCHES && larger_rows <= limits.batch_rows.min(rest.len());
            if rest.is_empty()
                || may_grow && fits(larger_rows)
                || batch_rows > 1 && !fits(batch_rows)
            {
                break;
            }
        }
        Piece { rows: rows.start..rest.start, batch_rows }
    }

    /// The first of `rows`, as far as their pages take at most `most_bytes`.
    fn stored_prefix(&self, rows: &Range<usize>, most_bytes: usize) -> Range<usize> {
        let stored_bytes = |count| -> usize {
            self.chunks.iter().map(|chunk| chunk.stored_bytes(&first(rows, count))).sum()
        };
        // The piece before may have read the first row's pages too, so a third at least is new.
        let most_bytes = most_bytes.max(stored_bytes(1) / 2 * 3).max(stored_bytes(1));
        let (mut fitting, mut too_many) = (1, rows.len() + 1);
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            *(if stored_bytes(middle) <= most_bytes { &mut fitting } else { &mut too_many }) =
                middle;
        }
        first(rows, fitting)
    }
}

/// The first `count` of `rows`, or all of them.
fn first(rows: &Range<usize>, count: usize) -> Range<usize> {
    rows.start..rows.end.min(rows.start.saturating_add(count))
}

/// Adds up what columns keep, and the most that one of them takes besides while it loads a page.
pub(super) fn in_turn(columns: impl Iterator<Item = (usize, usize)>) -> usize {
    let (kept_bytes, transient_bytes) = columns
        .fold((0_usize, 0), |total, own| (total.0.saturating_add(own.0), total.1.max(own.1)));
    kept_bytes.saturating_add(transient_bytes)
}
