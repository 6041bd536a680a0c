//! One operator's writes: which are in flight, who waits for them, and how they ended.
//!
//! Only a block in flight has any state here. Once it is written, its entry in a stream's index is
//! all that is left. So a failed write cannot be noted for one block, and fails the whole space.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use memweir_tracker::{Lock, untracked};

use super::entry::Entry;
use super::file_stats::FileStats;
use crate::storage::disk::Address;
use crate::storage::encoding::{Nonce, Payoff};
use crate::storage::io::{Direction, Outcome, Request};
use crate::storage::store::Store;
use crate::storage::thread::contain_panic;
use crate::storage::{Block, SpillError, SpillQuota, SpillStats};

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
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// The blocks being written, and whether each one's stream is gone. Such a block is released
    /// when its write ends: any sooner, the write could land on a newer block.
    writing: HashMap<Address, bool>,
    waiters: Vec<(Until, Waker)>,
    error: Option<SpillError>,
    stats: SpillStats,
    files: FileStats,
    payoff: Payoff,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    InFlightAtMost(usize),
    Written(Address),
}

impl SpillQuota {
    /// A new space for one operator, whose blocks count against this quota.
    pub fn space(&self) -> SpillSpace {
        let inner =
            Inner { quota: self.clone(), in_flight_bytes: 0.into(), state: Lock::default() };
        SpillSpace(untracked(|| Arc::new(inner)))
    }
}

impl SpillSpace {
    /// The memory of blocks that were appended and are not yet written, and of reads that a
    /// dropped reader left in flight. It is freed without further calls.
    pub fn in_flight_bytes(&self) -> usize {
        self.0.in_flight_bytes.load(Ordering::Acquire)
    }

    /// Whether there is a directory to write to.
    pub fn has_directory(&self) -> bool {
        self.0.quota.store().site().is_some()
    }

    /// Ready once [`in_flight_bytes`](Self::in_flight_bytes) is at most `max_in_flight_bytes`.
    /// With zero, everything is written and its memory freed. Several tasks may wait at once.
    ///
    /// # Errors
    ///
    /// The space's first error, given only once the bound holds, so the memory is free either way.
    pub fn poll_drain(
        &self,
        cx: &mut Context<'_>,
        max_in_flight_bytes: usize,
    ) -> Poll<Result<(), SpillError>> {
        self.poll_until(Until::InFlightAtMost(max_in_flight_bytes), Some(cx.waker()))
    }

    /// [`poll_drain`](Self::poll_drain) as a future, with the same errors.
    pub async fn drain(&self, max_in_flight_bytes: usize) -> Result<(), SpillError> {
        poll_fn(|cx| self.poll_drain(cx, max_in_flight_bytes)).await
    }

    /// What has been written and read through this space so far.
    pub fn stats(&self) -> SpillStats {
        let state = self.0.state.lock();
        state.files.added_to(state.stats)
    }

