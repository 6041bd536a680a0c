//! What a task is for, what it is doing, and how it ends.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{CancelReason, MemoryError};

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

    pub(crate) fn may_be_victim(self) -> bool {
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
