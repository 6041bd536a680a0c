//! What happened lately: memory over time, what the runtime did about it, and how tasks ended.
//!
//! It only observes: the arbiter reports its events, the collector its samples, and each task its
//! end. Every list is bounded and grows only as it fills. Nothing here keeps a task, an account or a
//! long label alive.

mod actions;
mod ended;
mod recorder;
mod timeline;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use actions::{Action, ActionKind};
pub use ended::EndedTask;
pub(crate) use recorder::Recorder;
use serde::Serialize;
pub use timeline::Sample;

use crate::task::{TaskKind, TaskOutcome};
use crate::text::seconds;

/// How many finished tasks are kept. As many of the others are kept apart, since a busy host's
/// successes would push them out within a second.
const KEPT_ENDED_TASKS: usize = 100;

/// Labels and reasons are cut to this, since a label can be a whole SQL statement.
const LONGEST_TEXT_BYTES: usize = 1024;

/// The recent past of one runtime. Times count from its start, and serialise as seconds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct History {
    /// When this was read.
    #[serde(serialize_with = "seconds")]
    pub uptime: Duration,
    /// Oldest first: four a second for the last minute, and one in ten seconds for an hour.
    pub samples: Vec<Sample>,
    /// Newest first: the last 100 cancellations, and the last 100 other actions.
    pub actions: Vec<Action>,
    /// Newest first: the last 100 tasks that finished, and the last 100 that did not.
    pub ended_tasks: Vec<EndedTask>,
    /// Counts since the runtime started.
    pub counts: Counts,
}

/// How often things have happened since a runtime started.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Tasks that had to wait before they started.
    pub queued_tasks: u64,
    /// Reservations that had to wait.
    pub pauses: u64,
    /// Requests to spill.
    pub spill_requests: u64,
    /// Minor GCs started.
    pub minor_gcs: u64,
    /// Full GCs started.
    pub full_gcs: u64,
    /// Tasks cancelled, for any reason.
    pub cancellations: u64,
    /// Ended tasks, for each kind and outcome that there has been.
    pub ended: Vec<EndedCount>,
}

/// How many tasks of one kind ended in one way.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct EndedCount {
    /// Their kind.
    pub kind: TaskKind,
    /// How they ended.
    pub outcome: TaskOutcome,
    /// How many they are.
    pub tasks: u64,
}

/// Appends `item`, and returns the oldest one if it had to go.
fn push_bounded<T>(list: &mut VecDeque<T>, item: T, most: usize) -> Option<T> {
    let oldest = if list.len() >= most { list.pop_front() } else { None };
    list.push_back(item);
    oldest
}

fn shortened(text: &str) -> String {
    match text.floor_char_boundary(LONGEST_TEXT_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}
