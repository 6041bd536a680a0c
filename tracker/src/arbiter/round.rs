//! One pass over the waiters, oldest first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::deadlock::Blocked;
use super::{Outcome, Purpose, State};
use crate::account::{Account, Demand, Fullness, Promise, Shortage, UNLIMITED};
use crate::effects::Effects;
use crate::manager::Shared;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::store_load_order;
use crate::task::{Task, TaskKind};
use crate::tracker::Node;

/// The round stopped because caches must be given back before its next remedy.
pub(super) struct NeedsRelief {
    pub(super) missing_bytes: usize,
}

pub(super) fn try_promise(node: &Node, bytes: usize, demand: Demand) -> Result<Promise, Shortage> {
    loop {
        node.account.shortage(bytes, demand).map_or(Ok(()), Err)?;
        match node.account.promise(bytes, demand) {
            // Some other thread allocated in between, so the next check has news.
            (promise, Fullness::Overfull) => node.account.withdraw(promise),
            (promise, _) => return Ok(promise),
        }
    }
}

pub(super) fn run(
    manager: &Shared,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    relieved: bool,
) -> Result<(), NeedsRelief> {
    loop {
        let (blocked, contended) = judge_all(manager, state, effects, now, relieved)?;
        let Some(stuck) = manager.find_stuck(state, &blocked, now) else {
            manager.contended.store(contended, SeqCst);
            if !std::mem::replace(&mut state.was_contended, contended) && contended {
                manager.wake_collector();
            }
            return Ok(());
        };
        let Shortage { account, missing_bytes, .. } = stuck.waiter.shortage;
        if !relieved && manager.is_root(account) {
            return Err(NeedsRelief { missing_bytes });
        }
        // The victim's waiters must hear of it, and another limit may be stuck too.
        manager.break_deadlock(state, &stuck, now, effects);
    }
}

/// Returns the waiters that are blocked, and whether any waiter depends on memory being freed.
fn judge_all(
    manager: &Shared,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    relieved: bool,
) -> Result<(Vec<Blocked>, bool), NeedsRelief> {
    state.claims.drain(..).for_each(|account| account.claimed_bytes.store(0, Relaxed));
    let undecided = state.waiters.iter().filter(|(_, waiter)| waiter.outcome.is_none());
    let tickets: Vec<u64> = undecided.map(|(&ticket, _)| ticket).collect();
    manager.contended.store(!tickets.is_empty(), SeqCst);
    store_load_order();

    let mut round = Round {
        manager,
        state,
        effects,
        now,
        relieved,
        full_groups: BTreeSet::new(),
        full_levels: BTreeSet::new(),
        blocked: Vec::new(),
        contended: false,
    };
    for ticket in tickets {
        let verdict = round.judge(ticket)?;
        if let Some(waiter) = round.state.waiters.get_mut(&ticket) {
            match verdict {
                Verdict::Settle(outcome) => waiter.settle(outcome, now, round.effects),
                Verdict::Wait(reason) => waiter.keep_waiting(reason, now, round.effects),
            }
        }
    }
    Ok((round.blocked, round.contended))
}

enum Verdict {
    Settle(Outcome),
    Wait(&'static str),
}

struct Round<'a> {
    manager: &'a Shared,
    state: &'a mut State,
    effects: &'a mut Effects,
    now: Instant,
    relieved: bool,
    /// Groups in which an older task is queued. Tasks start in order.
    full_groups: BTreeSet<u32>,
    /// Limits under which an older task's minimum did not fit.
    full_levels: BTreeSet<u32>,
    blocked: Vec<Blocked>,
    contended: bool,
}

