//! The state of one task, shared by its handles and the arbiter.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::account::{AccountPin, UNLIMITED, batch_bytes_for};
use crate::arbiter::Audience;
use crate::effects::{Effects, Event};
use crate::error::{CancelReason, Cancellation, LimitReport, MemoryError};
use crate::group::Group;
use crate::history::TaskRecord;
use crate::manager::Shared;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU64, AtomicUsize};
use crate::tracker::Node;
use crate::worker::WorkerState;

/// What a task is for. It decides what the collector may do to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    /// Paused first, and may be cancelled.
    Query,
    /// Asked to flush first, stopped by a Full GC, and may be cancelled.
    Load,
    /// Never paused, and never cancelled for another task's sake.
    Compaction,
    /// A long-lived object such as a cache. Never paused, cancelled for memory or waited for.
    Global,
}

impl TaskKind {
    /// Every kind, in the order that snapshots list them.
    pub const ALL: [Self; 4] = [Self::Query, Self::Load, Self::Compaction, Self::Global];

    pub(crate) fn is_expendable(self) -> bool {
        matches!(self, Self::Query | Self::Load)
    }
}

impl fmt::Display for TaskKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What a task is doing about memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskState {
    /// Waiting to start, for a slot in its group or for its minimum.
    Queued,
    /// Not waiting for memory.
    Running,
    /// Waiting for a reservation.
    Paused,
    /// Giving memory back on request, or has written to disk in the last second.
    Spilling,
    /// Cancelled, and not ended yet.
    Cancelled,
}

pub(crate) struct Task {
    pub(crate) manager: Arc<Shared>,
    /// Rises with age: a lower id is an older task.
    pub(crate) id: u64,
    pub(crate) kind: TaskKind,
    pub(crate) label: Arc<str>,
    pub(crate) account: Arc<AccountPin>,
    pub(crate) group: Option<Arc<Group>>,
    pub(crate) slots: usize,
    pub(crate) spill: bool,
    pub(crate) overcommit: bool,
    pub(crate) submitted_at: Instant,
    pub(crate) timeout: Option<Duration>,
    /// The limit as it was set. An overcommitting task's account has none.
    pub(crate) limit_bytes: AtomicUsize,
    pub(crate) paused_nanos: AtomicU64,
    pub(crate) record: TaskRecord,
    pub(crate) cancellation: Mutex<Option<Cancelled>>,
    pub(crate) trackers: Mutex<Vec<Weak<Node>>>,
    pub(crate) workers: Mutex<Vec<Weak<WorkerState>>>,
}

/// A task's first cancellation, as each [`Audience`] gets it.
pub(crate) struct Cancelled {
    for_task: MemoryError,
    for_host: MemoryError,
    at: Instant,
}

impl Task {
    pub(crate) fn set_limit(&self, limit_bytes: usize) {
        let limit_bytes = limit_bytes.min(UNLIMITED);
        self.limit_bytes.store(limit_bytes, Relaxed);
        if !self.overcommit && limit_bytes < UNLIMITED {
            self.account.limit_bytes.store(limit_bytes, Relaxed);
            self.account.pressure_bytes.store(crate::arbiter::pressure_bytes(limit_bytes), Relaxed);
        } else {
            self.account.limit_bytes.store(UNLIMITED, Relaxed);
            self.account.pressure_bytes.store(UNLIMITED, Relaxed);
        }
        self.resize_batch();
    }

    /// Fits the batch size to the tightest limit above the task.
    pub(crate) fn resize_batch(&self) {
        let group_bytes = self.group.as_ref().map_or(UNLIMITED, |group| group.account.limit());
        let tightest =
            self.limit_bytes.load(Relaxed).min(group_bytes).min(self.manager.limit_bytes());
        self.account.batch_bytes.store(batch_bytes_for(tightest) as u32, Relaxed);
    }

    /// The id of its group's account.
    pub(crate) fn group_id(&self) -> Option<u32> {
        self.group.as_ref().map(|group| group.account.id())
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        Some(self.limit_bytes.load(Relaxed)).filter(|&bytes| bytes < UNLIMITED)
    }

    pub(crate) fn overcommit_bytes(&self) -> usize {
        self.account.flushed_bytes().saturating_sub(self.limit_bytes.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.account.cancelled.load(SeqCst)
    }

    #[inline]
    pub(crate) fn check_cancelled(&self) -> Result<(), MemoryError> {
        if !self.is_cancelled() {
            return Ok(());
        }
        self.cancellation.lock().as_ref().map_or(Ok(()), |found| Err(found.for_task.clone()))
    }

    pub(crate) fn cancelled_at(&self) -> Option<Instant> {
        self.is_cancelled().then(|| self.cancellation.lock().as_ref().map(|found| found.at))?
    }

    /// Its cancellation with every task's labels, which must never reach the task itself.
    pub(crate) fn cancellation_for_host(&self) -> Option<MemoryError> {
        self.cancellation.lock().as_ref().map(|found| found.for_host.clone())
    }

    /// For a `reason` that names no other task.
    pub(crate) fn cancel_because(&self, reason: CancelReason, now: Instant, effects: &mut Effects) {
        let error = self.error_for(reason);
        self.cancel(|_| error.clone(), now, effects);
    }

    pub(crate) fn cancel_to_free_memory(
        &self,
        report: impl Fn(Audience) -> LimitReport,
        now: Instant,
        effects: &mut Effects,
    ) {
        self.cancel(
            |audience| self.error_for(CancelReason::Memory(report(audience))),
            now,
            effects,
        );
    }

    /// For a task whose own request cannot fit.
    pub(crate) fn cancel_at_limit(
        &self,
        report: impl Fn(Audience) -> LimitReport,
        now: Instant,
        effects: &mut Effects,
    ) {
        self.cancel(
            |audience| MemoryError::LimitExceeded(Arc::new(report(audience))),
            now,
            effects,
        );
    }

    fn error_for(&self, reason: CancelReason) -> MemoryError {
        MemoryError::Cancelled(Arc::new(Cancellation { task: self.label.to_string(), reason }))
    }

    /// Makes every later safe point return the error. Only the first cancellation counts.
    fn cancel(&self, error: impl Fn(Audience) -> MemoryError, now: Instant, effects: &mut Effects) {
        let (for_task, for_host) = (error(Audience::Task(self.id)), error(Audience::Host));
        let mut cancellation = self.cancellation.lock();
        if cancellation.is_none() {
            effects.record(self, Event::Cancelled(for_host.clone()));
            *cancellation = Some(Cancelled { for_task, for_host, at: now });
            self.account.cancelled.store(true, SeqCst);
            effects.wake(self.live_workers().into_iter().map(Waker::from));
        }
    }

    pub(crate) fn live_workers(&self) -> Vec<Arc<WorkerState>> {
        self.workers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn live_trackers(&self) -> Vec<Arc<Node>> {
        self.trackers.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Adds to a list of weak references, and drops the dead ones whenever it would have to grow.
pub(crate) fn push_weak<T>(list: &mut Vec<Weak<T>>, item: &Arc<T>) {
    if list.len() == list.capacity() {
        list.retain(|item| item.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(item));
}
