//! A round: one pass over the waiters, oldest first, that takes each through the reclaim steps.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::deadlock::{self, Blocked};
use super::effects::Effects;
use super::state::{State, View};
use super::waiters::{Outcome, Purpose};
use super::{Arbiter, cancel, report, revoke};
use crate::account::{Account, Demand, Shortage, UNLIMITED};
use crate::root::Root;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::store_load_order;
use crate::task::{Scope, TaskCore, TaskKind};

/// The round stopped, because idle memory must be reclaimed first, and that needs the lock released.
pub(super) struct ReclaimIdleFirst {
    pub(super) missing_bytes: usize,
}

pub(super) fn run(
    arbiter: &Arbiter,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    idle_is_reclaimed: bool,
) -> Result<(), ReclaimIdleFirst> {
    let root = &arbiter.root;
    loop {
        state.claims.drain(..).for_each(|account| account.claimed_bytes.store(0, Relaxed));
        let undecided = state.waiters.iter().filter(|(_, waiter)| waiter.outcome.is_none());
        let tickets: Vec<u64> = undecided.map(|(&ticket, _)| ticket).collect();
        arbiter.contended.store(!tickets.is_empty(), SeqCst);
        store_load_order();

        let (full_groups, full_levels, blocked, contended) = Default::default();
        let mut round = Round {
            root,
            state,
            effects,
            now,
            idle_is_reclaimed,
            full_groups,
            full_levels,
            blocked,
            contended,
        };
        tickets.into_iter().try_for_each(|ticket| round.serve(ticket))?;
        let Round { blocked, contended, .. } = round;

        let view = View { root, state, now };
        let Some(stuck) = deadlock::find_stuck(view, &blocked) else {
            arbiter.contended.store(contended, SeqCst);
            if !std::mem::replace(&mut state.was_contended, contended) && contended {
                arbiter.wake_timer();
            }
            return Ok(());
        };
        let Shortage { account, missing_bytes, .. } = stuck.waiter.shortage;
        if !idle_is_reclaimed && root.is(account) {
            return Err(ReclaimIdleFirst { missing_bytes });
        }
        // The next pass fails the victim's waiters, and finds any other limit that is stuck.
        if let Some(error) = cancel::break_deadlock(view, &stuck, effects)
            && let Some(waiter) = state.waiters.get_mut(&stuck.waiter.ticket)
        {
            waiter.settle(Outcome::Failed(error), now, effects);
        }
    }
}

enum Decision {
    Settle(Outcome),
    Wait(&'static str),
}

struct Round<'a> {
    root: &'a Root,
    state: &'a mut State,
    effects: &'a mut Effects,
    now: Instant,
    idle_is_reclaimed: bool,
    /// Groups in which an older task is queued. Tasks start in order.
    full_groups: BTreeSet<u32>,
    /// Limits under which an older task's minimum did not fit.
    full_levels: BTreeSet<u32>,
    blocked: Vec<Blocked>,
    /// Some waiter depends on memory being freed.
    contended: bool,
}

