//! The last remedy: when waiting cannot help, and who is cancelled then.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::policy::{self, Holding, Suspect, Wait};
use super::{Outcome, State};
use crate::account::{Account, Demand, Shortage};
use crate::effects::Effects;
use crate::error::{CancelReason, LimitReport, MemoryError};
use crate::group::SlotPolicy;
use crate::manager::Shared;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{Task, TaskKind};
use crate::tracker::Node;

/// A waiter that revocation cannot serve, or that has waited too long for it.
pub(super) struct Blocked {
    pub(super) ticket: u64,
    pub(super) task: Arc<Task>,
    pub(super) bytes: usize,
    pub(super) shortage: Shortage,
    pub(super) timed_out: bool,
}

/// Which tasks a shortage may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Victims {
    Overcommitters,
    QueriesAndLoads,
}

/// Whether `shortage` is of a share that grows when other tasks end.
fn is_dynamic_share(task: &Task, shortage: &Shortage) -> bool {
    let policy = task.group.as_ref().map(|group| group.settings.lock().slot_policy);
    shortage.is_share && policy == Some(SlotPolicy::Dynamic)
}

impl Blocked {
    fn as_wait(&self) -> Wait {
        let Shortage { account, missing_bytes, .. } = self.shortage;
        let (level, missing_bytes) = if is_dynamic_share(&self.task, &self.shortage) {
            (self.task.group.as_ref().map(|group| group.account.id()), 1)
        } else {
            (Some(account.id()).filter(|&id| id != self.task.account.id()), missing_bytes)
        };
        Wait { task: self.task.id, level, missing_bytes }
    }
}

impl Shared {
    /// The waiter on whose behalf a task must now be cancelled, if there is one.
    pub(super) fn find_stuck<'a>(
        &self,
        state: &State,
        blocked: &'a [Blocked],
        now: Instant,
    ) -> Option<&'a Blocked> {
        if blocked.is_empty() {
            return None;
        }
        // A victim that is still unwinding gets its time before a timeout takes another.
        let overdue = |blocked: &&Blocked| {
            blocked.timed_out
                && self.dying_bytes(state, blocked.shortage.account, now)
                    < blocked.shortage.missing_bytes
        };
        if let Some(overdue) = blocked.iter().find(overdue) {
            return Some(overdue);
        }

        let holding = |task: &Task, is_moving| Holding {
            // A global object does not end, so nobody waits for it to.
            bytes: if task.kind == TaskKind::Global { 0 } else { task.account.held_bytes() },
            levels: [Some(self.root.id()), task.group.as_ref().map(|group| group.account.id())],
            is_moving,
        };
        let running = state.registry.running.values();
        let mut tasks: BTreeMap<_, _> = running
            .map(|task| {
                (task.id, holding(task, !task.is_cancelled() || self.is_unwinding(task, now)))
            })
            .collect();
        for Blocked { task, .. } in blocked {
            let has_busy_worker = task.live_workers().iter().any(|worker| !worker.is_parked());
            tasks.insert(task.id, holding(task, has_busy_worker));
        }
        let served = state.waiters.iter().filter(|(ticket, _)| {
            blocked.binary_search_by_key(ticket, |blocked| &blocked.ticket).is_err()
        });
        let spilling =
            state.revocables.values().filter(|holder| holder.requested_bytes.load(SeqCst) > 0);
        for node in
            served.map(|(_, waiter)| &waiter.node).chain(spilling.map(|holder| &holder.node))
        {
            tasks.entry(node.task.id).and_modify(|task| task.is_moving = true);
        }
        let waits: Vec<_> = blocked.iter().map(Blocked::as_wait).collect();
        policy::find_deadlock(tasks, &waits).map(|index| &blocked[index])
    }

    /// Cancels a task, or fails the waiter. Either way there is one fewer to choose from.
    pub(super) fn break_deadlock(
        &self,
        state: &mut State,
        stuck: &Blocked,
        now: Instant,
        effects: &mut Effects,
    ) {
        let Blocked { task: asker, shortage, .. } = stuck;
        let report = self.report(state, asker, stuck.bytes, shortage);
        let needed_bytes =
            shortage.missing_bytes.saturating_sub(self.dying_bytes(state, shortage.account, now));
        let suspects =
            suspects(state, shortage.account, Victims::QueriesAndLoads, Account::held_bytes);
        // Others are not cancelled unless they alone could make the room.
        let others = suspects.clone().filter(|suspect| suspect.id != asker.id);
        let victim = policy::choose_victim(others, needed_bytes)
            .and(policy::choose_victim(suspects, needed_bytes));
        match victim.filter(|&id| id != asker.id).and_then(|id| state.registry.running.get(&id)) {
            Some(victim) => victim.cancel_because(CancelReason::Memory(report), effects),
            None => {
                let error = MemoryError::LimitExceeded(Arc::new(report));
                if asker.kind.is_expendable() {
                    asker.cancel(error, effects);
                } else if let Some(waiter) = state.waiters.get_mut(&stuck.ticket) {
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
            let revocation = self.plan_revocation(state, task, &shortage, now);
            // Reservations that are not allocated yet endanger nobody.
            let excess_bytes = (shortage.account.flushed_bytes())
                .saturating_sub(shortage.limit_bytes + revocation.freeing_bytes());
            revocation.request("measured use passed a limit", effects);
            if excess_bytes == 0 || is_dynamic_share(task, &shortage) {
                return;
            }
            let report = self.report(state, task, 0, &shortage);
            if !std::ptr::eq(shortage.account, **task.account) {
                cancel_one(
                    state,
                    shortage.account,
                    Victims::QueriesAndLoads,
                    excess_bytes,
                    |_| report,
                    effects,
                );
            } else if task.kind != TaskKind::Global {
                task.cancel(MemoryError::LimitExceeded(Arc::new(report)), effects);
            }
        });
        self.notify();
    }

    /// For the collector: cancels one task, unless what is being freed covers `excess_bytes`.
    pub(crate) fn shed(
        &self,
        state: &State,
        victims: Victims,
        excess_bytes: usize,
        now: Instant,
        report: impl FnOnce(&Task) -> LimitReport,
        effects: &mut Effects,
    ) {
        let remaining = excess_bytes.saturating_sub(self.dying_bytes(state, &self.root, now));
        // Even a small spill is better than a cancellation.
        let revocation = self.revoke(state, &self.root, remaining, 0);
        let remaining = remaining.saturating_sub(revocation.freeing_bytes());
        revocation.request("the collector is about to cancel", effects);
        cancel_one(state, &self.root, victims, remaining, report, effects);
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

fn cancel_one(
    state: &State,
    level: &Account,
    victims: Victims,
    needed_bytes: usize,
    report: impl FnOnce(&Task) -> LimitReport,
    effects: &mut Effects,
) {
    let victim = policy::choose_victim(
        suspects(state, level, victims, Account::flushed_bytes),
        needed_bytes,
    );
    if let Some(victim) = victim.and_then(|id| state.registry.running.get(&id)) {
        victim.cancel_because(CancelReason::Memory(report(victim)), effects);
    }
}
