//! The revocation scheduler: which holders are asked to spill, and how much.
//!
//! Each function returns a [`Revocation`], which has no effect until it is requested. A *level* is an
//! account that has a limit: a task's, a group's or the root.

use std::sync::Arc;

use super::effects::{Effects, Event};
use super::policy::{self, Offer};
use super::state::View;
use crate::account::{Account, Shortage};
use crate::root::Root;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::task::{RevocableCore, TaskCore, TaskKind};

type Holder = Arc<RevocableCore>;

/// A level, and a task under it. If the level is that task's own, no other's holders are searched.
type Level<'a> = (&'a Account, Option<&'a TaskCore>);

/// Requests that have been chosen and not yet made.
#[derive(Default)]
#[must_use]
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

    pub(super) fn retain(&mut self, keep: impl Fn(&TaskCore) -> bool) {
        self.asks.retain(|(holder, _)| keep(&holder.scope.task));
    }

    pub(super) fn request(self, reason: &'static str, effects: &mut Effects) {
        for (holder, bytes) in self.asks {
            holder.requested_bytes.store(bytes, SeqCst);
            effects.wake(holder.waker.lock().take());
            let tracker = Arc::clone(&holder.scope.label);
            effects.record(&holder.scope.task, Event::AskedToSpill { tracker, bytes, reason });
        }
    }
}

/// How much a request needs its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Optional,
    Needed,
    /// It has long made no progress, so holders that were asked are no longer counted on.
    Stalled,
}

/// What to revoke so that `asker`'s request fits, and use falls to the limit's target.
pub(super) fn for_request(
    view: View<'_>,
    asker: &TaskCore,
    shortage: &Shortage,
    urgency: Urgency,
) -> Revocation {
    let Shortage { account: level, limit_bytes, missing_bytes, is_share, .. } = *shortage;
    let (mut offers, revoking_bytes) = offers(view, (level, Some(asker)), Some(asker));
    let coming_bytes = match urgency {
        Urgency::Stalled => 0,
        _ if asker.owns(level) => revoking_bytes,
        _ => revoking_bytes + view.unwinding_bytes(level),
    };

    // A task whose own limit is nearly all unspillable would spill a few bytes after every batch, so it
    // fails instead. A holder with a minimum is exempt: it has declared that it can work in little.
    let are_too_small = |offers: &mut dyn Iterator<Item = &Offer<Holder>>| {
        let bytes_without_minimum = |offer: &Offer<Holder>| {
            (offer.holder.scope.account.minimum_bytes() == 0).then_some(offer.bytes)
        };
        asker.owns(level)
            && (offers.map(bytes_without_minimum).sum::<Option<usize>>())
                .is_some_and(|bytes| bytes < policy::worthwhile_bytes(limit_bytes))
    };
    if urgency == Urgency::Optional {
        offers.retain(is_ordinary);
    } else if !are_too_small(&mut offers.iter().filter(|offer| is_ordinary(offer))) {
        spare_last_resorts(&mut offers, missing_bytes.saturating_sub(coming_bytes));
    }
    let target_bytes = match is_share {
        true => policy::target_bytes(limit_bytes),
        false => target_bytes(view.root, asker, level),
    };
    let goal_bytes = if coming_bytes >= missing_bytes || are_too_small(&mut offers.iter()) {
        0
    } else {
        missing_bytes - coming_bytes + limit_bytes.saturating_sub(target_bytes)
    };
    Revocation { asks: policy::choose_revocations(offers, goal_bytes), coming_bytes, missing_bytes }
}

/// Up to `goal_bytes` that no request waits for, from ordinary holders that are worth a spill.
pub(super) fn ahead_of_need(
    view: View<'_>,
    (level, task): Level<'_>,
    goal_bytes: usize,
) -> Revocation {
    if goal_bytes == 0 {
        return Revocation::default();
    }
    let least_bytes = policy::worthwhile_bytes(view.root.nominal_limit(level));
    up_to(view, (level, task), goal_bytes, |offer| offer.bytes >= least_bytes && is_ordinary(offer))
}

/// Up to `goal_bytes` from any holder, since even a small spill is better than a cancellation.
pub(super) fn before_cancelling(view: View<'_>, level: &Account, goal_bytes: usize) -> Revocation {
    up_to(view, (level, None), goal_bytes, |_| true)
}

