//! Follows a decoder through its rows, and reserves for each batch before it is decoded.

use std::ops::Range;

use datafusion::common::Result;
use datafusion::datasource::physical_plan::FileStream;
use futures::TryStreamExt;
use memweir::Lock;
use memweir::limits::Reservation;
use memweir_operators::parquet::pages::{Piece, RowGroupPages};

use crate::scan::budget::{Emitter, reserve};

/// What a decoder has yet to read of a row group.
#[derive(Debug)]
pub(super) enum Ahead {
    /// Each row in turn.
    Rows { pages: RowGroupPages, rest: Piece, is_new: bool },
    /// Rows that are not known, so any batch may take this much: what all of them do.
    Any(usize),
}

impl Ahead {
    pub(super) fn any_of(pages: &RowGroupPages, rows: Range<usize>) -> Self {
        Self::Any(pages.bytes_to_decode(rows, true))
    }

    pub(super) fn next_bytes(&self) -> usize {
        match self {
            Self::Rows { rest, .. } if rest.rows.is_empty() => 0,
            Self::Rows { pages, rest: Piece { rows, batch_rows }, is_new } => {
                let end = rows.end.min(rows.start.saturating_add(*batch_rows));
                pages.bytes_to_decode(rows.start..end, *is_new)
            }
            Self::Any(bytes) => *bytes,
        }
    }
}

/// A decoder's state, which its reader shares with the loop that polls it.
#[derive(Debug, Default)]
pub(super) struct Progress {
    ahead: Option<Ahead>,
    room: Option<Reservation>,
    pub(super) has_given_rows: bool,
}

impl Progress {
    /// Frees what is reserved for the rows so far.
    pub(super) fn clear(&mut self) {
        (self.ahead, self.room) = (None, None);
    }

    /// Reserves for the first batch of `ahead`.
    pub(super) async fn start(this: &Lock<Self>, ahead: Ahead) -> Result<()> {
        let room = reserve(ahead.next_bytes()).await?;
        let this = &mut *this.lock();
        (this.ahead, this.room) = (Some(ahead), room);
        Ok(())
    }

    /// Sends on all of `batches`. The decoder holds no reservation while its consumer has the turn.
    pub(super) async fn drain(
        this: &Lock<Self>,
        mut batches: FileStream,
        out: &mut Emitter,
    ) -> Result<()> {
        while let Some(batch) = batches.try_next().await? {
            let next_bytes = this.lock().advance(batch.num_rows());
            out.emit(batch).await;
            let room = reserve(next_bytes).await?;
            this.lock().room = room;
        }
        Ok(())
    }

    /// Returns what to reserve for the next batch.
    fn advance(&mut self, rows: usize) -> usize {
        (self.room, self.has_given_rows) = (None, true);
        if let Some(Ahead::Rows { rest, is_new, .. }) = &mut self.ahead {
            (rest.rows.start, *is_new) = (rest.rows.start + rows, false);
        }
        self.ahead.as_ref().map_or(0, Ahead::next_bytes)
    }
}
