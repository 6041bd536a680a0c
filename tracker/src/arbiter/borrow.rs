//! Takes the unused minimums of [idle](super::idle) tasks for requests that do not fit.
//!
//! A task's own minimum goes first, then those of its trackers. A minimum beside a holder that has
//! something to spill is that holder's workspace, and goes only after the holder has spilled. No
//! queued task starts ahead of one that has woken and is still owed.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::effects::Effects;
use super::idle::SHORT_GRACE;
use super::loans::Loan;
use super::revoke::{self, Urgency};
use super::state::{State, View};
use crate::account::Shortage;
use crate::root::Root;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::store_load_order;
use crate::task::{Scope, TaskCore};

/// Repays the tasks that are no longer idle. Returns a limit over `queued` that has no room for that.
pub(super) fn repay_before(
    (root, state, now): (&Root, &mut State, Instant),
    queued: &TaskCore,
) -> Option<Shortage> {
    let view = View { root, state, now };
    let owed = view.state.loans.0.iter().filter(|(_, loan)| loan.task_bytes > 0);
    let owed = owed.filter_map(|(id, _)| view.registry().running.get(id));
    let awake: Vec<_> = owed.filter(|task| !view.is_idle_for(task, SHORT_GRACE)).cloned().collect();
    let mut shortages =
        awake.iter().filter_map(|task| state.loans.0.get_mut(&task.id)?.repay_task(task).err());
    shortages.find(|shortage| queued.account.is_within(shortage.account))
}

/// What can be had of an idle task, cheapest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    TaskMinimum,
    TrackerMinimums,
    Spill,
}

/// The idle tasks of one round, longest idle first, each with the last step that was taken for it.
pub(super) struct Lenders {
    tasks: Vec<(Arc<TaskCore>, Duration, Option<Step>)>,
    /// The kinds of request that found nothing, so that each waiter does not search them all again.
    exhausted: BTreeSet<(u32, Urgency, Duration)>,
}

impl Lenders {
    pub(super) fn find(view: View<'_>) -> Self {
        let running = view.registry().running.values();
        let idle = running.filter_map(|task| Some((view.idle(task)?.duration, task)));
        let mut lenders: Vec<_> =
            idle.map(|(duration, task)| (Arc::clone(task), duration, None)).collect();
        lenders.sort_by_key(|&(_, duration, _)| Reverse(duration));
        Self { tasks: lenders, exhausted: BTreeSet::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Takes what `asker` lacks from tasks that have been idle for `grace`. Says whether it got any.
    pub(super) fn borrow(
        &mut self,
        (root, state, now): (&Root, &mut State, Instant),
        (asker, shortage): (&TaskCore, &Shortage),
        (urgency, grace): (Urgency, Duration),
        effects: &mut Effects,
    ) -> bool {
        let kind = (shortage.account.id(), urgency, grace);
        if self.exhausted.contains(&kind) {
            return false;
        }
        let (mut taken_bytes, mut coming_bytes) = (0, 0);
        for step in [Step::TaskMinimum, Step::TrackerMinimums, Step::Spill] {
            let view = View { root, state, now };
            if step > Step::TaskMinimum && urgency == Urgency::Optional
                || step == Step::Spill && (self.is_empty() || any_is_spilling(view))
            {
                break;
            }
            for (task, duration, last_step) in &mut self.tasks {
                if taken_bytes + coming_bytes >= shortage.missing_bytes {
                    break;
                }
                if *duration < grace
                    || *last_step >= Some(step)
                    || task.id == asker.id
                    || !task.account.is_within(shortage.account)
                {
                    continue;
                }
                *last_step = Some(step);
                // A worker says that it runs and then reads the flag, so one side sees the other.
                task.has_lent.store(true, SeqCst);
                store_load_order();
                let mut loan = state.loans.0.remove(&task.id).unwrap_or_default();
                let (view, held_bytes) = (View { root, state, now }, task.account.held_bytes());
                if view.is_idle_for(task, grace) {
                    coming_bytes += take(view, task, step, &mut loan, effects);
                }
                taken_bytes += held_bytes.saturating_sub(task.account.held_bytes());
                state.loans.0.insert(task.id, loan);
            }
        }
        if taken_bytes + coming_bytes == 0
            && self.tasks.iter().all(|(task, ..)| task.id != asker.id)
        {
            self.exhausted.insert(kind);
        }
        taken_bytes > 0
    }
}

/// Whether a task that was asked to spill has yet to come to rest, and so to lend what it freed.
fn any_is_spilling(view: View<'_>) -> bool {
    let asked = view.state.loans.0.iter().filter(|(_, loan)| loan.was_asked_to_spill);
    let mut asked = asked.filter_map(|(id, _)| view.registry().running.get(id));
    asked.any(|task| !view.is_idle_for(task, SHORT_GRACE))
}

/// Returns what the step will free later.
fn take(
    view: View<'_>,
    task: &TaskCore,
    step: Step,
    loan: &mut Loan,
    effects: &mut Effects,
) -> usize {
    let mut coming_bytes = 0;
    match step {
        Step::TaskMinimum => {}
        // A grant would set it going before it could recall them.
        Step::TrackerMinimums if view.is_waiting(task) => {}
        Step::TrackerMinimums => take_from_trackers(view, task, loan),
        Step::Spill if std::mem::replace(&mut loan.was_asked_to_spill, true) => {}
        Step::Spill => {
            let revocation = revoke::all_of(view, task);
            if !revocation.is_empty() {
                coming_bytes = revocation.freeing_bytes() + task.account.reserved_bytes();
                task.account.note_activity();
            }
            revocation.request("it is idle, and its memory is needed", effects);
        }
    }
    loan.task_bytes += task.account.withdraw_minimum();
    coming_bytes
}

fn take_from_trackers(view: View<'_>, task: &TaskCore, loan: &mut Loan) {
    let parent_of = |scope: &Scope| scope.parent.as_ref().map(|parent| parent.account.id());
    let holders = view.holders_of(task).filter(|holder| holder.bytes.load(SeqCst) > 0);
    let workspaces: Vec<_> = holders.map(|holder| parent_of(&holder.scope)).collect();
    // Children are listed after their parents, whose minimums they draw on.
    for tracker in task.live_trackers().iter().rev() {
        if task.spill && workspaces.contains(&parent_of(tracker)) {
            continue;
        }
        loan.take_from(tracker);
    }
}
