//! How a task ended: the entry in the history, and the audit event.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{SpillCounter, seconds, shortened};
use crate::error::{CancelReason, MemoryError};
use crate::limiter::MemLimiter;
use crate::manager::{MemoryManager, Shared};
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Task, TaskKind};
use crate::text::Printable;

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskOutcome {
    /// It ran, and nothing cancelled it.
    Finished,
    /// It did not fit under a limit, or its memory was needed for another task.
    OutOfMemory,
    /// It passed its timeout.
    TimedOut,
    /// The host cancelled it.
    Cancelled,
    /// One of its drivers failed or was dropped, or the host reported a failure.
    Failed,
    /// It was refused, or given up, before it left the queue.
    NeverStarted,
}

impl TaskOutcome {
    /// Every outcome.
    pub const ALL: [Self; 6] = [
        Self::Finished,
        Self::OutOfMemory,
        Self::TimedOut,
        Self::Cancelled,
        Self::Failed,
        Self::NeverStarted,
    ];

    /// The outcome of a task that ends with `error`.
    pub fn of(error: &MemoryError) -> Self {
        match error {
            MemoryError::Cancelled(cancellation) => match cancellation.reason {
                CancelReason::Memory(_) => Self::OutOfMemory,
                CancelReason::TimedOut(_) => Self::TimedOut,
                CancelReason::Requested(_) => Self::Cancelled,
            },
            _ => Self::OutOfMemory,
        }
    }
}

/// Writes the name that it also serialises as.
impl fmt::Display for TaskOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A task that has ended. Its label and reason are cut to 1 KiB.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EndedTask {
    /// The id that it had.
    pub id: u64,
    /// Its label.
    pub label: String,
    /// Its kind.
    pub kind: TaskKind,
    /// The name of its group.
    pub group: Option<String>,
    /// How it ended.
    pub outcome: TaskOutcome,
    /// The error that it was cancelled with, but with other tasks' labels in place of their ids.
    pub reason: Option<String>,
    /// When it ended, counted from the runtime's start.
    #[serde(serialize_with = "seconds")]
    pub end_time: Duration,
    /// From its submission to its end.
    #[serde(serialize_with = "seconds")]
    pub elapsed_time: Duration,
    /// How long its reservations waited, added up. Time in the queue is included.
    #[serde(serialize_with = "seconds")]
    pub paused_time: Duration,
    /// The most bytes that it used at once.
    pub peak_bytes: usize,
    /// What it still owned at its end.
    pub leftover_bytes: usize,
    /// Bytes that it wrote to disk.
    pub spill_written_bytes: u64,
    /// Bytes that it read from disk.
    pub spill_read_bytes: u64,
}

/// What a running task keeps for its [`EndedTask`].
pub(crate) struct TaskRecord {
    pub(crate) spill: SpillCounter,
    /// Replaces [`TaskOutcome::Cancelled`], for a task that was cancelled because it had failed.
    failure: OnceLock<TaskOutcome>,
    /// Set for the runtime's own tasks, which are no part of a host's history.
    unlisted: OnceLock<()>,
}

impl TaskRecord {
    pub(crate) fn new(manager: &Shared) -> Self {
        let spill = SpillCounter::new(Arc::clone(&manager.spilled));
        Self { spill, failure: OnceLock::new(), unlisted: OnceLock::new() }
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.unlisted.get().is_none()
    }
}

impl EndedTask {
    pub(crate) fn new(
        task: &Task,
        has_started: bool,
        leftover_bytes: usize,
        now: Instant,
        end_time: Duration,
    ) -> Self {
        let error = task.cancellation_for_host();
        let outcome = match error.as_ref().map(TaskOutcome::of) {
            None if has_started => TaskOutcome::Finished,
            None => TaskOutcome::NeverStarted,
            Some(cancelled @ TaskOutcome::Cancelled) => {
                task.record.failure.get().copied().unwrap_or(cancelled)
            }
            Some(outcome) => outcome,
        };
        let spilled = task.record.spill.totals();
        Self {
            id: task.id,
            label: shortened(&task.label),
            kind: task.kind,
            group: task.group.as_ref().map(|group| group.name.clone()),
            outcome,
            reason: error.map(|error| shortened(&error.to_string())),
            end_time,
            elapsed_time: now.saturating_duration_since(task.submitted_at),
            paused_time: Duration::from_nanos(task.paused_nanos.load(Relaxed)),
            peak_bytes: task.account.peak_bytes().max(leftover_bytes),
            leftover_bytes,
            spill_written_bytes: spilled.written_bytes(),
            spill_read_bytes: spilled.read_bytes(),
        }
    }

    /// Runs the host's subscriber, so no lock may be held. `label` is the whole of it.
    pub(crate) fn audit(&self, label: &str) {
        tracing::info!(
            target: "memweir::audit",
            task = %Printable(label),
            id = self.id,
            kind = %self.kind,
            group = self.group.as_deref().map(|name| tracing::field::display(Printable(name))),
            outcome = %self.outcome,
            reason = self.reason.as_deref().map(tracing::field::display),
            elapsed_seconds = self.elapsed_time.as_secs_f64(),
            paused_seconds = self.paused_time.as_secs_f64(),
            peak_bytes = self.peak_bytes,
            leftover_bytes = self.leftover_bytes,
            spill_written_bytes = self.spill_written_bytes,
            spill_read_bytes = self.spill_read_bytes,
            "ended"
        );
    }
}

impl MemLimiter {
    /// [`cancel`](Self::cancel) for a task that has failed, so that the history and the audit event
    /// give `outcome` and not [`TaskOutcome::Cancelled`]. An earlier cancellation stands.
    pub fn cancel_as(&self, outcome: TaskOutcome, why: impl fmt::Display) {
        let (task, why) = (&self.node.task, crate::untracked(|| why.to_string()));
        // Every cancellation is made under this lock, so none can come between the two.
        task.manager.decide(|_, effects| {
            if !task.is_cancelled() {
                task.record.failure.get_or_init(|| outcome);
                task.cancel_because(crate::CancelReason::Requested(why), Instant::now(), effects);
            }
        });
        task.manager.arbitrate();
    }
}

impl MemoryManager {
    /// Whether the global allocator reports to this crate. It allocates in a task to find out, and
    /// leaves that task out of the history.
    pub fn is_hook_installed(&self) -> bool {
        self.task(TaskKind::Global, "hook check").start().is_ok_and(|check| {
            check.node.task.record.unlisted.get_or_init(|| ());
            let _block = check.in_scope(|| std::hint::black_box(Box::new(0u8)));
            check.used_bytes() > 0
        })
    }
}