impl Round<'_> {
    fn judge(&mut self, ticket: u64) -> Result<Verdict, NeedsRelief> {
        let waiter = &self.state.waiters[&ticket];
        let (node, bytes, purpose) = (Arc::clone(&waiter.node), waiter.bytes, waiter.purpose);
        if let Err(error) = node.task.check_cancelled() {
            return Ok(Verdict::Settle(Outcome::Failed(error)));
        }
        match purpose {
            Purpose::Admission => self.judge_admission(&node, bytes),
            Purpose::Work(demand) => self.judge_work(ticket, &node, bytes, demand),
        }
    }

    fn judge_admission(&mut self, node: &Node, bytes: usize) -> Result<Verdict, NeedsRelief> {
        let task = &node.task;
        let levels = self.levels(task);
        if let Some(shortage) = self.never_fits(task, bytes) {
            return Ok(self.fail(node, bytes, shortage));
        }
        let group_id = task.group_id();
        if group_id.is_some_and(|id| self.full_groups.contains(&id))
            || !self.state.registry.has_slot_for(task)
        {
            self.full_groups.extend(group_id);
            return Ok(Verdict::Wait("its group has no free slot"));
        }
        let is_full = |level: &&Account| self.full_levels.contains(&level.id());
        if bytes > 0 && levels.iter().flatten().any(is_full) {
            self.full_groups.extend(group_id);
            return Ok(Verdict::Wait("an older task waits for its minimum"));
        }
        let promised = match bytes {
            // A task without a minimum starts however full the limits are.
            0 => Ok(node.account.promise(0, Demand::Minimum).0),
            _ => try_promise(node, bytes, Demand::Minimum),
        };
        match promised {
            Ok(promise) => {
                self.state.registry.start(task);
                Ok(Verdict::Settle(Outcome::Granted(promise)))
            }
            Err(shortage) => {
                let verdict = self.queue_for_minimum(node, bytes, shortage)?;
                // One that fails must not hold up its group until some later round.
                self.full_groups.extend(group_id.filter(|_| matches!(verdict, Verdict::Wait(_))));
                Ok(verdict)
            }
        }
    }

    fn levels(&self, task: &Task) -> [Option<&'static Account>; 3] {
        let group = task.group.as_ref().map(|group| *group.account);
        [Some(**task.account), group, Some(*self.manager.root)]
    }

    /// A limit over `task` that is smaller than the request.
    fn never_fits(&self, task: &Task, bytes: usize) -> Option<Shortage> {
        let too_small = |level: &&Account| {
            let limit_bytes = self.manager.nominal_limit(level);
            limit_bytes < UNLIMITED && bytes > limit_bytes
        };
        self.levels(task).into_iter().flatten().find(too_small).map(Shortage::at)
    }

    fn queue_for_minimum(
        &mut self,
        node: &Node,
        bytes: usize,
        shortage: Shortage,
    ) -> Result<Verdict, NeedsRelief> {
        // Only the process's own overhead is in the way, and no task's end will lower it.
        let is_global = |task: &Arc<Task>| task.kind == TaskKind::Global;
        if bytes > shortage.limit_bytes
            && (shortage.account.committed_bytes() == 0
                || self.state.registry.running.values().all(is_global))
        {
            self.relieve_first(&shortage, true)?;
            return Ok(self.fail(node, bytes, shortage));
        }
        self.make_room(node, bytes, &shortage, Demand::Minimum, false)?;
        self.full_levels.insert(shortage.account.id());
        self.contended = true;
        Ok(Verdict::Wait("its minimum is not free"))
    }

    fn judge_work(
        &mut self,
        ticket: u64,
        node: &Node,
        bytes: usize,
        demand: Demand,
    ) -> Result<Verdict, NeedsRelief> {
        let is_optional = demand == Demand::Optional;
        if !is_optional && self.state.is_paused(node, bytes, demand) {
            self.contended = true;
            return Ok(Verdict::Wait("the collector is freeing memory"));
        }
        let shortage = match try_promise(node, bytes, demand) {
            Ok(promise) => {
                self.state.pause.note_progress(&node.task);
                return Ok(Verdict::Settle(Outcome::Granted(promise)));
            }
            Err(shortage) => shortage,
        };
        if let Some(shortage) = self.never_fits(&node.task, bytes) {
            let declined = Verdict::Settle(Outcome::Declined);
            return Ok(if is_optional { declined } else { self.fail(node, bytes, shortage) });
        }

        let room_is_coming = self.make_room(node, bytes, &shortage, demand, !is_optional)?;
        let waiter = self.state.waiters.get_mut(&ticket);
        let since =
            waiter.map_or(self.now, |waiter| waiter.progress_at(shortage.missing_bytes, self.now));
        let timed_out =
            self.now.saturating_duration_since(since) >= self.manager.settings.wait_timeout;
        if is_optional && (timed_out || !room_is_coming) {
            return Ok(Verdict::Settle(Outcome::Declined));
        }
        if !is_optional && (timed_out || !room_is_coming) {
            self.blocked.push(Blocked {
                ticket,
                task: Arc::clone(&node.task),
                bytes,
                shortage,
                timed_out,
            });
        }
        self.contended = true;
        Ok(Verdict::Wait(self.manager.fullness_reason(&node.task, &shortage)))
    }

    /// Asks for revocations, and says whether enough memory is now on its way.
    fn make_room(
        &mut self,
        node: &Node,
        bytes: usize,
        shortage: &Shortage,
        demand: Demand,
        even_part: bool,
    ) -> Result<bool, NeedsRelief> {
        let mut revocation = self.manager.plan_revocation(
            self.state,
            &node.task,
            shortage,
            demand == Demand::Optional,
            self.now,
        );
        let covered = revocation.covers_shortage();
        if !covered {
            // Spilling a running task would not end this wait, and it would only fill up again.
            revocation.retain(|task| even_part && self.state.is_waiting(task));
        }
        self.relieve_first(shortage, !revocation.is_empty())?;
        revocation.request(self.manager.fullness_reason(&node.task, shortage), self.effects);
        if covered && !shortage.is_share {
            shortage.account.claimed_bytes.fetch_add(bytes, Relaxed);
            self.state.claims.push(shortage.account);
        }
        Ok(covered)
    }

    /// Stops the round if caches could end the shortage, or if something costlier is next.
    fn relieve_first(
        &self,
        shortage: &Shortage,
        costlier_is_next: bool,
    ) -> Result<(), NeedsRelief> {
        let Shortage { account, missing_bytes, .. } = *shortage;
        let may_help = costlier_is_next || self.manager.may_have_idle(account, missing_bytes);
        if !self.relieved && self.manager.is_root(account) && may_help {
            return Err(NeedsRelief { missing_bytes });
        }
        Ok(())
    }

    fn fail(&self, node: &Node, bytes: usize, shortage: Shortage) -> Verdict {
        let error = self.manager.refusal(self.state, &node.task, bytes, &shortage);
        Verdict::Settle(Outcome::Failed(error))
    }
}
