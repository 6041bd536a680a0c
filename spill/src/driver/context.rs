//! What one instance of an operator has from its driver: trackers, spill space and ways to wait.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll};
use std::time::Instant;

use memweir_tracker::{
    Lock, MemTracker, MemoryError, OperatorProfile, Profiled, Reservation, Stage,
};

use super::counters::Counters;
use super::scratch::Scratch;
use crate::error::Error;
use crate::latch::Latch;
use crate::storage::{SpillQuota, SpillSpace};

/// An operator that reserves this often in one call is made to return to its driver.
const RESERVATIONS_PER_CALL: u32 = 16;

/// A kind of work that the profile times apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Copying records to their partitions.
    Partition,
    /// Turning batches into records.
    Serialise,
    /// Sorting and merging runs.
    Sort,
    /// Rebuilding state, or batches, from records.
    Recover,
}

/// The handle of one instance of an operator.
///
/// Wait for memory and for other drivers through it. The scheduler can then tell a task that is
/// stuck from one that waits for a disk, and the driver serves revocations meanwhile.
#[derive(Clone, Debug)]
pub struct OperatorContext(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    instance: MemTracker,
    tracker: MemTracker,
    workspace: MemTracker,
    space: Option<SpillSpace>,
    forces_spill: bool,
    counters: Counters,
    call: CallState,
    scratch: Lock<Scratch>,
}

/// What passes between the driver and the operator's current call. The driver's own future reads
/// and writes all of it, so it needs no ordering.
#[derive(Debug, Default)]
struct CallState {
    /// The last `Pending` was a wait that only this task's other drivers, or memory, can end.
    parked: AtomicBool,
    /// The last `Pending` was a wait for memory, which does not park if the request is optional.
    waits_for_memory: AtomicBool,
    /// The sum of its [`Freeing`] guards.
    freeing_bytes: AtomicUsize,
    revoking: AtomicBool,
    wants_revocation: AtomicBool,
    reservations: AtomicU32,
}

/// Reports memory as about to be freed, until it is dropped. See [`OperatorContext::freeing`].
#[derive(Debug)]
#[must_use = "the bytes count only while this lives"]
pub struct Freeing<'a> {
    total_bytes: &'a AtomicUsize,
    bytes: usize,
}

