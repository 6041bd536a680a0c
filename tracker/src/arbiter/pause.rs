//! The collector's pause, under which one task always runs on.

use super::{Purpose, State};
use crate::account::Demand;
use crate::task::{Task, TaskKind};
use crate::tracker::Node;

#[derive(Default)]
pub(crate) struct Pause {
    kinds: &'static [TaskKind],
    /// The one paused task that may reserve, so that the process cannot come to a stop.
    runner: Option<u64>,
    runner_made_progress: bool,
}

impl Pause {
    /// Called at each of the collector's samples. A runner that has not moved since the last one
    /// loses its turn, so an idle or blocked task cannot hold up the rest.
    pub(crate) fn renew(&mut self, kinds: &'static [TaskKind]) {
        self.kinds = kinds;
        if !std::mem::take(&mut self.runner_made_progress) {
            self.runner = None;
        }
    }

    pub(super) fn note_progress(&mut self, task: &Task) {
        self.runner_made_progress |= self.runner == Some(task.id);
    }

    /// Whether the request would take memory that is not already held for its task.
    fn applies_to(&self, node: &Node, bytes: usize, demand: Demand) -> bool {
        self.kinds.contains(&node.task.kind) && !node.account.is_covered(bytes, demand)
    }
}

impl State {
    pub(super) fn is_paused(&mut self, node: &Node, bytes: usize, demand: Demand) -> bool {
        if !self.pause.applies_to(node, bytes, demand) {
            return false;
        }
        if self.pause.runner.is_none_or(|runner| node.task.id < runner) {
            // A waiter that does not fit is left to the other remedies, and cannot be the runner.
            let able = self.waiters.values().filter(|waiter| {
                let Purpose::Work(demand) = waiter.purpose else { return false };
                waiter.outcome.is_none()
                    && self.pause.applies_to(&waiter.node, waiter.bytes, demand)
                    && waiter.node.account.shortage(waiter.bytes, demand).is_none()
            });
            self.pause.runner =
                able.map(|waiter| waiter.node.task.id).chain(self.pause.runner).min();
        }
        self.pause.runner != Some(node.task.id) && node.account.shortage(bytes, demand).is_none()
    }
}
