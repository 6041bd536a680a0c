//! What the runtime did about memory, with repeats folded together.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::{push_bounded, shortened};
use crate::text::seconds;

const KEPT_ACTIONS: usize = 100;

/// One of the things that the runtime does when memory is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActionKind {
    /// It held a task back from starting.
    Queued,
    /// It made a reservation wait.
    Paused,
    /// It asked an operator to give memory back.
    AskedToSpill,
    /// It cancelled a task, of its own accord or on request.
    Cancelled,
    /// It started a Minor GC.
    MinorGc,
    /// It started a Full GC.
    FullGc,
}

/// Something that the runtime did, once or several times to the same task for the same reason.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Action {
    /// When it last did it.
    #[serde(serialize_with = "seconds")]
    pub time: Duration,
    /// What it did.
    pub kind: ActionKind,
    /// The id of the task. `None` for a GC.
    pub id: Option<u64>,
    /// The task's label.
    pub label: Option<String>,
    /// Why.
    pub reason: String,
    /// How many times.
    pub count: u64,
}

/// Cancellations are kept apart, because the pauses that lead up to one are so many more.
#[derive(Default)]
pub(super) struct Actions {
    cancellations: VecDeque<Action>,
    others: VecDeque<Action>,
}

impl Actions {
    pub(super) fn note(
        &mut self,
        time: Duration,
        kind: ActionKind,
        task: Option<(u64, &str)>,
        reason: &str,
    ) {
        let list =
            if kind == ActionKind::Cancelled { &mut self.cancellations } else { &mut self.others };
        let id = task.map(|(id, _)| id);
        let is_same =
            |action: &Action| action.id == id && action.kind == kind && action.reason == reason;
        let action = match list.iter().rposition(is_same).and_then(|place| list.remove(place)) {
            Some(earlier) => Action { time, count: earlier.count + 1, ..earlier },
            None => {
                let label = task.map(|(_, label)| shortened(label));
                Action { time, kind, id, label, reason: shortened(reason), count: 1 }
            }
        };
        push_bounded(list, action, KEPT_ACTIONS);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Action> {
        self.others.iter().chain(&self.cancellations)
    }
}
