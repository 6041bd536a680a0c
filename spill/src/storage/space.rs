//! One operator's writes: which are in flight, who waits for them, and how they ended.
//!
//! Only a block in flight has any state here. Once it is written, its entry in a stream's index is
//! all that is left. The price is that a failure cannot be pinned on one block, so it fails the
//! whole space.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use memweir_tracker::untracked;
use parking_lot::MutexGuard;

use super::cipher::Nonce;
use super::disk::Address;
use super::holdings::Holdings;
use super::index::Entry;
use super::io::{self, Job, Purpose, Timing};
use super::store::Store;
use super::{Block, SpillError, SpillQuota, SpillStats};
use crate::lock::Mutex;

/// One operator's way into spill storage: its back-pressure, first error and counters. Clones
/// share them.
///
/// After an append or a write fails, some stream lacks a block. From then on, every append and
/// drain on this space, and every read of what it wrote, gives that first error.
#[derive(Clone)]
pub struct SpillSpace(Arc<Inner>);

struct Inner {
    quota: SpillQuota,
    /// Lowered only under the lock, so no waiter misses a change. It is lowered with `Release`
    /// and read with `Acquire`, so whoever sees it fall also sees the memory credited.
    in_flight_bytes: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    writing: HashMap<Address, Fate>,
    waiters: Vec<(Until, Waker)>,
    error: Option<SpillError>,
    stats: SpillStats,
    holdings: Holdings,
}

/// What becomes of a block's file space when its write ends.
#[derive(PartialEq)]
enum Fate {
    Keep,
    /// Its stream is gone. Reusing the space any sooner would let this write land on a newer one.
    Release,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    InFlightAtMost(usize),
    Written(Address),
}

impl SpillSpace {
    pub(super) fn new(quota: SpillQuota) -> Self {
        let inner = Inner { quota, in_flight_bytes: 0.into(), state: Mutex::default() };
        Self(untracked(|| Arc::new(inner)))
    }

    /// The memory of blocks that were appended and are not yet written, and of reads that a
    /// dropped reader left in flight. It is freed without further calls.
    pub fn in_flight_bytes(&self) -> usize {
        self.0.in_flight_bytes.load(Ordering::Acquire)
    }

    /// Ready once [`in_flight_bytes`](Self::in_flight_bytes) is at most `max_in_flight_bytes`.
    /// With zero, everything is written and its memory freed. Several tasks may wait at once.
    ///
    /// # Errors
    ///
    /// The space's first error. It too waits for the bound, so the memory is free either way.
    pub fn poll_drain(
        &self,
        cx: &mut Context<'_>,
        max_in_flight_bytes: usize,
    ) -> Poll<Result<(), SpillError>> {
        self.poll_until(Until::InFlightAtMost(max_in_flight_bytes), Some(cx.waker()))
    }

    /// [`poll_drain`](Self::poll_drain) as a future.
    ///
    /// # Errors
    ///
    /// The space's first error.
    pub async fn drain(&self, max_in_flight_bytes: usize) -> Result<(), SpillError> {
        poll_fn(|cx| self.poll_drain(cx, max_in_flight_bytes)).await
    }

    /// What has been written and read through this space so far.
    pub fn stats(&self) -> SpillStats {
        let state = self.0.state.lock();
        state.holdings.added_to(state.stats)
    }

