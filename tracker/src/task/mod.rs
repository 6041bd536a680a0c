//! Tasks and groups: the state behind the public handles, which the arbiter reads and acts on.
//!
//! A type named `XCore` is the state that the handle `X` shares with the arbiter. Nothing here
//! decides anything or calls the arbiter.

mod group;
mod heap;
mod kind;
mod listener;
mod registry;
mod revocable;
mod scope;
mod spill_counter;
mod stage;
mod worker;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub(crate) use group::GroupCore;
pub(crate) use heap::TaskHeap;
use heap::{HeapNotes, holdings};
pub use kind::{TaskKind, TaskOutcome, TaskState};
pub(crate) use listener::{Listener, Listeners};
pub(crate) use registry::{Ended, Registry, UNLISTED_LABEL};
pub(crate) use revocable::RevocableCore;
pub(crate) use scope::Scope;
pub use spill_counter::SpillCounter;
pub(crate) use spill_counter::SpillTotals;
pub(crate) use stage::StageCore;
pub(crate) use worker::{IDLE_GRACE, Role, WorkerCore};

use crate::account::sampling::SiteRef;
use crate::account::{Account, AccountPin, UNLIMITED, untracked};
use crate::error::{CancelReason, Cancellation, MemoryError};
use crate::lock::Lock;
use crate::profile::OperatorProfile;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub(crate) struct TaskCore {
    /// A lower id is an older task.
    pub(crate) id: u64,
    pub(crate) kind: TaskKind,
    pub(crate) label: Arc<str>,
    pub(crate) account: Arc<AccountPin>,
    pub(crate) group: Option<Arc<GroupCore>>,
    pub(crate) slots: usize,
    pub(crate) spill: bool,
    pub(crate) force_spill: bool,
    pub(crate) overcommit: bool,
    /// The host has named the scope that adopts its leftovers.
    pub(crate) has_heir: bool,
    /// Set if its minimum is flexible: the least that it may be cut to.
    pub(crate) least_minimum_bytes: Option<usize>,
    /// The task of its group in whose scope it was started, which may be waiting for it.
    pub(crate) outer_id: Option<u64>,
    /// It may have lent some of its minimums, and must recall them before it goes on.
    pub(crate) has_lent: AtomicBool,
    pub(crate) submitted_at: Instant,
    /// When the arbiter last found its account active.
    pub(crate) active_at: Mutex<Instant>,
    pub(crate) timeout: Option<Duration>,
    /// The limit as it was set. An overcommitting task's account has none.
    pub(crate) limit_bytes: AtomicUsize,
    /// A peak up to this is not held against the task.
    pub(crate) excused_peak_bytes: AtomicUsize,
    pub(crate) paused_nanos: AtomicU64,
    pub(crate) spill_counter: SpillCounter,
    pub(crate) cancelled: Mutex<Option<Cancelled>>,
    pub(crate) heap_notes: Lock<HeapNotes>,
    pub(crate) listeners: Listeners,
    pub(crate) trackers: Mutex<Vec<Weak<Scope>>>,
    pub(crate) workers: Mutex<Vec<Weak<WorkerCore>>>,
    /// They refer back to the task, so the list is emptied when the task ends.
    pub(crate) stages: Mutex<Vec<Arc<StageCore>>>,
}

/// A task's first cancellation.
#[derive(Clone)]
pub(crate) struct Cancelled {
    /// What the task's safe points return. It names other tasks by id.
    pub(crate) for_task: MemoryError,
    /// The same with every task's labels. It must never reach the task.
    pub(crate) for_host: MemoryError,
    pub(crate) outcome: TaskOutcome,
    pub(crate) at: Instant,
}

impl TaskCore {
    pub(crate) fn set_limit(&self, limit_bytes: usize, root_limit_bytes: usize) {
        let limit_bytes = limit_bytes.min(UNLIMITED);
        self.limit_bytes.store(limit_bytes, Relaxed);
        self.account.set_limit(if self.overcommit { UNLIMITED } else { limit_bytes });
        self.resize_batch(root_limit_bytes);
    }

    /// Fits the batch size to the tightest limit over the task.
    fn resize_batch(&self, root_limit_bytes: usize) {
        let group_bytes = self.group.as_ref().map_or(UNLIMITED, |group| group.account.limit());
        self.account
            .fit_batch_to(self.limit_bytes.load(Relaxed).min(group_bytes).min(root_limit_bytes));
    }