    pub(super) fn store(&self) -> &Store {
        self.0.quota.store()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn count_io(&self, stats: SpillStats) {
        self.0.quota.count_io(&stats);
        self.0.state.lock().stats += stats;
    }

    /// Encodes `block`, finds it a place, and writes it to the page cache or queues it.
    pub(super) fn write(&self, mut block: Block, nonce: Nonce) -> Result<Entry, SpillError> {
        let store = self.store();
        store.shared.check_process()?;
        // An append that fails after encrypting fails the space. So a retry, which has the same
        // nonce, stops here before it can encrypt.
        self.0.state.lock().check()?;
        let site = store.find_site();
        let site = site.inspect_err(|error| self.0.state.lock().error = Some(error.clone()))?;
        if block.is_empty() {
            self.0.state.lock().stats.written_blocks += 1;
            return Ok(Entry::default());
        }

        // Encoding here spreads the work over the queries' threads, while the block is in cache.
        let raw_bytes = block.len();
        let pays =
            || self.0.state.lock().payoff.compresses(raw_bytes, || site.disk.nanos_per_byte());
        let (compresses, started) = (store.shared.codec.accepts(raw_bytes, pays), Instant::now());
        let mut entry = Entry::encode(store, nonce, &mut block, compresses)?;
        let encode_time = started.elapsed();

        untracked(|| {
            let mut state = self.0.state.lock();
            state.check()?;
            let (address, place) = (self.0.quota.acquire(entry.disk_bytes()))
                .inspect_err(|error| state.error = Some(error.clone()))?;
            entry.address = address;
            state.files.add(site.disk.split(address).0, entry.disk_bytes(), &place.file);
            state.writing.insert(address, false);
            state.stats.encode_time += encode_time;
            if compresses {
                state.payoff.note_block(raw_bytes, block.len(), encode_time);
            }
            drop(state);

            let (space, memory_bytes) = (self.clone(), Block::footprint(block.capacity()));
            self.begin_in_flight(memory_bytes);
            let on_end = move |outcome| space.end_write(entry, memory_bytes, outcome);
            let faults = &store.shared.faults;
            site.push(
                Request::new(Direction::Write, place, block, faults, on_end).try_inline(faults),
            );
            Ok(entry)
        })
    }

    fn end_write(&self, entry: Entry, memory_bytes: usize, outcome: Outcome) {
        // Frees the block before anyone wakes, as `end_in_flight` does.
        let result = untracked(move || outcome.map(|(_block, stats)| stats));
        let mut state = self.0.state.lock();
        match result {
            Ok(stats) => {
                self.0.quota.count_io(&stats);
                state.stats += SpillStats { written_raw_bytes: entry.raw_bytes() as u64, ..stats };
            }
            Err(error) => _ = state.error.get_or_insert(error),
        }
        if state.writing.remove(&entry.address) == Some(true) {
            self.0.quota.release([(entry.address, entry.disk_bytes())]);
        }
        self.lower_in_flight(state, memory_bytes);
    }

    pub(super) fn begin_in_flight(&self, memory_bytes: usize) {
        self.0.in_flight_bytes.fetch_add(memory_bytes, Ordering::Relaxed);
    }

    /// Frees the block of a read whose reader is gone.
    pub(super) fn end_in_flight(&self, unwanted: Outcome, memory_bytes: usize) {
        // Leaving a scope flushes this thread's batch of frees, so limits see this one.
        untracked(|| drop(unwanted));
        self.lower_in_flight(self.0.state.lock(), memory_bytes);
    }

    fn lower_in_flight(&self, mut state: MutexGuard<'_, State>, bytes: usize) {
        let left_bytes = self.0.in_flight_bytes.fetch_sub(bytes, Ordering::Release) - bytes;
        let State { waiters, writing, .. } = &mut *state;
        let ready: Vec<_> =
            waiters.extract_if(.., |(until, _)| until.holds(left_bytes, writing)).collect();
        drop(state);
        ready.into_iter().for_each(|(_, waker)| contain_panic(|| waker.wake()));
    }

    /// Ready once the block can be read. Without a waker, nobody is woken when it can.
    pub(super) fn poll_written(
        &self,
        entry: &Entry,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), SpillError>> {
        if entry.is_empty() {
            return Poll::Ready(self.0.state.lock().check());
        }
        self.poll_until(Until::Written(entry.address), waker)
    }

    fn poll_until(&self, until: Until, waker: Option<&Waker>) -> Poll<Result<(), SpillError>> {
        let mut state = self.0.state.lock();
        if until.holds(self.in_flight_bytes(), &state.writing) {
            return Poll::Ready(state.check());
        }
        self.store().shared.check_process()?;
        if let Some(waker) = waker
            && !state.waiters.iter().any(|(u, w)| *u == until && w.will_wake(waker))
        {
            untracked(|| state.waiters.push((until, waker.clone())));
        }
        if waker.is_some() {
            state.payoff.note_wait();
        }
        drop(state);
        self.store().find_site()?.hurry();
        Poll::Pending
    }

    /// Gives back the file space of blocks written through this space, as soon as that is safe.
    pub(super) fn release(&self, entries: &[Entry]) {
        let Some(site) = self.store().site() else { return };
        let mut state = self.0.state.lock();
        let written = entries.iter().filter(|entry| !entry.is_empty()).filter(|entry| {
            state.files.remove(site.disk.split(entry.address).0, entry.disk_bytes());
            state.writing.get_mut(&entry.address).map(|is_gone| *is_gone = true).is_none()
        });
        self.0.quota.release(written.map(|entry| (entry.address, entry.disk_bytes())));
    }
}

impl State {
    fn check(&self) -> Result<(), SpillError> {
        self.error.clone().map_or(Ok(()), Err)
    }
}

impl Until {
    fn holds(self, in_flight_bytes: usize, writing: &HashMap<Address, bool>) -> bool {
        match self {
            Self::InFlightAtMost(bytes) => in_flight_bytes <= bytes,
            Self::Written(address) => !writing.contains_key(&address),
        }
    }
}

debug_fields!(SpillSpace, |space| in_flight_bytes: space.in_flight_bytes());