impl Round<'_> {
    fn view(&self) -> View<'_> {
        View { root: self.root, state: self.state, now: self.now }
    }

    fn serve(&mut self, ticket: u64) -> Result<(), ReclaimIdleFirst> {
        let waiter = &self.state.waiters[&ticket];
        let (scope, bytes) = (Arc::clone(&waiter.scope), waiter.bytes);
        let decision = match (scope.task.check_cancelled(), waiter.purpose) {
            (Err(error), _) => Decision::Settle(Outcome::Failed(error)),
            (_, Purpose::Admission) => self.admit(&scope, bytes)?,
            (_, Purpose::Work(demand)) => self.reserve(ticket, &scope, bytes, demand)?,
        };
        if let Some(waiter) = self.state.waiters.get_mut(&ticket) {
            match decision {
                Decision::Settle(outcome) => waiter.settle(outcome, self.now, self.effects),
                Decision::Wait(reason) => waiter.keep_waiting(reason, self.now, self.effects),
            }
        }
        Ok(())
    }

    /// Starts a queued task, if its group has a slot and its minimum of `bytes` fits.
    fn admit(&mut self, scope: &Scope, bytes: usize) -> Result<Decision, ReclaimIdleFirst> {
        let task = &scope.task;
        if let Some(shortage) = self.never_fits(task, bytes) {
            return Ok(self.fail(task, bytes, shortage));
        }
        let group_id = task.group_id();
        let decision = if group_id.is_some_and(|id| self.full_groups.contains(&id))
            || !self.state.registry.has_slot_for(task)
        {
            Decision::Wait("its group has no free slot")
        } else if bytes > 0 && task.levels().any(|level| self.full_levels.contains(&level.id())) {
            Decision::Wait("an older task waits for its minimum")
        } else {
            let granted = match bytes {
                // A task without a minimum starts however full the limits are.
                0 => Ok(scope.account.grant(0, Demand::Minimum).0),
                _ => scope.account.try_grant(bytes, Demand::Minimum),
            };
            match granted {
                Ok(grant) => {
                    self.state.registry.start(task);
                    Decision::Settle(Outcome::Granted(grant))
                }
                Err(shortage) => self.queue_for_minimum(task, bytes, shortage)?,
            }
        };
        self.full_groups.extend(group_id.filter(|_| matches!(decision, Decision::Wait(_))));
        Ok(decision)
    }

    fn queue_for_minimum(
        &mut self,
        task: &TaskCore,
        bytes: usize,
        shortage: Shortage,
    ) -> Result<Decision, ReclaimIdleFirst> {
        // Only the process's own overhead is in the way, and no task's end will lower it.
        let is_global = |task: &Arc<TaskCore>| task.kind == TaskKind::Global;
        if bytes > shortage.limit_bytes
            && (shortage.account.committed_bytes() == 0
                || self.state.registry.running.values().all(is_global))
        {
            self.reclaim_idle_first(&shortage, true)?;
            return Ok(self.fail(task, bytes, shortage));
        }
        self.reclaim(task, bytes, &shortage, Demand::Minimum, false)?;
        self.full_levels.insert(shortage.account.id());
        self.contended = true;
        Ok(Decision::Wait("its minimum is not free"))
    }

    /// Grants a running task's request, or reclaims memory for it.
    fn reserve(
        &mut self,
        ticket: u64,
        scope: &Scope,
        bytes: usize,
        demand: Demand,
    ) -> Result<Decision, ReclaimIdleFirst> {
        let (task, is_optional) = (&scope.task, demand == Demand::Optional);
        let State { pause, waiters, .. } = self.state;
        if !is_optional && pause.holds_back((scope, bytes, demand), waiters.values()) {
            self.contended = true;
            return Ok(Decision::Wait("the collector is freeing memory"));
        }
        let shortage = match scope.account.try_grant(bytes, demand) {
            Ok(grant) => {
                pause.note_progress(task);
                return Ok(Decision::Settle(Outcome::Granted(grant)));
            }
            Err(shortage) => shortage,
        };
        let declined = Decision::Settle(Outcome::Declined);
        if let Some(shortage) = self.never_fits(task, bytes) {
            return Ok(if is_optional { declined } else { self.fail(task, bytes, shortage) });
        }

        let room_is_coming = self.reclaim(task, bytes, &shortage, demand, !is_optional)?;
        let waiter = self.state.waiters.get_mut(&ticket);
        let since =
            waiter.map_or(self.now, |waiter| waiter.progress_at(shortage.missing_bytes, self.now));
        let timed_out = self.view().has_timed_out(since);
        if timed_out || !room_is_coming {
            if is_optional {
                return Ok(declined);
            }
            self.blocked.push(Blocked {
                ticket,
                task: Arc::clone(task),
                bytes,
                shortage,
                timed_out,
            });
        }
        self.contended = true;
        Ok(Decision::Wait(report::reason(self.root, task, &shortage)))
    }

    /// The reclaim steps that come before waiting: idle memory, then revocation. Says whether enough
    /// memory is now on its way. If it is not, only waiting tasks are revoked, and only with
    /// `revoke_waiting`.
    fn reclaim(
        &mut self,
        task: &TaskCore,
        bytes: usize,
        shortage: &Shortage,
        demand: Demand,
        revoke_waiting: bool,
    ) -> Result<bool, ReclaimIdleFirst> {
        let view = self.view();
        let mut revocation = revoke::for_request(view, task, shortage, demand == Demand::Optional);
        let covered = revocation.covers_shortage();
        if !covered {
            // Spilling a running task would not end this wait, and it would only fill up again.
            revocation.retain(|task| revoke_waiting && view.is_waiting(task));
        }
        self.reclaim_idle_first(shortage, !revocation.is_empty())?;
        revocation.request(report::reason(self.root, task, shortage), self.effects);
        if covered && !shortage.is_share {
            shortage.account.claimed_bytes.fetch_add(bytes, Relaxed);
            self.state.claims.push(shortage.account);
        }
        Ok(covered)
    }

    /// Stops the round if idle memory could end the shortage, or if a costlier step is next.
    fn reclaim_idle_first(
        &self,
        shortage: &Shortage,
        costlier_is_next: bool,
    ) -> Result<(), ReclaimIdleFirst> {
        let Shortage { account, missing_bytes, .. } = *shortage;
        let is_due = !self.idle_is_reclaimed
            && self.root.is(account)
            && (costlier_is_next || self.root.may_have_idle(missing_bytes));
        if is_due { Err(ReclaimIdleFirst { missing_bytes }) } else { Ok(()) }
    }

    /// A limit over `task` that is smaller than the request.
    fn never_fits(&self, task: &TaskCore, bytes: usize) -> Option<Shortage> {
        let too_small = |level: &&Account| {
            let limit_bytes = self.root.nominal_limit(level);
            limit_bytes < UNLIMITED && bytes > limit_bytes
        };
        task.levels().find(too_small).map(Shortage::at)
    }

    fn fail(&self, task: &TaskCore, bytes: usize, shortage: Shortage) -> Decision {
        Decision::Settle(Outcome::Failed(report::refusal(self.view(), task, bytes, &shortage)))
    }
}