    pub(crate) fn is_flexible(&self) -> bool {
        self.least_minimum_bytes.is_some()
    }

    /// Whether `account` is the task's own.
    pub(crate) fn owns(&self, account: &Account) -> bool {
        std::ptr::eq(account, **self.account)
    }

    /// The accounts whose limits apply to the task: its own, its group's and the root.
    pub(crate) fn levels(&self) -> impl Iterator<Item = &'static Account> + use<> {
        let group = self.group.as_ref().map(|group| *group.account);
        [Some(**self.account), group, Some(self.account.root())].into_iter().flatten()
    }

    /// The id of its group's account.
    pub(crate) fn is_nested(&self) -> bool {
        self.outer_id.is_some()
    }

    pub(crate) fn group_id(&self) -> Option<u32> {
        self.group.as_ref().map(|group| group.account.id())
    }

    fn deadline(&self) -> Option<Instant> {
        self.submitted_at.checked_add(self.timeout?)
    }

    pub(crate) fn group_name(&self) -> Option<String> {
        self.group.as_ref().map(|group| group.name.clone())
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        Some(self.limit_bytes.load(Relaxed)).filter(|&bytes| bytes < UNLIMITED)
    }

    /// Whether it has ever used more than its own limit allowed, and may be cancelled for that.
    #[inline]
    pub(crate) fn has_passed_limit(&self) -> bool {
        let peak_bytes = self.account.peak_bytes();
        peak_bytes > self.account.limit()
            && peak_bytes > self.excused_peak_bytes.load(SeqCst)
            && self.kind != TaskKind::Global
    }

    pub(crate) fn overcommit_bytes(&self) -> usize {
        self.account.flushed_bytes().saturating_sub(self.limit_bytes.load(Relaxed))
    }

    pub(crate) fn paused_time(&self) -> Duration {
        Duration::from_nanos(self.paused_nanos.load(Relaxed))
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
        self.cancelled.lock().as_ref().map_or(Ok(()), |found| Err(found.for_task.clone()))
    }

    pub(crate) fn cancelled_at(&self) -> Option<Instant> {
        self.is_cancelled().then(|| self.cancelled.lock().as_ref().map(|found| found.at))?
    }

    pub(crate) fn cancellation_error(&self, reason: CancelReason) -> MemoryError {
        MemoryError::Cancelled(Arc::new(Cancellation { task: self.label.to_string(), reason }))
    }

    /// Makes every later safe point fail. Returns false, and does nothing, if one does already.
    pub(crate) fn cancel(&self, cancelled: Cancelled) -> bool {
        let mut first = self.cancelled.lock();
        let is_first = first.is_none();
        if is_first {
            *first = Some(cancelled);
            self.account.cancelled.store(true, SeqCst);
        }
        is_first
    }

    pub(crate) fn live_workers(&self) -> Vec<Arc<WorkerCore>> {
        self.workers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn live_trackers(&self) -> Vec<Arc<Scope>> {
        self.trackers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn operator_profiles(&self) -> Vec<OperatorProfile> {
        // A copy, so that the list is not locked while a host's instances are read.
        let stages = self.stages.lock().clone();
        stages.iter().map(|stage| stage.profile()).collect()
    }

    fn has_heap_profile(&self) -> bool {
        self.account.has_sites() || self.account.is_sampling()
    }

    /// Keeps what it holds now as its failure's profile. An earlier one stays unless it `replaces`.
    pub(crate) fn note_failure(&self, replaces: bool) {
        if self.has_heap_profile() {
            let failure = &mut self.heap_notes.lock().failure;
            if replaces || failure.is_none() {
                *failure = Some(holdings(&self.account.sites(), SiteRef::live_bytes));
            }
        }
    }

    /// `None` if it has no samples and is not being sampled.
    pub(crate) fn heap(&self) -> Option<TaskHeap> {
        self.has_heap_profile().then(|| {
            let (sites, mark) = (self.account.sites(), self.account.high_water());
            let peak = holdings(&sites, |site| site.bytes_at(mark));
            self.live_trackers().iter().for_each(|tracker| tracker.note_operator());
            let notes = self.heap_notes.lock().clone();
            TaskHeap { task_id: self.id, label: heap::cut(&self.label), sites, peak, notes }
        })
    }
}

impl Drop for TaskCore {
    fn drop(&mut self) {
        if self.account.has_sites() {
            untracked(|| self.account.drop_sites());
        }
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
