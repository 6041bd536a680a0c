//! One pass over the waiters, oldest first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::cancel::Blocked;
use super::{Outcome, Purpose, State};
use crate::account::{Demand, Fullness, Shortage};
use crate::effects::Effects;
use crate::error::MemoryError;
use crate::manager::Shared;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::store_load_order;
use crate::tracker::Node;

/// The round stopped because caches must be given back before its next remedy.
pub(super) struct NeedsRelief {
    pub(super) missing_bytes: usize,
}

pub(super) fn try_promise(node: &Node, bytes: usize, demand: Demand) -> Result<(), Shortage> {
    loop {
        node.account.shortage(bytes, demand).map_or(Ok(()), Err)?;
        if node.account.promise(bytes, demand) != Fullness::Overfull {
            return Ok(());
        }
        // Some other thread allocated in between, so the next check has news.
        node.account.withdraw(bytes, demand);
    }
}

pub(super) fn run(
    manager: &Shared,
    state: &mut State,
    effects: &mut Effects,
    now: Instant,
    relieved: bool,
) -> Result<(), NeedsRelief> {
    state.claims.drain(..).for_each(|account| account.claimed_bytes.store(0, Relaxed));
    let undecided = state.waiters.iter().filter(|(_, waiter)| waiter.outcome.is_none());
    let tickets: Vec<u64> = undecided.map(|(&ticket, _)| ticket).collect();
    let was_contended = manager.contended.swap(!tickets.is_empty(), SeqCst);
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
    let Round { blocked, contended, .. } = round;
    if let Some(stuck) = manager.find_stuck(state, &blocked, now) {
        if !relieved && manager.is_root(stuck.shortage.account) {
            return Err(NeedsRelief { missing_bytes: stuck.shortage.missing_bytes });
        }
        manager.break_deadlock(state, stuck, now, effects);
        // The victim's waiters must hear of it, and another limit may be stuck too.
        return run(manager, state, effects, now, relieved);
    }
    manager.contended.store(contended, SeqCst);
    if contended && !was_contended {
        manager.wake_collector();
    }
    Ok(())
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
        let group = task.group.as_ref().map(|group| *group.account);
        let levels = [Some(**task.account), group, Some(*self.manager.root)];
        let too_small = |account: &&_| bytes > self.manager.nominal_limit(account);
        if let Some(account) = levels.into_iter().flatten().find(too_small) {
            let limit_bytes = account.limit();
            let missing_bytes = bytes - limit_bytes;
            return Ok(self.fail(
                node,
                bytes,
                Shortage { account, limit_bytes, missing_bytes, is_share: false },
            ));
        }
        let group_id = group.map(|group| group.id());
        if group_id.is_some_and(|id| self.full_groups.contains(&id))
            || !self.state.registry.has_slot_for(task)
        {
            self.full_groups.extend(group_id);
            return Ok(Verdict::Wait("its group has no free slot"));
        }
        if bytes > 0 {
            let behind_older =
                levels.iter().flatten().any(|level| self.full_levels.contains(&level.id()));
            if behind_older {
                self.full_groups.extend(group_id);
                return Ok(Verdict::Wait("an older task waits for its minimum"));
            }
            if let Err(shortage) = try_promise(node, bytes, Demand::Minimum) {
                self.full_groups.extend(group_id);
                return self.queue_for_minimum(node, bytes, shortage);
            }
        }
        self.state.registry.start(task);
        Ok(Verdict::Settle(Outcome::Granted))
    }

    fn queue_for_minimum(
        &mut self,
        node: &Node,
        bytes: usize,
        shortage: Shortage,
    ) -> Result<Verdict, NeedsRelief> {
        // With nothing held, only the process's own overhead is in the way, and no wait ends that.
        if shortage.account.committed_bytes() == 0 {
            self.relieve_first(&shortage, true)?;
            return Ok(self.fail(node, bytes, shortage));
        }
        self.make_room(node, bytes, &shortage, false)?;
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
        let Err(shortage) = try_promise(node, bytes, demand) else {
            self.state.pause.note_progress(&node.task);
            return Ok(Verdict::Settle(Outcome::Granted));
        };
        if bytes > self.manager.nominal_limit(shortage.account) {
            let declined = Verdict::Settle(Outcome::Declined);
            return Ok(if is_optional { declined } else { self.fail(node, bytes, shortage) });
        }

        let room_is_coming = self.make_room(node, bytes, &shortage, !is_optional)?;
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
        even_part: bool,
    ) -> Result<bool, NeedsRelief> {
        let mut revocation =
            self.manager.plan_revocation(self.state, &node.task, shortage, self.now);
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
        let report = self.manager.report(self.state, &node.task, bytes, &shortage);
        Verdict::Settle(Outcome::Failed(MemoryError::LimitExceeded(Arc::new(report))))
    }
}
