//! The last reclaim step: which task is cancelled when nothing else can help, and with what error.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::deadlock::{Blocked, Stuck, is_dynamic_share};
use super::effects::{Effects, Event};
use super::policy::{self, Candidate};
use super::report::{self, Audience};
use super::revoke::{self, Urgency};
use super::state::View;
use crate::account::{Account, Shortage};
use crate::error::{CancelReason, LimitReport, MemoryError};
use crate::task::{Cancelled, Registry, TaskCore, TaskKind, TaskOutcome};

/// Cancels one task so that the first stuck waiter can go on, and fails the hopeless ones. Returns the
/// tickets and errors of waiters whose tasks may not be cancelled.
pub(super) fn break_deadlock(
    view: View<'_>,
    stuck: &Stuck<'_>,
    effects: &mut Effects,
) -> Vec<(u64, MemoryError)> {
    let (first, needed_bytes) = stuck.first;
    let all = candidates(view, first.shortage.account, Account::held_bytes)
        .filter(|candidate| !stuck.spared.contains(&candidate.id));
    // The asker fails instead if cancelling all the others would not make enough room.
    let others = all.clone().filter(|candidate| candidate.id != first.task.id);
    let victim = choose(view, others, needed_bytes).and(choose(view, all, needed_bytes));
    let victim = victim.filter(|victim| victim.id != first.task.id);

    // The hopeless tasks' memory may make a victim needless, which the next pass finds out.
    let first = Some((first, victim)).filter(|_| victim.is_none() || stuck.hopeless.is_empty());

    let mut refused = Vec::new();
    for (waiter, victim) in stuck.hopeless.iter().map(|&waiter| (waiter, None)).chain(first) {
        let Blocked { ticket, task: asker, shortage, bytes, .. } = waiter;
        let report = |audience| report::describe(view, asker, *bytes, shortage, audience);
        match victim {
            Some(victim) => to_free_memory(victim, report, view.now, effects),
            None if asker.kind.may_be_victim() => at_limit(asker, report, view.now, effects),
            None => refused.push((*ticket, report::refusal(view, asker, *bytes, shortage))),
        }
    }
    refused
}

/// For measured bytes that are past a limit over `task`: revokes, and cancels if that is not enough.
/// `unpurged_bytes` is what all tasks used before idle memory was reclaimed.
pub(super) fn past_limit(
    view: View<'_>,
    task: &TaskCore,
    shortage: &Shortage,
    unpurged_bytes: usize,
    effects: &mut Effects,
) {
    let (level, revocation) =
        (shortage.account, revoke::for_request(view, task, shortage, Urgency::Needed));
    // Reservations that are not allocated yet use no memory, so they do not count here.
    let freeing_bytes = revocation.freeing_bytes() + revoke::later_bytes(view, level);
    let used_bytes = level.flushed_bytes();
    // What was freed during the purge may still be resident, and has then lowered the process's limit.
    let is_sampled = view.root.is(level) && view.root.monitor.is_some();
    let freed_bytes = if is_sampled { unpurged_bytes.saturating_sub(used_bytes) } else { 0 };
    let excess_bytes =
        used_bytes.saturating_sub(shortage.limit_bytes + freeing_bytes + freed_bytes);
    revocation.request("measured use passed a limit", effects);
    if excess_bytes == 0
        || is_dynamic_share(task, shortage)
        || view.root.is(level) && view.root.caches.is_releasing()
    {
        return;
    }
    let report = |audience| report::describe(view, task, 0, shortage, audience);
    if !task.owns(level) {
        // A task that reserved what it holds is not at fault, however large it is.
        let victim = [Account::unreserved_bytes, Account::flushed_bytes]
            .into_iter()
            .find_map(|bytes_of| choose(view, candidates(view, level, bytes_of), excess_bytes));
        if let Some(victim) = victim {
            to_free_memory(victim, report, view.now, effects);
        }
    } else if task.kind != TaskKind::Global {
        at_limit(task, report, view.now, effects);
    }
}

/// Cancels tasks that are past their timeout, and returns the time until the next one is.
pub(super) fn overdue(registry: &mut Registry, now: Instant, effects: &mut Effects) -> Duration {
    while let Some(&(deadline, id)) = registry.deadlines.first() {
        if deadline > now {
            return deadline - now;
        }
        registry.deadlines.pop_first();
        if let Some(task) = registry.task(id) {
            let reason = || CancelReason::TimedOut(deadline - task.submitted_at);
            cancel(
                task,
                TaskOutcome::TimedOut,
                |_| task.cancellation_error(reason()),
                now,
                effects,
            );
        }
    }
    Duration::MAX
}

pub(super) fn on_request(
    task: &TaskCore,
    outcome: TaskOutcome,
    why: String,
    now: Instant,
    effects: &mut Effects,
) {
    let error = task.cancellation_error(CancelReason::Requested(why));
    cancel(task, outcome, |_| error.clone(), now, effects);
}

/// The running tasks under `level` that may be cancelled, each measured by `bytes_of`.
pub(super) fn candidates(
    view: View<'_>,
    level: &Account,
    bytes_of: fn(&Account) -> usize,
) -> impl Iterator<Item = Candidate> + Clone {
    let tasks = view.registry().running_within(level);
    tasks.filter(|task| task.kind.may_be_victim() && !task.is_cancelled()).map(move |task| {
        let (bytes, overcommit_bytes) = (bytes_of(&task.account), task.overcommit_bytes());
        Candidate { id: task.id, bytes, overcommit_bytes }
    })
}

pub(super) fn choose(
    view: View<'_>,
    candidates: impl Iterator<Item = Candidate>,
    needed_bytes: usize,
) -> Option<&Arc<TaskCore>> {
    view.registry().running.get(&policy::choose_victim(candidates, needed_bytes)?)
}

pub(super) fn to_free_memory(
    victim: &TaskCore,
    report: impl Fn(Audience) -> LimitReport,
    now: Instant,
    effects: &mut Effects,
) {
    let error = |audience| victim.cancellation_error(CancelReason::Memory(report(audience)));
    cancel(victim, TaskOutcome::OutOfMemory, error, now, effects);
}

/// For a task whose own request cannot fit.
pub(super) fn at_limit(
    task: &TaskCore,
    report: impl Fn(Audience) -> LimitReport,
    now: Instant,
    effects: &mut Effects,
) {
    let error = |audience| MemoryError::LimitExceeded(Arc::new(report(audience)));
    cancel(task, TaskOutcome::OutOfMemory, error, now, effects);
}

fn cancel(
    task: &TaskCore,
    outcome: TaskOutcome,
    error: impl Fn(Audience) -> MemoryError,
    at: Instant,
    effects: &mut Effects,
) {
    let (for_task, for_host) = (error(Audience::Task(task.id)), error(Audience::Host));
    let is_out_of_memory = outcome == TaskOutcome::OutOfMemory;
    // First, since the task frees its memory as soon as it sees the cancellation. One that reports a
    // refusal as its failure may have done so already.
    if !task.is_cancelled() {
        task.note_failure(!is_out_of_memory || for_host.limit_report().is_some());
    }
    if task.cancel(Cancelled { for_task, for_host: for_host.clone(), outcome, at }) {
        effects.record(task, Event::Cancelled(for_host));
        effects.wake(task.live_workers().into_iter().map(Waker::from));
        effects.wake(task.listeners.wakers());
    }
}
