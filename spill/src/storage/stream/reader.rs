//! Reading a stream back, in order, a window of blocks ahead.
//!
//! The polling thread allocates the buffers, so they are charged to its operator. It also decrypts
//! and decompresses each block, which leaves the block in that thread's cache.
//!
//! Blocks in the page cache are copied by that thread too. They are not read ahead unless the window has a
//! block that comes from the disk.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use memweir_tracker::untracked;

use super::completions::CompletionQueue;
use super::index::Segment;
use super::space::SpillSpace;
use crate::storage::io::{Direction, Outcome, Request};
use crate::storage::{Block, SpillError, SpillStats};

/// The window is refilled once this many blocks, or half of it, are handed out. Waiting longer
/// would leave the disk idle.
const REFILL_BLOCKS: usize = 4;

/// Gives back the blocks of a [`SpillStream`](super::SpillStream) as they were appended.
///
/// It can be dropped at any time. Reads in flight keep their buffers until they end, which
/// [`SpillSpace::drain`] waits for.
pub struct SpillReader {
    /// The segments with blocks still to hand out.
    segments: VecDeque<Arc<Segment>>,
    /// The block to hand out next, in the first segment.
    next_entry: usize,
    /// The block to request next, as positions in `segments` and in that segment.
    ahead: (usize, usize),
    /// The most blocks that are requested and not yet handed out.
    window: usize,
    requested: CompletionQueue,
    /// How many of `requested` there are up to the last that went to an I/O thread.
    until_last_queued: usize,
    error: Option<SpillError>,
}

impl SpillReader {
    pub(super) fn new(
        segments: Vec<Arc<Segment>>,
        first_entry: usize,
        space: &SpillSpace,
        read_ahead: usize,
    ) -> Self {
        Self {
            segments: segments.into(),
            next_entry: first_entry,
            ahead: (0, first_entry),
            window: read_ahead.saturating_add(1),
            requested: CompletionQueue::new(space.clone()),
            until_last_queued: 0,
            error: None,
        }
    }

    /// The next block, or `None` after the last. It waits for a block that is still being written.
    ///
    /// # Errors
    ///
    /// When the write or the read failed, or the block is corrupt; every later call then gives the
    /// same error. When the block's buffer is refused, with [`SpillError::Memory`], nothing has
    /// changed and the call can be repeated. A refused buffer for reading ahead is no error.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Block>, SpillError>> {
        if let Some(error) = &self.error {
            return Poll::Ready(Err(error.clone()));
        }
        if self.segments.is_empty() {
            return Poll::Ready(Ok(None));
        }
        // Refilling in steps wakes the I/O thread less often, and lets it merge neighbours.
        if self.window - self.requested.len() >= (self.window / 2).min(REFILL_BLOCKS) {
            let refill = self.refill(cx.waker());
            // A wait or an error in reading ahead comes again when its block is the next one.
            if self.requested.len() == 0 {
                ready!(refill)?;
            }
        }
        let store = self.segments[0].space.store();
        let Poll::Ready(outcome) = self.requested.poll_pop(cx) else {
            store.shared.check_process()?;
            return Poll::Pending;
        };
        self.until_last_queued = self.until_last_queued.saturating_sub(1);
        let directory = &store.find_site()?.disk.directories[0].path;
        let lost = |why| Err(SpillError::from_io("read", directory, io::Error::other(why)));
        let result = self.hand_out(outcome.unwrap_or_else(lost));
        Poll::Ready(result.map(Some).inspect_err(|error| self.error = Some(error.clone())))
    }

    /// [`poll_next`](Self::poll_next) as a future. Dropping the future loses no block.
    pub async fn next_block(&mut self) -> Result<Option<Block>, SpillError> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn wants_more(&self) -> bool {
        let requested = self.requested.len();
        requested == 0 || (requested < self.window && self.until_last_queued > 0)
    }

    /// Requests blocks until the window is full or the stream ends.
    fn refill(&mut self, waker: &Waker) -> Poll<Result<(), SpillError>> {
        while self.wants_more() && self.ahead.0 < self.segments.len() {
            // Segments can be in different stores, so each one's requests are queued apart.
            let (segment, mut requests) = (self.ahead.0, Vec::new());
            self.segments[segment].space.store().shared.check_process()?;
            let result = self.request_from_segment(waker, &mut requests);
            if let Some(site) = self.segments[segment].space.store().site() {
                untracked(|| site.push(requests));
            }
            ready!(result)?;
        }
        Poll::Ready(Ok(()))
    }

    /// Adds to `requests` until the window is full or the segment at `ahead` ends.
    fn request_from_segment(
        &mut self,
        waker: &Waker,
        requests: &mut Vec<Request>,
    ) -> Poll<Result<(), SpillError>> {
        let Segment { space: writer, entries, .. } = &*self.segments[self.ahead.0];
        let faults = &writer.store().shared.faults;
        while self.wants_more()
            && let Some(entry) = entries.get(self.ahead.1)
        {
            ready!(writer.poll_written(entry, (self.requested.len() == 0).then_some(waker)))?;
            if entry.is_empty() {
                let stats = SpillStats { read_blocks: 1, ..SpillStats::default() };
                untracked(|| self.requested.push(0)(Ok((Block::default(), stats))));
            } else {
                let place =
                    writer.store().find_site()?.disk.find(entry.address, entry.disk_bytes())?;
                let block =
                    Block::try_with_capacity(entry.raw_bytes())?.with_layout(entry.layout());
                untracked(|| {
                    let on_end = self.requested.push(Block::footprint(block.capacity()));
                    let request = Request::new(Direction::Read, place, block, faults, on_end);
                    if let Some(request) = request.try_inline(faults) {
                        requests.push(request);
                        self.until_last_queued = self.requested.len();
                    }
                });
            }
            self.ahead.1 += 1;
        }
        if self.ahead.1 == entries.len() {
            self.ahead = (self.ahead.0 + 1, 0);
        }
        Poll::Ready(Ok(()))
    }

    fn hand_out(&mut self, outcome: Outcome) -> Result<Block, SpillError> {
        let ((mut block, stats), segment) = (outcome?, &mut self.segments[0]);
        let (entry, started) = (segment.entries[self.next_entry], Instant::now());
        entry.decode(segment.space.store(), segment.nonce(self.next_entry), &mut block)?;
        let (read_raw_bytes, decode_time) = (block.len() as u64, started.elapsed());
        self.requested.space.count_io(SpillStats { read_raw_bytes, decode_time, ..stats });

        self.next_entry += 1;
        if self.next_entry == segment.entries.len() {
            self.segments.pop_front();
            self.next_entry = 0;
            self.ahead.0 -= 1;
        } else if let Some(segment) = Arc::get_mut(segment) {
            segment.release_first(self.next_entry);
        }
        Ok(block)
    }
}

debug_fields!(SpillReader, |reader| remaining_blocks:
    reader.segments.iter().map(|segment| segment.entries.len()).sum::<usize>() - reader.next_entry
);