impl Drop for Freeing<'_> {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl OperatorContext {
    /// One more instance of `stage`. [`Driver::add`](crate::Driver::add) makes one for each operator.
    pub fn new(stage: &Stage) -> Self {
        Self::in_driver(stage, false)
    }

    pub(super) fn in_driver(stage: &Stage, forces_spill: bool) -> Self {
        stage.add_instance(|instance| {
            let space = stage.spill_quota().map(SpillQuota::space);
            let (tracker, workspace) = (instance.tracker("state"), instance.tracker("workspace"));
            let (counters, call) = (Counters::new(), CallState::default());
            Self(Arc::new(Inner {
                instance,
                tracker,
                workspace,
                space,
                forces_spill,
                counters,
                call,
                scratch: Lock::default(),
            }))
        })
    }

    /// The tracker that the operator's calls run in, which holds its minimum.
    pub fn tracker(&self) -> &MemTracker {
        &self.0.tracker
    }

    /// The tracker that revocations and the toolkit's buffers run in, which holds its workspace.
    pub fn workspace(&self) -> &MemTracker {
        &self.0.workspace
    }

    /// Says that a spill allocates `ratio` bytes for each byte in the operator's [tracker](Self::tracker).
    ///
    /// The workspace then grows by that much ahead of the state: in [`reserve`](Self::reserve), and
    /// before each of the driver's calls. Set it back to zero once nothing more will be spilled.
    pub fn set_scratch_ratio(&self, ratio: f64) {
        self.scratch().ratio = ratio;
    }

    pub(super) fn scratch(&self) -> MutexGuard<'_, Scratch> {
        self.0.scratch.lock()
    }

    /// What the workspace must grow by before the state grows by `bytes`.
    pub(super) fn missing_scratch_bytes(&self, bytes: usize) -> usize {
        self.scratch().fit(|| self.tracker().used_bytes().saturating_add(bytes))
    }

    /// The parent of both trackers. Its own allocations use neither the minimum nor the workspace.
    pub(crate) fn instance(&self) -> &MemTracker {
        &self.0.instance
    }

    /// A further tracker of this instance, which uses neither its minimum nor its workspace.
    pub fn side_tracker(&self, label: &str) -> MemTracker {
        self.0.instance.tracker(label)
    }

    /// Where its streams are written.
    pub fn space(&self) -> Result<&SpillSpace, Error> {
        self.0.space.as_ref().ok_or(Error::SpillDisabled)
    }

    /// Whether its task may spill.
    pub fn spill_enabled(&self) -> bool {
        self.0.space.is_some() && self.0.tracker.spill_enabled()
    }

    /// Whether a spill that it could do without is safe. With no directory, it would fail the task.
    pub fn may_spill_early(&self) -> bool {
        self.spill_enabled() && !self.lacks_directory()
    }

    pub(super) fn lacks_directory(&self) -> bool {
        self.0.space.as_ref().is_some_and(|space| !space.has_directory())
    }

    /// Whether its driver revokes it after every input batch.
    pub fn forces_spill(&self) -> bool {
        self.0.forces_spill
    }

    /// Reports `bytes` that the operator has taken out of its revocable state to write them to disk.
    /// The scheduler waits for them, and does not revoke or cancel others in their place.
    ///
    /// Take the guard before the next `await`, and drop it once the memory is free or revocable
    /// again. The bytes do not count while the operator waits for memory, another driver or its
    /// consumer, so it never waits for itself.
    pub fn freeing(&self, bytes: usize) -> Freeing<'_> {
        let total_bytes = &self.0.call.freeing_bytes;
        total_bytes.fetch_add(bytes, Relaxed);
        Freeing { total_bytes, bytes }
    }

    /// Waits until at most `in_flight_bytes` of its blocks are still being written. The rest count
    /// as [`freeing`](Self::freeing) meanwhile.
    pub async fn drain(&self, in_flight_bytes: usize) -> Result<(), Error> {
        let Some(space) = &self.0.space else { return Ok(()) };
        let _freeing = self.freeing(space.in_flight_bytes().saturating_sub(in_flight_bytes));
        Ok(space.drain(in_flight_bytes).await?)
    }

    /// Reserves what `estimate` says, waiting if it has to.
    ///
    /// A revocation during the wait can change the operator's state, so `estimate` is asked again
    /// whenever the wait is polled. If it is more than a whole limit, the operator is revoked once
    /// before that is an error. A revocation itself must not wait here.
    pub async fn reserve(&self, mut estimate: impl FnMut() -> usize) -> Result<Reservation, Error> {
        loop {
            let room = self.reserve_in(self.tracker(), &mut estimate).await?;
            if self.missing_scratch_bytes(room.bytes()) == 0 {
                return Ok(room);
            }
            // A revocation during either wait changes both sizes, so the two are checked together.
            drop(room);
            let hold = |bytes| self.parked_on(self.workspace().hold_minimum(bytes));
            let hold =
                self.wait_for_memory(|| self.missing_scratch_bytes(estimate()), hold).await?;
            self.scratch().add(hold);
        }
    }

    /// [`reserve`](Self::reserve) in another of the instance's trackers.
    pub async fn reserve_in(
        &self,
        tracker: &MemTracker,
        estimate: impl FnMut() -> usize,
    ) -> Result<Reservation, Error> {
        self.wait_for_memory(estimate, |bytes| self.parked_on(tracker.reserve(bytes))).await
    }

    /// Reserves memory that the operator could do without by spilling, or gives `None`.
    ///
    /// In a task that may not spill, or has no directory for it, it is [`reserve`](Self::reserve).
    pub async fn reserve_or_spill(
        &self,
        estimate: impl FnMut() -> usize,
    ) -> Result<Option<Reservation>, Error> {
        self.reserve_or_spill_in(self.tracker(), estimate).await
    }

    /// [`reserve_or_spill`](Self::reserve_or_spill) in another of the instance's trackers.
    pub async fn reserve_or_spill_in(
        &self,
        tracker: &MemTracker,
        estimate: impl FnMut() -> usize,
    ) -> Result<Option<Reservation>, Error> {
        if !self.may_spill_early() {
            return self.reserve_in(tracker, estimate).await.map(Some);
        }
        self.wait_for_memory(estimate, |bytes| tracker.reserve_optional(bytes)).await
    }

    async fn wait_for_memory<T, F: Future<Output = Result<T, MemoryError>>>(
        &self,
        mut estimate: impl FnMut() -> usize,
        reserve: impl Fn(usize) -> F,
    ) -> Result<T, Error> {
        self.yield_if_due().await;
        let (mut asked, mut was_revoked) = (None, false);
        let mut wait = pin!(None);
        poll_fn(|cx| {
            let bytes = estimate();
            if asked.replace(bytes) != Some(bytes) {
                wait.set(Some(reserve(bytes)));
            }
            let poll = wait.as_mut().as_pin_mut().map_or(Poll::Pending, |wait| wait.poll(cx));
            self.0.call.waits_for_memory.store(poll.is_pending(), Relaxed);
            match poll {
                Poll::Ready(Err(MemoryError::LimitExceeded(_)))
                    if !was_revoked && self.request_revocation(cx) =>
                {
                    (asked, was_revoked) = (None, true);
                    Poll::Pending
                }
                poll => poll.map_err(Error::Memory),
            }
        })
        .await
    }

    /// Has the driver revoke this operator on its next turn, and says whether it may.
    ///
    /// The scheduler refuses a request above a whole limit without revoking anything, though the
    /// request may be that large only because of the state that it would grow.
    pub(super) fn request_revocation(&self, cx: &Context<'_>) -> bool {
        let may_spill = self.tracker().spill_enabled();
        if may_spill {
            self.0.call.wants_revocation.store(true, Relaxed);
            cx.waker().wake_by_ref();
        }
        may_spill
    }

    pub(super) fn take_revocation_request(&self) -> bool {
        self.0.call.wants_revocation.swap(false, Relaxed)
    }

    #[inline]
    pub(super) fn wants_revocation(&self) -> bool {
        self.0.call.wants_revocation.load(Relaxed)
    }

    pub(crate) fn is_revoking(&self) -> bool {
        self.0.call.revoking.load(Relaxed)
    }

    /// Reserves for the toolkit's buffers. A revocation must not wait for the memory that it is
    /// freeing, so there it relies on the workspace alone.
    pub(crate) async fn reserve_workspace(
        &self,
        bytes: usize,
    ) -> Result<Option<Reservation>, Error> {
        if self.is_revoking() {
            return Ok(None);
        }
        self.reserve_in(self.workspace(), || bytes).await.map(Some)
    }

    /// Waits for the other drivers of the task that hold guards of `latch`.
    pub async fn wait_for(&self, latch: &Latch) {
        poll_fn(|cx| self.poll_latch(latch, cx)).await;
    }

    /// [`wait_for`](Self::wait_for) for an operator that is not written as a future.
    pub fn poll_latch(&self, latch: &Latch, cx: &mut Context<'_>) -> Poll<()> {
        self.park_if_pending(latch.poll_open(cx))
    }

    /// Waits for something that only another driver of the task can bring about.
    pub async fn parked_on<F: Future + Unpin>(&self, mut wait: F) -> F::Output {
        poll_fn(|cx| self.park_if_pending(Pin::new(&mut wait).poll(cx))).await
    }

    fn park_if_pending<T>(&self, poll: Poll<T>) -> Poll<T> {
        self.0.call.parked.store(poll.is_pending(), Relaxed);
        poll
    }

    /// Returns to the driver now and then, so that a long loop can be revoked.
    async fn yield_if_due(&self) {
        let mut is_due = self.0.call.reservations.fetch_add(1, Relaxed) >= RESERVATIONS_PER_CALL;
        poll_fn(|cx| {
            if !std::mem::take(&mut is_due) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    /// Runs `work`, and adds its time to the profile under `phase`.
    pub fn timed<R>(&self, phase: Phase, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = work();
        self.count(|counts| match phase {
            Phase::Partition => counts.partition_time += start.elapsed(),
            Phase::Serialise => counts.serialise_time += start.elapsed(),
            Phase::Sort => counts.sort_time += start.elapsed(),
            Phase::Recover => counts.recover_time += start.elapsed(),
        });
        result
    }

    /// Adds to the profile's output rows, for an operator that no driver runs.
    pub fn count_output(&self, rows: usize) {
        self.count(|counts| counts.output_rows += rows as u64);
    }

    pub(crate) fn count(&self, add: impl FnOnce(&mut OperatorProfile)) {
        self.0.counters.count(add);
    }

    pub(crate) fn note_depth(&self, depth: u32) {
        self.count(|counts| counts.recursion_depth = counts.recursion_depth.max(depth));
    }

    /// Makes one call of the operator in its tracker, or for a revocation in its workspace.
    pub(super) fn call<R>(&self, is_revocation: bool, call: impl FnOnce() -> R) -> R {
        self.0.call.parked.store(false, Relaxed);
        self.0.call.waits_for_memory.store(false, Relaxed);
        self.0.call.revoking.store(is_revocation, Relaxed);
        self.0.call.reservations.store(0, Relaxed);
        if is_revocation { self.workspace() } else { self.tracker() }.in_scope(call)
    }

    /// Counts a call, which has taken the time since `clock`, and moves `clock` on.
    pub(super) fn count_call(&self, clock: &mut Instant, input_rows: usize, output_rows: usize) {
        let start = std::mem::replace(clock, Instant::now());
        self.count(|counts| {
            counts.busy_time += *clock - start;
            counts.input_rows += input_rows as u64;
            counts.output_rows += output_rows as u64;
        });
    }

    pub(super) fn is_parked(&self) -> bool {
        self.0.call.parked.load(Relaxed)
    }

    /// After a call that returned `Pending`: what the operator will free with nobody's help.
    pub(super) fn freeing_bytes(&self) -> usize {
        let CallState { waits_for_memory, freeing_bytes, .. } = &self.0.call;
        let is_stalled = self.is_parked() || waits_for_memory.load(Relaxed);
        if is_stalled { 0 } else { freeing_bytes.load(Relaxed) }
    }
}

impl Profiled for OperatorContext {
    fn add_to(&self, profile: &mut OperatorProfile) {
        self.0.counters.add_to(profile);
        profile.spill += self.0.space.as_ref().map(SpillSpace::stats).unwrap_or_default();
    }

    fn has_ended(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}
