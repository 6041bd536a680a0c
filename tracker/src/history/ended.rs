//! How a task ended: the entry in the history, and the audit event.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::shortened;
use crate::task::{TaskCore, TaskKind, TaskOutcome};
use crate::text::{Printable, seconds};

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

impl EndedTask {
    pub(crate) fn new(
        task: &TaskCore,
        has_started: bool,
        leftover_bytes: usize,
        now: Instant,
        end_time: Duration,
    ) -> Self {
        let cancelled = task.cancelled.lock().clone();
        let outcome = match &cancelled {
            Some(cancelled) => cancelled.outcome,
            None if has_started => TaskOutcome::Finished,
            None => TaskOutcome::NeverStarted,
        };
        let spilled = task.spill_counter.totals();
        Self {
            id: task.id,
            label: shortened(&task.label),
            kind: task.kind,
            group: task.group_name(),
            outcome,
            reason: cancelled.map(|cancelled| shortened(&cancelled.for_host.to_string())),
            end_time,
            elapsed_time: now.saturating_duration_since(task.submitted_at),
            paused_time: task.paused_time(),
            peak_bytes: task.account.peak_bytes().max(leftover_bytes),
            leftover_bytes,
            spill_written_bytes: spilled.written_bytes(),
            spill_read_bytes: spilled.read_bytes(),
        }
    }

    /// Runs the host's subscriber, so no lock may be held. `label` is the uncut label.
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
