//! A round takes waiters through the reclaim steps.
//!
//! A *full* round looks at every waiter, oldest first, and takes time in proportion to them. In a crowd
//! only the collector runs those. Other threads run a *quick* round, which grants what has come to
//! fit at the front of a few lines, and leaves the rest to the collector.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::borrow::{self, Lenders};
use super::deadlock::{self, Blocked};
use super::effects::Effects;
use super::idle::SHORT_GRACE;
use super::revoke::Urgency;
use super::state::{State, View};
use super::waiters::{Line, Outcome, Purpose};
use super::{Arbiter, cancel, report, revoke};
use crate::account::{Account, Demand, Shortage, UNLIMITED, claim_frees};
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Scope, TaskCore};

/// Under one limit, a full round plans a revocation for about so many waiters. The rest follow them.
const PLANS_PER_LIMIT: usize = 8;

/// How many of one task's waiters a quick round looks at.
const QUICK_WAITERS_PER_TASK: usize = 4;

/// The round stopped, because idle memory must be reclaimed first, and that needs the lock released.
pub(super) struct ReclaimIdleFirst {
    pub(super) missing_bytes: usize,
}

pub(super) fn run_full(
    arbiter: &Arbiter,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    idle_is_reclaimed: bool,
) -> Result<(), ReclaimIdleFirst> {
    let root = &arbiter.root;
    state.loans.forget_ended(&state.registry);
    loop {
        let claims = std::mem::take(&mut state.claims).into_values();
        claims.for_each(|(account, _)| account.claimed_bytes.store(0, Relaxed));
        arbiter.publish_waiters(state);
        if state.waiters.any_short() {
            claim_frees();
        }
        let unsettled = state.waiters.iter().filter(|(_, waiter)| waiter.outcome.is_none());
        let tickets: Vec<u64> = unsettled.map(|(ticket, _)| ticket).collect();
        let mut round = Round::new(arbiter, state, effects, now, Some(idle_is_reclaimed));
        tickets.into_iter().try_for_each(|ticket| round.serve(ticket))?;
        let blocked = round.blocked;

        let view = View { root, state, now };
        let Some(stuck) = deadlock::find_stuck(view, &blocked) else {
            arbiter.publish_waiters(state);
            return Ok(());
        };
        let mut shortages =
            stuck.hopeless.iter().chain([&stuck.first.0]).map(|waiter| waiter.shortage);
        if !idle_is_reclaimed
            && let Some(Shortage { missing_bytes, .. }) =
                shortages.find(|shortage| root.is(shortage.account))
        {
            return Err(ReclaimIdleFirst { missing_bytes });
        }
        // The next pass fails the victims' waiters, and finds any other limit that is stuck.
        for (ticket, error) in cancel::break_deadlock(view, &stuck, effects) {
            state.waiters.settle(ticket, Outcome::Failed(error), now, effects);
        }
    }
}

/// Serves the lines under the limits over `task`, then its own waiters and the `new` one.
pub(super) fn run_quick(
    arbiter: &Arbiter,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    (task, new): (&TaskCore, Option<u64>),
) {
    arbiter.publish_waiters(state);
    let own = state.waiters.of_task(task.id).map(|(ticket, _)| ticket);
    let own: Vec<u64> = own.take(QUICK_WAITERS_PER_TASK).chain(new).collect();
    let mut round = Round::new(arbiter, state, effects, now, None);
    task.levels().for_each(|level| round.serve_claimants(level));
    let lines = [Line::Reservation, Line::Minimum, Line::Group];
    // Only a full round stops for idle memory, so `serve` has no error here.
    for line in lines.into_iter().flat_map(|line| task.levels().map(move |level| line(level.id())))
    {
        let mut served = None;
        while let Some(first) =
            round.state.waiters.first_in(line).filter(|&first| Some(first) != served)
        {
            _ = round.serve(first);
            served = Some(first);
        }
    }
    own.into_iter().for_each(|ticket| _ = round.serve(ticket));
    arbiter.publish_waiters(state);
}

enum Decision {
    Settle(Outcome),
    Wait(Option<Line>, &'static str),
}

/// What a full round has found out about revocation under one limit.
#[derive(Clone, Copy, Default)]
struct Plans {
    covered: usize,
    uncovered: usize,
    /// The least shortage that it could not cover.
    least_uncovered_bytes: Option<usize>,
}

struct Round<'a> {
    arbiter: &'a Arbiter,
    state: &'a mut State,
    effects: &'a mut Effects,
    now: Instant,
    /// `None` in a quick round.
    idle_is_reclaimed: Option<bool>,
    plans: BTreeMap<(u32, Urgency, bool), Plans>,
    /// By account and grace: [`deadlock::Activity`] under each limit that a minimum waits for.
    activity: BTreeMap<(u32, Option<Duration>), deadlock::Activity>,
    /// Found when a request first does not fit.
    lenders: Option<Lenders>,
    /// It has closed the leases and claimed held-back frees, as it must before it fails a queued task.
    is_exact: bool,
    blocked: Vec<Blocked>,
}

