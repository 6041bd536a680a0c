//! The last remedy: who is cancelled when nothing else can help.

use std::sync::Arc;
use std::time::Instant;

use super::deadlock::{Blocked, Stuck, is_dynamic_share};
use super::policy::{self, Suspect};
use super::{Audience, Outcome, State};
use crate::account::{Account, Demand};
use crate::effects::Effects;
use crate::error::LimitReport;
use crate::manager::Shared;
use crate::task::{Task, TaskKind};
use crate::tracker::Node;

/// Which tasks a shortage may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Victims {
    Overcommitters,
    QueriesAndLoads,
}

impl Shared {
    /// Cancels a task, or fails the waiter. Either way there is one fewer to choose from.
    pub(super) fn break_deadlock(
        &self,
        state: &mut State,
        stuck: &Stuck<'_>,
        now: Instant,
        effects: &mut Effects,
    ) {
        let Blocked { task: asker, shortage, bytes, ticket, .. } = stuck.waiter;
        let report = |audience| self.report(state, asker, *bytes, shortage, audience);
        let suspects =
            suspects(state, shortage.account, Victims::QueriesAndLoads, Account::held_bytes)
                .filter(|suspect| !stuck.spared.contains(&suspect.id));
        // Others are not cancelled unless they alone could make the room.
        let others = suspects.clone().filter(|suspect| suspect.id != asker.id);
        let victim = policy::choose_victim(others, stuck.needed_bytes)
            .and(policy::choose_victim(suspects, stuck.needed_bytes));
        match victim.filter(|&id| id != asker.id).and_then(|id| state.registry.running.get(&id)) {
            Some(victim) => victim.cancel_to_free_memory(report, now, effects),
            None if asker.kind.is_expendable() => asker.cancel_at_limit(report, now, effects),
            None => {
                let error = self.refusal(state, asker, *bytes, shortage);
                if let Some(waiter) = state.waiters.get_mut(ticket) {
                    waiter.settle(Outcome::Failed(error), now, effects);
                }
            }
        }
    }

    /// Acts on measured bytes that are past a limit over `node`, for code that cannot wait.
    #[cold]
    pub(crate) fn enforce(&self, node: &Node) {
        let Some(shortage) = self.shortage_after_relief(node, 0, Demand::Allocation) else {
            return;
        };
        let (task, now) = (&node.task, Instant::now());
        self.decide(|state, effects| {
            let revocation = self.plan_revocation(state, task, &shortage, false, now);
            // Reservations that are not allocated yet endanger nobody.
            let excess_bytes = (shortage.account.flushed_bytes())
                .saturating_sub(shortage.limit_bytes + revocation.freeing_bytes());
            revocation.request("measured use passed a limit", effects);
            let is_root = self.is_root(shortage.account);
            if excess_bytes == 0
                || is_dynamic_share(task, &shortage)
                || is_root && self.caches.is_releasing()
            {
                return;
            }
            let report = |audience| self.report(state, task, 0, &shortage, audience);
            if !std::ptr::eq(shortage.account, **task.account) {
                // A task that reserved what it holds is not at fault, however large it is.
                let measures = [Account::unreserved_bytes, Account::flushed_bytes];
                let victim = measures.into_iter().find_map(|bytes_of| {
                    let victims = Victims::QueriesAndLoads;
                    choose(state, shortage.account, victims, bytes_of, excess_bytes)
                });
                if let Some(victim) = victim {
                    victim.cancel_to_free_memory(report, now, effects);
                }
            } else if task.kind != TaskKind::Global {
                task.cancel_at_limit(report, now, effects);
            }
        });
        self.notify();
    }

    /// For the collector: cancels one task, unless what is being freed covers `excess_bytes`.
    /// What was freed since tasks used `sampled_bytes` counts too.
    pub(crate) fn shed(
        &self,
        state: &State,
        victims: Victims,
        (excess_bytes, sampled_bytes): (usize, usize),
        now: Instant,
        report: impl Fn(&Task, Audience) -> LimitReport,
        effects: &mut Effects,
    ) {
        let dying_bytes = self.dying_bytes(state, &self.root, now);
        let freed_bytes = sampled_bytes.saturating_sub(self.root.flushed_bytes());
        let remaining = excess_bytes.saturating_sub(dying_bytes + freed_bytes);
        // Even a small spill is better than a cancellation.
        let revocation = self.revoke(state, &self.root, remaining, |_| true);
        let remaining = remaining.saturating_sub(revocation.freeing_bytes());
        revocation.request("the collector is about to cancel", effects);
        if let Some(victim) = choose(state, &self.root, victims, Account::flushed_bytes, remaining)
        {
            victim.cancel_to_free_memory(|audience| report(victim, audience), now, effects);
        }
    }
}

fn suspects(
    state: &State,
    level: &Account,
    victims: Victims,
    bytes_of: fn(&Account) -> usize,
) -> impl Iterator<Item = Suspect> + Clone {
    let tasks = state.registry.running_within(level);
    let tasks = tasks.filter(|task| task.kind.is_expendable() && !task.is_cancelled());
    tasks
        .map(move |task| Suspect {
            id: task.id,
            bytes: bytes_of(&task.account),
            overcommit_bytes: task.overcommit_bytes(),
        })
        .filter(move |suspect| victims == Victims::QueriesAndLoads || suspect.overcommit_bytes > 0)
}

fn choose<'a>(
    state: &'a State,
    level: &Account,
    victims: Victims,
    bytes_of: fn(&Account) -> usize,
    needed_bytes: usize,
) -> Option<&'a Arc<Task>> {
    let id = policy::choose_victim(suspects(state, level, victims, bytes_of), needed_bytes)?;
    state.registry.running.get(&id)
}
