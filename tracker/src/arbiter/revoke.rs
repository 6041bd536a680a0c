//! The revocation scheduler: who is asked to spill, and how much.

use std::sync::Arc;
use std::time::Instant;

use super::policy::{self, Offer};
use super::{Purpose, State};
use crate::account::{Account, Shortage};
use crate::effects::{Effects, Event};
use crate::manager::Shared;
use crate::revocable::RevocableState;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{Task, TaskKind};

type Holder = Arc<RevocableState>;

fn is_ordinary(offer: &Offer<Holder>) -> bool {
    !offer.holder.is_last_resort.load(SeqCst)
}

/// Drops the offers of last resort, unless the others come to less than `needed_bytes`.
fn spare_last_resorts(offers: &mut Vec<Offer<Holder>>, needed_bytes: usize) {
    let ordinary = offers.iter().filter(|offer| is_ordinary(offer));
    if ordinary.map(|offer| offer.bytes).sum::<usize>() >= needed_bytes {
        offers.retain(is_ordinary);
    }
}

/// Requests that have been chosen and not yet made.
pub(super) struct Revocation {
    asks: Vec<(Holder, usize)>,
    /// Bytes that earlier requests and cancellations are about to free.
    coming_bytes: usize,
    missing_bytes: usize,
}

impl Revocation {
    /// What is about to be freed, these requests included.
    pub(super) fn freeing_bytes(&self) -> usize {
        self.coming_bytes + self.asks.iter().map(|(_, bytes)| bytes).sum::<usize>()
    }

    pub(super) fn covers_shortage(&self) -> bool {
        self.freeing_bytes() >= self.missing_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.asks.is_empty()
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Task) -> bool) {
        self.asks.retain(|(holder, _)| keep(&holder.node.task));
    }

    pub(super) fn request(self, reason: &'static str, effects: &mut Effects) {
        for (holder, bytes) in self.asks {
            holder.requested_bytes.store(bytes, SeqCst);
            effects.wake(holder.waker.lock().take());
            let tracker = Arc::clone(&holder.node.label);
            effects.record(&holder.node.task, Event::AskedToSpill { tracker, bytes, reason });
        }
    }
}

impl State {
    pub(super) fn is_waiting(&self, task: &Task) -> bool {
        self.waiters.values().any(|waiter| {
            waiter.node.task.id == task.id
                && waiter.outcome.is_none()
                && waiter.purpose != Purpose::Admission
        })
    }

    /// What the holders under `level` could free for `asker`, and what they are freeing already.
    fn offers(&self, level: &Account, asker: Option<&Task>) -> (Vec<Offer<Holder>>, usize) {
        let (mut offers, mut coming_bytes) = (Vec::new(), 0);
        for holder in self.revocables.values() {
            let task = &holder.node.task;
            if !task.spill || task.is_cancelled() || !task.account.is_within(level) {
                continue;
            }
            let mut bytes = holder.bytes.load(SeqCst);
            if asker.is_none_or(|asker| asker.id != task.id) && task.account.minimum_bytes() > 0 {
                // What a task frees within its minimum stays held for it.
                bytes = bytes
                    .min(task.account.held_bytes().saturating_sub(task.account.minimum_bytes()));
            }
            let first_in_line =
                task.kind == TaskKind::Load && asker.is_none() || task.overcommit_bytes() > 0;
            match holder.requested_bytes.load(SeqCst) {
                0 if bytes > 0 => {
                    offers.push(Offer { holder: Arc::clone(holder), bytes, first_in_line })
                }
                requested_bytes => coming_bytes += requested_bytes,
            }
        }
        (offers, coming_bytes)
    }
}

impl Shared {
    /// What revocation under `level`, one of the limits over `task`, aims for.
    pub(super) fn target_bytes(&self, task: &Task, level: &Account) -> usize {
        match &task.group {
            Some(group) if std::ptr::eq(*group.account, level) => group.low_watermark_bytes(),
            _ if self.is_root(level) => policy::target_bytes(self.capacity_bytes()),
            _ => policy::target_bytes(level.limit()),
        }
    }

