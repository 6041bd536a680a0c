//! What a Minor or Full GC does to tasks, once the collector has found one due.

use super::effects::Effects;
use super::state::View;
use super::{cancel, report, revoke};
use crate::account::{Account, Shortage};
use crate::error::Limit;
use crate::task::TaskKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GcLevel {
    Minor,
    Full,
}

impl GcLevel {
    pub(super) fn paused_kinds(self) -> &'static [TaskKind] {
        match self {
            Self::Minor => &[TaskKind::Query],
            Self::Full => &[TaskKind::Query, TaskKind::Load],
        }
    }
}

/// A reason to collect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trigger {
    pub(crate) level: GcLevel,
    /// What is left on the machine, if that is the cause. `None` if the process's own size is.
    pub(crate) available_bytes: Option<usize>,
    /// What caches and revocation aim to free.
    pub(crate) goal_bytes: usize,
    /// What a cancellation has to free to be worth it.
    pub(crate) excess_bytes: usize,
}

impl Trigger {
    pub(crate) fn reason(&self) -> &'static str {
        self.available_bytes.map_or("resident memory is high", |_| "available memory is low")
    }
}

/// Revokes, and cancels one task unless the bytes being freed cover the trigger's excess.
pub(super) fn run(view: View<'_>, trigger: Trigger, sampled_bytes: usize, effects: &mut Effects) {
    let root = *view.root.account;
    revoke::ahead_of_need(view, (root, None), trigger.goal_bytes)
        .request("the collector is running", effects);

    let unwinding_bytes = view.unwinding_bytes(root);
    let freed_bytes = sampled_bytes.saturating_sub(root.flushed_bytes());
    let needed_bytes = trigger.excess_bytes.saturating_sub(unwinding_bytes + freed_bytes);
    let revocation = revoke::before_cancelling(view, root, needed_bytes);
    let needed_bytes =
        needed_bytes.saturating_sub(revocation.freeing_bytes() + revoke::later_bytes(view, root));
    revocation.request("the collector is about to cancel", effects);

    let candidates = cancel::candidates(view, root, Account::flushed_bytes)
        .filter(|candidate| trigger.level == GcLevel::Full || candidate.overcommit_bytes > 0);
    let Some(victim) = cancel::choose(view, candidates, needed_bytes) else { return };
    let report = |audience| {
        let mut report = report::describe(view, victim, 0, &Shortage::at(root), audience);
        if let Some(available_bytes) = trigger.available_bytes {
            (report.limit, report.limit_bytes, report.overhead_bytes) =
                (Limit::Available, available_bytes, 0);
        }
        report
    };
    cancel::to_free_memory(victim, report, view.now, effects);
}