/// All that the holders of `task` could free, within its minimum too.
pub(super) fn all_of(view: View<'_>, task: &TaskCore) -> Revocation {
    let (offers, _) = offers(view, (&task.account, Some(task)), Some(task));
    Revocation { asks: policy::choose_revocations(offers, usize::MAX), ..Revocation::default() }
}

/// How far `level` is above its target, if it has passed its pressure threshold.
pub(super) fn excess_bytes(root: &Root, task: &TaskCore, level: &Account) -> usize {
    let committed_bytes = level.committed_bytes();
    if committed_bytes <= level.pressure_bytes.load(Relaxed) {
        return 0;
    }
    committed_bytes.saturating_sub(target_bytes(root, task, level))
}

/// What revocation under `level`, one of the limits over `task`, aims for.
fn target_bytes(root: &Root, task: &TaskCore, level: &Account) -> usize {
    match &task.group {
        Some(group) if std::ptr::eq(*group.account, level) => group.low_watermark_bytes(),
        _ if root.is(level) => policy::target_bytes(root.capacity_bytes()),
        _ => policy::target_bytes(level.limit()),
    }
}

fn up_to(
    view: View<'_>,
    level: Level<'_>,
    goal_bytes: usize,
    may_ask: impl Fn(&Offer<Holder>) -> bool,
) -> Revocation {
    let (mut offers, coming_bytes) = offers(view, level, None);
    offers.retain(may_ask);
    let needed_bytes = goal_bytes.saturating_sub(coming_bytes);
    spare_last_resorts(&mut offers, needed_bytes);
    let asks = policy::choose_revocations(offers, needed_bytes);
    Revocation { asks, coming_bytes, missing_bytes: goal_bytes }
}

/// What the holders under `level` could free for `asker`, and what they are freeing already.
fn offers(
    view: View<'_>,
    (level, task): Level<'_>,
    asker: Option<&TaskCore>,
) -> (Vec<Offer<Holder>>, usize) {
    let (mut offers, mut coming_bytes) = (Vec::new(), 0);
    // A task's holders are neighbours, and share what it can free.
    let (mut last_id, mut most_bytes) = (0, 0);
    let tasks =
        task.filter(|task| task.owns(level)).map_or((0, u64::MAX), |task| (task.id, task.id));
    for (_, holder) in view.state.holders.range((tasks.0, 0)..=(tasks.1, u64::MAX)) {
        let task = &holder.scope.task;
        if !task.spill || task.is_cancelled() || !task.account.is_within(level) {
            continue;
        }
        if std::mem::replace(&mut last_id, task.id) != task.id {
            let minimum_bytes = task.account.minimum_bytes();
            // What a task frees within its minimum stays held for it.
            most_bytes = match asker.is_none_or(|asker| asker.id != task.id) && minimum_bytes > 0 {
                true => task.account.held_bytes().saturating_sub(minimum_bytes),
                false => usize::MAX,
            };
        }
        let bytes = holder.bytes.load(SeqCst).min(most_bytes);
        let first_in_line =
            task.kind == TaskKind::Load && asker.is_none() || task.overcommit_bytes() > 0;
        if bytes > 0 && holder.requested_bytes.load(SeqCst) == 0 {
            offers.push(Offer { holder: Arc::clone(holder), bytes, first_in_line });
        }
        let own_bytes = holder.coming_bytes().min(most_bytes);
        (coming_bytes, most_bytes) = (coming_bytes + own_bytes, most_bytes - own_bytes);
    }
    (offers, coming_bytes)
}

/// What `task`'s own holders could free.
pub(super) fn own_bytes(view: View<'_>, task: &TaskCore) -> usize {
    view.holders_of(task).map(|holder| holder.bytes.load(SeqCst)).sum()
}

/// What holders under `level` that have been asked already could free besides. They can be asked for
/// it only after they have finished, and until then it must keep a task from being cancelled.
pub(super) fn later_bytes(view: View<'_>, level: &Account) -> usize {
    let asked = view.state.holders.values().filter(|holder| {
        let task = &holder.scope.task;
        holder.requested_bytes.load(SeqCst) > 0
            && !task.is_cancelled()
            && task.account.is_within(level)
    });
    asked.map(|holder| holder.bytes.load(SeqCst).saturating_sub(holder.coming_bytes())).sum()
}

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
