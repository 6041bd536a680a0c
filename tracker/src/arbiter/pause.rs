//! The collector's pause. One paused task is exempt, so that the process cannot come to a stop.

use super::waiters::{Purpose, Waiter};
use crate::account::Demand;
use crate::task::{Scope, TaskCore, TaskKind};

#[derive(Default)]
pub(super) struct Pause {
    kinds: &'static [TaskKind],
    /// The id of the task that may still reserve.
    exempt: Option<u64>,
    exempt_made_progress: bool,
}

impl Pause {
    /// Called at each of the collector's samples. An exempt task that was granted nothing since the
    /// last one loses its exemption, so an idle or blocked task cannot hold up the rest.
    pub(super) fn renew(&mut self, kinds: &'static [TaskKind]) {
        self.kinds = kinds;
        if !std::mem::take(&mut self.exempt_made_progress) {
            self.exempt = None;
        }
    }

    pub(super) fn note_progress(&mut self, task: &TaskCore) {
        self.exempt_made_progress |= self.exempt == Some(task.id);
    }

    /// Whether the request is of a paused kind, and needs memory beyond what its task has reserved.
    fn applies_to(&self, scope: &Scope, bytes: usize, demand: Demand) -> bool {
        self.kinds.contains(&scope.task.kind) && !scope.account.is_covered(bytes, demand)
    }

    /// Whether the pause alone keeps this request waiting. It exempts the oldest task that could run.
    pub(super) fn holds_back<'a>(
        &mut self,
        (scope, bytes, demand): (&Scope, usize, Demand),
        waiters: impl Iterator<Item = &'a Waiter>,
    ) -> bool {
        if !self.applies_to(scope, bytes, demand) || scope.account.shortage(bytes, demand).is_some()
        {
            return false;
        }
        if self.exempt.is_none_or(|exempt| scope.task.id < exempt) {
            // A waiter that does not fit is left to the reclaim steps, and cannot be exempt.
            let able = waiters.filter(|waiter| {
                let Purpose::Work(demand) = waiter.purpose else { return false };
                waiter.outcome.is_none()
                    && self.applies_to(&waiter.scope, waiter.bytes, demand)
                    && waiter.scope.account.shortage(waiter.bytes, demand).is_none()
            });
            self.exempt = able.map(|waiter| waiter.scope.task.id).chain(self.exempt).min();
        }
        self.exempt != Some(scope.task.id)
    }
}
