//! Reading a stream back, in order, a window of blocks ahead.
//!
//! The polling thread allocates the buffers, so they are charged to its operator. It also decrypts
//! and decompresses each block, in a buffer that no other reader has, which leaves it in its cache.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use memweir_tracker::untracked;

use super::inbox::Inbox;
use super::index::{Entry, Segment};
use super::io::{Job, Purpose, Timing};
use super::{Block, SpillError, SpillSpace, SpillStats};

/// A longer step would leave the disk with too little to do.
const REFILL_BLOCKS: usize = 4;

/// Gives back the blocks of a [`SpillStream`](super::SpillStream) as they were appended.
///
/// It can be dropped at any time. Reads in flight keep their buffers until they end, which
/// [`SpillSpace::drain`] waits for.
pub struct SpillReader {
    /// Those with blocks still to hand out.
    segments: VecDeque<Arc<Segment>>,
    /// The block to hand out next, in the first segment.
    next_entry: usize,
    /// The block to request next, as positions in `segments` and in that segment.
    ahead: (usize, usize),
    /// Blocks requested and not yet handed out.
    requested: usize,
    window: usize,
    inbox: Arc<Inbox>,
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
            requested: 0,
            window: read_ahead.saturating_add(1),
            inbox: untracked(|| Arc::new(Inbox::new(space.clone()))),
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
        if self.window - self.requested >= (self.window / 2).min(REFILL_BLOCKS) {
            let refill = self.refill(cx.waker());
            // What stopped a read ahead is met again when its block is the next one.
            if self.requested == 0 {
                ready!(refill)?;
            }
        }
        let Poll::Ready(delivery) = self.inbox.poll_oldest(cx.waker()) else {
            self.segments[0].space.store().engine.check_process()?;
            return Poll::Pending;
        };
        let result = delivery.and_then(|(block, timing)| self.hand_out(block, timing));
        Poll::Ready(result.map(Some).inspect_err(|error| self.error = Some(error.clone())))
    }

    /// [`poll_next`](Self::poll_next) as a future. Dropping the future loses no block.
    ///
    /// # Errors
    ///
    /// As for [`poll_next`](Self::poll_next).
    pub async fn next_block(&mut self) -> Result<Option<Block>, SpillError> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    /// Requests blocks until the window is full or the stream ends.
    fn refill(&mut self, waker: &Waker) -> Poll<Result<(), SpillError>> {
        while self.requested < self.window
            && let Some(segment) = self.segments.get(self.ahead.0)
        {
            segment.space.store().engine.check_process()?;
            let mut jobs = Vec::new();
            let mut outcome = Poll::Ready(Ok(()));
            for entry in segment.entries[self.ahead.1..].iter().take(self.window - self.requested) {
                let waker = (self.requested == 0).then_some(waker);
                outcome = self.request(&segment.space, *entry, waker, &mut jobs);
                if !matches!(outcome, Poll::Ready(Ok(()))) {
                    break;
                }
                self.requested += 1;
                self.ahead.1 += 1;
            }
            if self.ahead.1 == segment.entries.len() {
                self.ahead = (self.ahead.0 + 1, 0);
            }
            untracked(|| segment.space.store().pool.queue.push(jobs));
            ready!(outcome)?;
        }
        Poll::Ready(Ok(()))
    }

    fn request(
        &self,
        writer: &SpillSpace,
        entry: Entry,
        waker: Option<&Waker>,
        jobs: &mut Vec<Job>,
    ) -> Poll<Result<(), SpillError>> {
        ready!(writer.poll_written(&entry, waker))?;
        if entry.raw_bytes() == 0 {
            self.inbox.deliver(self.inbox.expect(0), 0, Ok(Default::default()));
        } else {
            let store = writer.store();
            let place = store.disk.find(entry.address)?;
            let block = Block::try_with_capacity(entry.raw_bytes())?;
            let ticket = self.inbox.expect(Block::footprint(block.capacity()));
            let purpose = Purpose::Read { inbox: Arc::clone(&self.inbox), ticket };
            jobs.push(Job::new(purpose, entry, place, block, &store.engine.faults));
        }
        Poll::Ready(Ok(()))
    }

    fn hand_out(&mut self, mut block: Block, timing: Timing) -> Result<Block, SpillError> {
        let segment = &mut self.segments[0];
        let entry = segment.entries[self.next_entry];
        let started = Instant::now();
        decode(segment, self.next_entry, &mut block)?;
        self.inbox.space.record(SpillStats {
            read_blocks: 1,
            read_bytes: entry.disk_bytes() as u64,
            read_raw_bytes: entry.raw_bytes() as u64,
            read_time: timing.transfer,
            queue_time: timing.queued,
            decode_time: started.elapsed(),
            ..SpillStats::default()
        });

        self.requested -= 1;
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

/// Turns what was read for the entry at `position` into the block that was appended.
fn decode(segment: &Segment, position: usize, block: &mut Block) -> Result<(), SpillError> {
    let (store, entry) = (segment.space.store(), &segment.entries[position]);
    if entry.raw_bytes() == 0 {
        return Ok(());
    }
    (store.cipher.open(segment.nonce(position), block, entry.tag))
        .map_err(|problem| store.disk.corrupt(entry.address, problem))?;
    block.truncate(entry.stored_bytes());
    if block.len() < entry.raw_bytes()
        && !store.engine.codec.decompress(block, entry.raw_bytes())?
    {
        return Err(store.disk.corrupt(entry.address, "does not decompress"));
    }
    Ok(())
}

impl Drop for SpillReader {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

impl fmt::Debug for SpillReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocks: usize = self.segments.iter().map(|segment| segment.entries.len()).sum();
        f.debug_struct("SpillReader")
            .field("remaining_blocks", &(blocks - self.next_entry))
            .finish_non_exhaustive()
    }
}