    pub(super) fn plan_revocation(
        &self,
        state: &State,
        asker: &Task,
        shortage: &Shortage,
        is_optional: bool,
        now: Instant,
    ) -> Revocation {
        let Shortage { account: level, limit_bytes, missing_bytes, is_share, .. } = *shortage;
        let (mut offers, revoking_bytes) = state.offers(level, Some(asker));
        let coming_bytes = revoking_bytes + self.dying_bytes(state, level, now);

        // When something that cannot spill fills a task's limit, the rest would spill in crumbs
        // for ever. An operator that holds a minimum has said that it can work in that little.
        let are_crumbs = |offers: &mut dyn Iterator<Item = &Offer<Holder>>| {
            let crumb_bytes = |offer: &Offer<Holder>| {
                (offer.holder.node.account.minimum_bytes() == 0).then_some(offer.bytes)
            };
            std::ptr::eq(level, **asker.account)
                && (offers.map(crumb_bytes).sum::<Option<usize>>())
                    .is_some_and(|bytes| bytes < policy::worthwhile_bytes(limit_bytes))
        };
        if is_optional {
            offers.retain(is_ordinary);
        } else if !are_crumbs(&mut offers.iter().filter(|offer| is_ordinary(offer))) {
            spare_last_resorts(&mut offers, missing_bytes.saturating_sub(coming_bytes));
        }
        let only_crumbs = are_crumbs(&mut offers.iter());
        let target_bytes = if is_share {
            policy::target_bytes(limit_bytes)
        } else {
            self.target_bytes(asker, level)
        };
        let goal_bytes = if coming_bytes >= missing_bytes || only_crumbs {
            0
        } else {
            missing_bytes - coming_bytes + limit_bytes.saturating_sub(target_bytes)
        };
        Revocation {
            asks: policy::choose_revocations(offers, goal_bytes),
            coming_bytes,
            missing_bytes,
        }
    }

    /// Revokes up to `goal_bytes` that no request waits for, from holders that are worth a spill.
    pub(crate) fn revoke_ahead(
        &self,
        state: &State,
        level: &Account,
        goal_bytes: usize,
        reason: &'static str,
        effects: &mut Effects,
    ) {
        let least_bytes = policy::worthwhile_bytes(self.nominal_limit(level));
        if goal_bytes > 0 {
            let is_worthwhile =
                |offer: &Offer<Holder>| offer.bytes >= least_bytes && is_ordinary(offer);
            self.revoke(state, level, goal_bytes, is_worthwhile).request(reason, effects);
        }
    }

    pub(super) fn revoke(
        &self,
        state: &State,
        level: &Account,
        goal_bytes: usize,
        may_ask: impl Fn(&Offer<Holder>) -> bool,
    ) -> Revocation {
        let (mut offers, coming_bytes) = state.offers(level, None);
        offers.retain(may_ask);
        let needed_bytes = goal_bytes.saturating_sub(coming_bytes);
        spare_last_resorts(&mut offers, needed_bytes);
        let asks = policy::choose_revocations(offers, needed_bytes);
        Revocation { asks, coming_bytes, missing_bytes: goal_bytes }
    }

    /// What cancelled tasks under `level` still hold, whether or not they have ended.
    pub(super) fn dying_bytes(&self, state: &State, level: &Account, now: Instant) -> usize {
        let running = state.registry.running.values();
        let running = running.map(|task| (task.cancelled_at(), &task.account));
        let ended = state.registry.ended.iter().map(|ended| (ended.cancelled_at, &ended.account));
        let dying = running.chain(ended).filter(|(cancelled_at, account)| {
            cancelled_at.is_some_and(|at| self.may_be_unwinding(at, now))
                && account.is_within(level)
        });
        dying.map(|(_, account)| account.held_bytes()).sum()
    }

    /// A task that takes as long as a whole wait to let go of its memory is no longer counted on.
    pub(super) fn may_be_unwinding(&self, since: Instant, now: Instant) -> bool {
        now.saturating_duration_since(since) < self.settings.wait_timeout
    }
}