impl<'a> Round<'a> {
    fn new(
        arbiter: &'a Arbiter,
        state: &'a mut State,
        effects: &'a mut Effects,
        now: Instant,
        idle_is_reclaimed: Option<bool>,
    ) -> Self {
        let (plans, activity, lenders, is_exact, blocked) = Default::default();
        Self {
            arbiter,
            state,
            effects,
            now,
            idle_is_reclaimed,
            plans,
            activity,
            lenders,
            is_exact,
            blocked,
        }
    }

    fn view(&self) -> View<'_> {
        View { root: &self.arbiter.root, state: self.state, now: self.now }
    }

    fn is_quick(&self) -> bool {
        self.idle_is_reclaimed.is_none()
    }

    /// For a quick round. Each waiter that has a claim under `level` sees only the older ones'.
    fn serve_claimants(&mut self, level: &Account) {
        let under_level = (level.id(), 0)..=(level.id(), u64::MAX);
        let claims: Vec<_> = self.state.claims.extract_if(under_level, |_, _| true).collect();
        if !claims.is_empty() {
            level.claimed_bytes.store(0, Relaxed);
        }
        for (key @ (_, ticket), claim @ (_, bytes)) in claims {
            _ = self.serve(ticket);
            if self.state.waiters.get_mut(ticket).is_some_and(|waiter| waiter.outcome.is_none()) {
                level.claimed_bytes.fetch_add(bytes, Relaxed);
                self.state.claims.insert(key, claim);
            }
        }
    }

    fn serve(&mut self, ticket: u64) -> Result<(), ReclaimIdleFirst> {
        let waiter = self.state.waiters.get_mut(ticket).filter(|waiter| waiter.outcome.is_none());
        let Some(waiter) = waiter else { return Ok(()) };
        #[cfg(test)]
        self.arbiter.visits.fetch_add(1, Relaxed);
        let (scope, bytes) = (Arc::clone(&waiter.scope), waiter.bytes);
        let decision = match (scope.task.check_cancelled(), waiter.purpose) {
            (Err(error), _) => Decision::Settle(Outcome::Failed(error)),
            (_, Purpose::Admission) => self.admit(ticket, &scope, bytes)?,
            (_, Purpose::Work(demand)) => self.reserve(ticket, &scope, bytes, demand)?,
        };
        let waiters = &mut self.state.waiters;
        match decision {
            Decision::Settle(outcome) => waiters.settle(ticket, outcome, self.now, self.effects),
            Decision::Wait(line, reason) => {
                waiters.put_in(ticket, line);
                if let Some(waiter) = waiters.get_mut(ticket) {
                    waiter.keep_waiting(reason, self.now, self.effects);
                }
            }
        }
        Ok(())
    }

    /// Starts a queued task, if its group has a slot and its minimum of `bytes` fits. Tasks start in order.
    fn admit(
        &mut self,
        ticket: u64,
        scope: &Scope,
        bytes: usize,
    ) -> Result<Decision, ReclaimIdleFirst> {
        let (task, State { waiters, registry, .. }) = (&scope.task, &*self.state);
        if let Some(shortage) = self.never_fits(task, bytes) {
            return Ok(self.fail(task, bytes, shortage));
        }
        // Those ahead of a nested task may be waiting for its outer task to end.
        let is_behind = |line: &Line| !task.is_nested() && waiters.is_anyone_before(ticket, *line);
        if task.group_id().map(Line::Group).as_ref().is_some_and(is_behind)
            || !task.is_nested() && !registry.has_slot_for(task)
        {
            return Ok(Decision::Wait(None, "its group has no free slot"));
        }
        let line = task.levels().map(|level| Line::Minimum(level.id())).find(is_behind);
        if bytes > 0 && line.is_some() {
            return Ok(Decision::Wait(line, "an older task waits for its minimum"));
        }
        if bytes > 0
            && !task.is_nested()
            && let Some(owed) =
                borrow::repay_before((&self.arbiter.root, self.state, self.now), task)
        {
            if !self.is_quick() && self.borrow(task, &owed, Urgency::Needed, SHORT_GRACE) {
                return self.admit(ticket, scope, bytes);
            }
            let line = Line::Minimum(owed.account.id());
            return Ok(Decision::Wait(Some(line), "a running task waits for its minimum"));
        }
        let try_grant = || match bytes {
            // A task without a minimum starts however full the limits are.
            0 => Ok(scope.account.grant(0, Demand::Minimum).0),
            _ => scope.account.try_grant(bytes, Demand::Minimum),
        };
        let granted = try_grant().or_else(|shortage| {
            // Running tasks keep their leases unless those are what is in the way.
            let leases = &self.arbiter.leases;
            if self.is_quick() || leases.spare_bytes() < shortage.missing_bytes {
                return Err(shortage);
            }
            leases.close_all();
            try_grant()
        });
        match granted {
            Ok(grant) => {
                self.state.registry.start(task);
                Ok(Decision::Settle(Outcome::Granted(grant)))
            }
            Err(shortage) => self.queue_for_minimum(ticket, scope, bytes, shortage),
        }
    }

    /// A task stays queued for as long as a spill, or the end of an active task, could make its room.
    fn queue_for_minimum(
        &mut self,
        ticket: u64,
        scope: &Scope,
        bytes: usize,
        shortage: Shortage,
    ) -> Result<Decision, ReclaimIdleFirst> {
        let (task, level) = (&scope.task, shortage.account);
        let wait = Decision::Wait(Some(Line::Minimum(level.id())), "its minimum is not free");
        if self.is_quick() {
            return Ok(wait);
        }
        let grace = match self.lenders().is_empty() {
            true => SHORT_GRACE,
            false => self.view().admission_grace(level),
        };
        if self.borrow(task, &shortage, Urgency::Needed, grace) {
            return self.admit(ticket, scope, bytes);
        }
        let since = self.progress_at(ticket, &shortage);
        let room_is_coming =
            self.reclaim(task, (ticket, bytes), &shortage, Urgency::Needed, false)?
                && !self.view().has_timed_out(since);
        let view = View { root: &self.arbiter.root, state: self.state, now: self.now };
        let least_bytes = task.least_minimum_bytes.filter(|&least_bytes| least_bytes < bytes);
        let grace = least_bytes.and(Some(grace));
        let activity = self.activity.entry((level.id(), grace));
        let activity = activity.or_insert_with(|| deadlock::activity(view, level, grace));
        let is_cut_at_once = task.is_nested() && least_bytes.is_some();
        if !is_cut_at_once && (room_is_coming || activity.could_free(view, &shortage)) {
            return Ok(wait);
        }
        if !std::mem::replace(&mut self.is_exact, true) {
            self.arbiter.leases.close_all();
            claim_frees();
            self.activity.clear();
            return self.admit(ticket, scope, bytes);
        }
        self.reclaim_idle_first(&shortage, true)?;
        if let (Some(least_bytes), Some(waiter)) = (least_bytes, self.state.waiters.get_mut(ticket))
        {
            let half_bytes = least_bytes.max(bytes / 2);
            waiter.bytes = half_bytes;
            return self.admit(ticket, scope, half_bytes);
        }
        Ok(self.fail(task, bytes, shortage))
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
        task.account.note_activity();
        let rivals = if self.is_quick() { 0 } else { usize::MAX };
        let State { pause, waiters, .. } = &mut *self.state;
        let is_held_back = !is_optional && {
            let rivals = waiters.iter().map(|(_, waiter)| waiter).take(rivals);
            pause.holds_back((scope, bytes, demand), rivals)
        };
        if is_held_back {
            return Ok(Decision::Wait(None, "the collector is freeing memory"));
        }
        let shortage = match scope.account.try_grant(bytes, demand) {
            Ok(grant) => {
                self.state.pause.note_progress(task);
                return Ok(Decision::Settle(Outcome::Granted(grant)));
            }
            Err(shortage) => shortage,
        };
        let declined = Decision::Settle(Outcome::Declined);
        if let Some(shortage) = self.never_fits(task, bytes) {
            return Ok(if is_optional { declined } else { self.fail(task, bytes, shortage) });
        }
        let reason = report::reason(&self.arbiter.root, task, &shortage);
        let wait = Decision::Wait(Some(Line::Reservation(shortage.account.id())), reason);
        if self.is_quick() {
            return Ok(wait);
        }

        let urgency = if is_optional { Urgency::Optional } else { Urgency::Needed };
        if self.borrow(task, &shortage, urgency, SHORT_GRACE) {
            return self.reserve(ticket, scope, bytes, demand);
        }
        let since = self.progress_at(ticket, &shortage);
        let room_is_coming =
            self.reclaim(task, (ticket, bytes), &shortage, urgency, !is_optional)?;
        let stalled_for = self.now.saturating_duration_since(since);
        if room_is_coming && !is_optional && stalled_for >= self.state.wait_timeout / 2 {
            self.reclaim(task, (ticket, 0), &shortage, Urgency::Stalled, true)?;
        }
        let timed_out = self.view().has_timed_out(since);
        if timed_out || !room_is_coming {
            if is_optional {
                return Ok(declined);
            }
            // Work ahead of a consumer can wait for it to come back.
            if !self.view().is_unread(task) {
                let task = Arc::clone(task);
                self.blocked.push(Blocked { ticket, task, bytes, shortage, timed_out });
            } else if let Some(waiter) = self.state.waiters.get_mut(ticket) {
                waiter.restart_timeout();
            }
        }
        Ok(wait)
    }

    fn lenders(&mut self) -> &mut Lenders {
        let view = View { root: &self.arbiter.root, state: self.state, now: self.now };
        self.lenders.get_or_insert_with(|| Lenders::find(view))
    }

    /// The first reclaim step. Says whether it freed anything, so that the request may fit now.
    fn borrow(
        &mut self,
        task: &TaskCore,
        shortage: &Shortage,
        urgency: Urgency,
        grace: Duration,
    ) -> bool {
        self.lenders();
        let Self { arbiter, state, effects, now, lenders, .. } = self;
        lenders.as_mut().is_some_and(|lenders| {
            lenders.borrow(
                (&arbiter.root, state, *now),
                (task, shortage),
                (urgency, grace),
                effects,
            )
        })
    }

    /// When the waiter last came closer to fitting.
    fn progress_at(&mut self, ticket: u64, shortage: &Shortage) -> Instant {
        let waiter = self.state.waiters.get_mut(ticket);
        waiter.map_or(self.now, |waiter| waiter.progress_at(shortage.missing_bytes, self.now))
    }

    /// The reclaim steps that come before waiting: idle memory, then revocation. Says whether enough
    /// memory is now on its way, and then claims `bytes` of it. If it is not, only waiting tasks are
    /// revoked, and only with `revoke_waiting`.
    fn reclaim(
        &mut self,
        task: &TaskCore,
        (ticket, bytes): (u64, usize),
        shortage: &Shortage,
        urgency: Urgency,
        revoke_waiting: bool,
    ) -> Result<bool, ReclaimIdleFirst> {
        let key = (shortage.account.id(), urgency, revoke_waiting);
        let (view, mut plans) = (self.view(), self.plans.get(&key).copied().unwrap_or_default());
        if plans.covered >= PLANS_PER_LIMIT {
            return Ok(true);
        }
        if plans.uncovered >= PLANS_PER_LIMIT {
            let from_others = shortage.missing_bytes.saturating_sub(revoke::own_bytes(view, task));
            if plans.least_uncovered_bytes.is_some_and(|bytes| from_others >= bytes) {
                return Ok(false);
            }
        }

        let mut revocation = revoke::for_request(view, task, shortage, urgency);
        let covered = revocation.covers_shortage();
        if covered {
            plans.covered += 1;
        } else {
            plans.uncovered += 1;
            // Anything above what was on offer is out of reach for the next waiter too.
            plans.least_uncovered_bytes = Some(revocation.freeing_bytes() + 1);
            // Spilling a running task would not end this wait, and it would only fill up again.
            revocation.retain(|task| revoke_waiting && view.is_waiting(task));
        }
        self.reclaim_idle_first(shortage, !revocation.is_empty())?;
        revocation.request(report::reason(&self.arbiter.root, task, shortage), self.effects);
        self.plans.insert(key, plans);
        if covered && !shortage.is_share {
            shortage.account.claimed_bytes.fetch_add(bytes, Relaxed);
            let claim = self.state.claims.entry((shortage.account.id(), ticket));
            claim.or_insert((shortage.account, 0)).1 += bytes;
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
        let is_due = self.idle_is_reclaimed == Some(false)
            && self.arbiter.root.is(account)
            && (costlier_is_next || self.arbiter.root.may_have_idle(missing_bytes));
        if is_due { Err(ReclaimIdleFirst { missing_bytes }) } else { Ok(()) }
    }

    /// A limit over `task` that is smaller than the request.
    fn never_fits(&self, task: &TaskCore, bytes: usize) -> Option<Shortage> {
        let too_small = |level: &&Account| {
            let limit_bytes = self.arbiter.root.nominal_limit(level);
            limit_bytes < UNLIMITED && bytes > limit_bytes
        };
        task.levels().find(too_small).map(Shortage::at)
    }

    fn fail(&self, task: &TaskCore, bytes: usize, shortage: Shortage) -> Decision {
        Decision::Settle(Outcome::Failed(report::refusal(self.view(), task, bytes, &shortage)))
    }
}
