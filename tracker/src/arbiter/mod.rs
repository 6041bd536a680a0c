//! Decides what happens to requests that do not fit.
//!
//! The remedies, in order: give back caches, revoke, wait for running tasks, cancel. There is no
//! arbiter thread. Whoever changes something that a waiter may depend on runs a round, under one
//! lock. A plain `free` cannot, because the allocator hook takes no lock, so the collector also
//! runs rounds while anyone waits.

mod cancel;
mod deadlock;
mod pause;
mod policy;
mod report;
mod revoke;
mod round;
mod waiters;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use cancel::Victims;
pub(crate) use pause::Pause;
pub(crate) use policy::pressure_bytes;
pub(crate) use report::Audience;
pub(crate) use waiters::{Outcome, Purpose};

use crate::account::{Account, Demand, Shortage};
use crate::error::MemoryError;
use crate::history::Recorder;
use crate::manager::Shared;
use crate::registry::Registry;
use crate::reservation::Reservation;
use crate::revocable::RevocableState;
use crate::scope::untracked;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::store_load_order;
use crate::tracker::Node;

/// How often caches are asked in a row, so that one that refills cannot keep a request waiting.
const RELIEF_PASSES: usize = 16;

/// Everything that the arbiter's lock guards.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) registry: Registry,
    pub(crate) revocables: BTreeMap<u64, Arc<RevocableState>>,
    /// By ticket, so oldest first.
    pub(crate) waiters: BTreeMap<u64, waiters::Waiter>,
    pub(crate) pause: Pause,
    pub(crate) history: Recorder,
    /// Accounts whose `claimed_bytes` the last round set.
    claims: Vec<&'static Account>,
    /// The last whole round left a waiter that depends on memory being freed.
    was_contended: bool,
}

impl Shared {
    /// Says that memory was freed, or that some task can now free more or less of it.
    #[inline]
    pub(crate) fn notify(&self) {
        // A round sets the flag and then reads the figures; the caller wrote them and reads the flag.
        store_load_order();
        if self.contended.load(SeqCst) {
            self.arbitrate();
        }
    }

    pub(crate) fn arbitrate(&self) {
        self.arbitrate_at(Instant::now());
    }

    pub(crate) fn arbitrate_at(&self, now: Instant) {
        let run = |relieved| {
            self.decide(|state, effects| round::run(self, state, effects, now, relieved))
        };
        // Each waiter may need more than the one before, and a cache may give less than asked.
        for _ in 0..RELIEF_PASSES {
            let Err(round::NeedsRelief { missing_bytes }) = run(false) else { return };
            if !self.relieve(missing_bytes) {
                break;
            }
        }
        // A cache that is still freeing, here or on another thread, has not had its turn yet. The
        // collector runs the next round, unless that thread does.
        if !self.caches.is_releasing() {
            let _ = run(true);
        }
    }

    /// The first remedy, which says if it helped. It runs hosts' code, so no lock may be held.
    pub(crate) fn relieve(&self, missing_bytes: usize) -> bool {
        untracked(|| {
            let purge = || self.watch.as_ref().map_or(0, |watch| watch.purge(self));
            let gained = purge();
            if gained >= missing_bytes {
                return true;
            }
            let released = self.caches.release(missing_bytes - gained);
            if released {
                // What the caches freed is resident until the heap lets go of it too.
                purge();
            }
            released
        })
    }

    pub(crate) fn is_root(&self, account: &Account) -> bool {
        std::ptr::eq(account, *self.root)
    }

    pub(crate) fn shortage_after_relief(
        &self,
        node: &Node,
        bytes: usize,
        demand: Demand,
    ) -> Option<Shortage> {
        for _ in 0..RELIEF_PASSES {
            let shortage = node.account.shortage(bytes, demand)?;
            // No cache is worth losing for a request that can never fit.
            if !self.is_root(shortage.account) || bytes > self.limit_bytes() {
                return Some(shortage);
            }
            if !self.relieve(shortage.missing_bytes) {
                break;
            }
        }
        node.account.shortage(bytes, demand)
    }

    /// The slow half of a reservation that may not wait.
    #[cold]
    pub(crate) fn reserve_or_refuse(
        &self,
        node: &Arc<Node>,
        bytes: usize,
    ) -> Result<Reservation, MemoryError> {
        let demand = Demand::Reservation;
        let granted = match self.shortage_after_relief(node, bytes, demand) {
            Some(shortage) => Err(shortage),
            // Under the lock, two that knocked each other out on the fast path take turns.
            None => self.decide(|_, _| round::try_promise(node, bytes, demand)),
        };
        match granted {
            Ok(promise) => Ok(Reservation::adopt(node, promise)),
            Err(shortage) => Err(self.refuse(node, bytes, shortage)),
        }
    }

    /// Builds the error for a request that may not wait, and starts making room for its next try.
    #[cold]
    pub(crate) fn refuse(&self, node: &Node, bytes: usize, shortage: Shortage) -> MemoryError {
        self.decide(|state, effects| {
            let revocation =
                self.plan_revocation(state, &node.task, &shortage, false, Instant::now());
            if revocation.covers_shortage() {
                revocation.request("a request was refused", effects);
            }
            self.refusal(state, &node.task, bytes, &shortage)
        })
    }

    /// Makes room ahead of a refusal, under each limit over `node` that is nearly full.
    #[cold]
    pub(crate) fn ease_pressure(&self, node: &Node) {
        let excess = |account: &Account| {
            let committed = account.committed_bytes();
            let pressed = committed > account.pressure_bytes.load(Relaxed);
            if pressed {
                committed.saturating_sub(self.target_bytes(&node.task, account))
            } else {
                0
            }
        };
        untracked(|| self.caches.release(excess(&self.root)));
        self.decide(|state, effects| {
            let group = node.task.group.as_ref().map(|group| *group.account);
            for level in [Some(**node.task.account), group, Some(*self.root)].into_iter().flatten()
            {
                self.revoke_ahead(state, level, excess(level), "a limit is nearly full", effects);
            }
        });
    }
}
