//! The open [`Lease`]s of one arbiter, which it closes whenever it needs exact figures.

use std::sync::{Arc, Weak};

use super::Arbiter;
use crate::account::{Grant, Lease, untracked};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::task::{Scope, push_weak};

/// One scope's lease, with all that a reservation needs to end. It has cache lines of its own.
#[repr(align(64))]
pub(crate) struct Lessee {
    pub(crate) lease: Lease,
    scope: Arc<Scope>,
    arbiter: Arc<Arbiter>,
    is_listed: AtomicBool,
    /// A grant that follows a `close` must not overtake another thread's that is still under way.
    closing: Mutex<()>,
}

impl Lessee {
    pub(crate) fn new(scope: &Arc<Scope>, arbiter: &Arc<Arbiter>) -> Arc<Self> {
        let (scope, arbiter) = (Arc::clone(scope), Arc::clone(arbiter));
        Arc::new(Self {
            lease: Lease::closed(),
            scope,
            arbiter,
            closing: Mutex::new(()),
            is_listed: AtomicBool::new(false),
        })
    }

    /// Opens the lease, unless a reservation waits for memory.
    pub(crate) fn open(self: &Arc<Self>) {
        let Arbiter { leases, has_paused, .. } = &*self.arbiter;
        if self.lease.spare_bytes().is_some() || has_paused.load(Relaxed) {
            return;
        }
        let mut listed = leases.listed.lock();
        // A round sets its flag and then reads this one, so it either closes this lease or is seen here.
        leases.any_listed.store(true, SeqCst);
        crate::sync::store_load_order();
        if !has_paused.load(SeqCst) && self.lease.open() && !self.is_listed.swap(true, Relaxed) {
            untracked(|| push_weak(&mut listed, self));
        }
    }

    pub(crate) fn close(&self) {
        let _closing = self.closing.lock();
        self.lease.close(&self.scope.account);
    }

    #[inline]
    pub(crate) fn release(&self, grant: Grant) {
        if !self.lease.give_back(&self.scope.account, grant) {
            self.release_unleased(grant);
        }
    }

    #[inline(never)]
    fn release_unleased(&self, grant: Grant) {
        self.scope.account.release(grant);
        self.arbiter.notify(&self.scope.task);
    }
}

impl Drop for Lessee {
    fn drop(&mut self) {
        self.close();
    }
}

#[derive(Default)]
pub(crate) struct Leases {
    listed: Mutex<Vec<Weak<Lessee>>>,
    any_listed: AtomicBool,
}

impl Leases {
    #[inline]
    pub(crate) fn close_all(&self) {
        if self.any_listed.load(SeqCst) {
            // Under the lock throughout, so that no caller returns while another is still closing.
            let mut listed = self.listed.lock();
            for lessee in std::mem::take(&mut *listed).iter().filter_map(Weak::upgrade) {
                lessee.is_listed.store(false, Relaxed);
                lessee.close();
            }
            self.any_listed.store(false, SeqCst);
        }
    }

    /// What closing them all would give back.
    pub(super) fn spare_bytes(&self) -> usize {
        let listed = self.listed.lock();
        listed.iter().filter_map(|lessee| lessee.upgrade()?.lease.spare_bytes()).sum()
    }
}
