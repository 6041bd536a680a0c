//! What idle tasks have lent of their minimums.
//!
//! A task waits for its trackers' minimums before it goes on. It gets its own back when that fits.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::account::{Demand, Shortage};
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{Registry, Scope, TaskCore};

/// By the id of the task that has lent.
#[derive(Default)]
pub(super) struct Loans(pub(super) BTreeMap<u64, Loan>);

#[derive(Default)]
pub(super) struct Loan {
    pub(super) task_bytes: usize,
    /// By the id of the tracker's account.
    trackers: BTreeMap<u32, (Weak<Scope>, usize)>,
    pub(super) was_asked_to_spill: bool,
}

impl Loan {
    fn live_trackers(&self) -> impl Iterator<Item = (Arc<Scope>, usize)> {
        self.trackers.values().filter_map(|(tracker, bytes)| Some((tracker.upgrade()?, *bytes)))
    }

    pub(super) fn take_from(&mut self, tracker: &Arc<Scope>) {
        let bytes = tracker.account.withdraw_minimum();
        if bytes > 0 {
            // An entry whose tracker is gone belongs to an earlier owner of the account.
            let earlier = self.trackers.remove(&tracker.account.id());
            let earlier = earlier.filter(|(tracker, _)| tracker.strong_count() > 0);
            let bytes = bytes + earlier.map_or(0, |(_, bytes)| bytes);
            self.trackers.insert(tracker.account.id(), (Arc::downgrade(tracker), bytes));
        }
    }

    pub(super) fn repay_task(&mut self, task: &TaskCore) -> Result<(), Shortage> {
        let bytes = task.account.bytes_to_restore_minimum(self.task_bytes);
        if bytes > 0 {
            task.account.shortage(bytes, Demand::Minimum).map_or(Ok(()), Err)?;
        }
        task.account.restore_minimum(std::mem::take(&mut self.task_bytes));
        Ok(())
    }
}

impl Loans {
    pub(super) fn forget_ended(&mut self, registry: &Registry) {
        self.0.retain(|id, _| registry.running.contains_key(id));
    }

    /// Withdraws the flexible minimums of all tasks if they exceed `capacity_bytes`. The capacity falls
    /// as code becomes resident, and nothing that a task allocates within its minimum is ever refused.
    pub(super) fn fit_minimums(&mut self, registry: &Registry, capacity_bytes: usize) {
        let tasks = || registry.running.values().filter(|task| task.is_flexible());
        if tasks().map(|task| task.account.minimum_bytes()).sum::<usize>() > capacity_bytes {
            for task in tasks() {
                task.has_lent.store(true, SeqCst);
                self.0.entry(task.id).or_default().task_bytes += task.account.withdraw_minimum();
            }
        }
    }

    /// What it takes to give the trackers of `task` their minimums back.
    pub(super) fn bytes_to_recall(&self, task: &TaskCore) -> usize {
        let trackers = self.0.get(&task.id).into_iter().flat_map(Loan::live_trackers);
        trackers.map(|(tracker, bytes)| tracker.account.bytes_to_restore_minimum(bytes)).sum()
    }

    /// Gives `task` its minimums back, or returns what it must reserve first.
    pub(super) fn recall(&mut self, task: &TaskCore, reserved_bytes: usize) -> Result<(), usize> {
        // It has woken, so nobody may wait for it to come to rest.
        self.0.entry(task.id).and_modify(|loan| loan.was_asked_to_spill = false);
        let bytes = self.bytes_to_recall(task);
        if bytes > reserved_bytes {
            return Err(bytes);
        }
        let mut loan = self.0.remove(&task.id).unwrap_or_default();
        loan.live_trackers().for_each(|(tracker, bytes)| tracker.account.restore_minimum(bytes));
        match loan.repay_task(task) {
            Ok(()) => task.has_lent.store(false, SeqCst),
            Err(_) => self.0.entry(task.id).or_default().task_bytes = loan.task_bytes,
        }
        Ok(())
    }
}