    pub(super) fn store(&self) -> &Store {
        self.0.quota.store()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn record(&self, stats: SpillStats) {
        self.0.quota.record(&stats);
        self.0.state.lock().stats += stats;
    }

    /// Encodes `block`, finds it a place and queues its write.
    pub(super) fn write(&self, mut block: Block, nonce: Nonce) -> Result<Entry, SpillError> {
        let (store, raw_bytes) = (self.store(), block.len());
        store.engine.check_process()?;
        // An append that fails after it has used its nonce fails the space. So a retry, which
        // comes with the same nonce, ends here.
        self.0.state.lock().check()?;
        if raw_bytes == 0 {
            self.0.state.lock().stats.written_blocks += 1;
            return Ok(Entry::default());
        }

        // Encoding here spreads the work over the queries' threads, while the block is in cache.
        let started = Instant::now();
        store.engine.codec.compress(&mut block);
        let mut entry = Entry::new(raw_bytes, block.len())?;
        block.pad_to_page();
        entry.tag = store.cipher.seal(nonce, &mut block)?;
        let encode_time = started.elapsed();

        untracked(|| {
            let mut state = self.0.state.lock();
            state.check()?;
            let (address, place) = (self.0.quota.acquire(entry.disk_bytes() as u64))
                .inspect_err(|error| state.error = Some(error.clone()))?;
            entry.address = address;
            state.holdings.add(&store.disk, &entry, &place.file);
            state.writing.insert(address, Fate::Keep);
            state.stats.encode_time += encode_time;
            drop(state);

            self.add_in_flight(Block::footprint(block.capacity()));
            let purpose = Purpose::Write { space: self.clone() };
            store.pool.queue.push([Job::new(purpose, entry, place, block, &store.engine.faults)]);
            Ok(entry)
        })
    }

    /// Called by an I/O thread, which has already freed the block's `memory_bytes`.
    pub(super) fn finish_write(
        &self,
        entry: Entry,
        memory_bytes: usize,
        result: Result<Timing, SpillError>,
    ) {
        let mut state = self.0.state.lock();
        match result {
            Ok(timing) => {
                let stats = SpillStats {
                    written_blocks: 1,
                    written_bytes: entry.disk_bytes() as u64,
                    written_raw_bytes: entry.raw_bytes() as u64,
                    write_time: timing.transfer,
                    queue_time: timing.queued,
                    ..SpillStats::default()
                };
                self.0.quota.record(&stats);
                state.stats += stats;
            }
            Err(error) => drop(state.error.get_or_insert(error)),
        }
        if state.writing.remove(&entry.address) == Some(Fate::Release) {
            self.0.quota.release([(entry.address, entry.disk_bytes() as u64)].into_iter());
        }
        self.lower_in_flight(state, memory_bytes);
    }

    pub(super) fn add_in_flight(&self, bytes: usize) {
        self.0.in_flight_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(super) fn remove_in_flight(&self, bytes: usize) {
        self.lower_in_flight(self.0.state.lock(), bytes);
    }

    fn lower_in_flight(&self, mut state: MutexGuard<'_, State>, bytes: usize) {
        let left_bytes = self.0.in_flight_bytes.fetch_sub(bytes, Ordering::Release) - bytes;
        let State { waiters, writing, .. } = &mut *state;
        let ready: Vec<_> =
            waiters.extract_if(.., |(until, _)| until.holds(left_bytes, writing)).collect();
        drop(state);
        for (_, waker) in ready {
            io::wake(waker);
        }
    }

    /// Ready once the block can be read. Without a waker it only looks.
    pub(super) fn poll_written(
        &self,
        entry: &Entry,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), SpillError>> {
        if entry.raw_bytes() == 0 {
            return Poll::Ready(self.0.state.lock().check());
        }
        self.poll_until(Until::Written(entry.address), waker)
    }

    fn poll_until(&self, until: Until, waker: Option<&Waker>) -> Poll<Result<(), SpillError>> {
        let mut state = self.0.state.lock();
        if until.holds(self.in_flight_bytes(), &state.writing) {
            return Poll::Ready(state.check());
        }
        self.store().engine.check_process()?;
        if let Some(waker) = waker
            && !state.waiters.iter().any(|(u, w)| *u == until && w.will_wake(waker))
        {
            untracked(|| state.waiters.push((until, waker.clone())));
        }
        drop(state);
        self.store().pool.queue.hurry();
        Poll::Pending
    }

    /// Gives back the file space of blocks written through this space, as soon as that is safe.
    pub(super) fn release(&self, entries: &[Entry]) {
        let mut state = self.0.state.lock();
        state.holdings.remove(&self.store().disk, entries);
        let written = entries.iter().filter(|entry| entry.raw_bytes() > 0).filter(|entry| {
            state.writing.get_mut(&entry.address).map(|fate| *fate = Fate::Release).is_none()
        });
        self.0.quota.release(written.map(|entry| (entry.address, entry.disk_bytes() as u64)));
    }
}

impl State {
    fn check(&self) -> Result<(), SpillError> {
        self.error.clone().map_or(Ok(()), Err)
    }
}

impl Until {
    fn holds(self, in_flight_bytes: usize, writing: &HashMap<Address, Fate>) -> bool {
        match self {
            Self::InFlightAtMost(bytes) => in_flight_bytes <= bytes,
            Self::Written(address) => !writing.contains_key(&address),
        }
    }
}

impl fmt::Debug for SpillSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillSpace")
            .field("in_flight_bytes", &self.in_flight_bytes())
            .finish_non_exhaustive()
    }
}
