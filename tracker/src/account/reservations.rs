//! The sum of an account's reservations, and the balance of them that is not allocated yet.
//!
//! Allocations lower the balance and frees raise it again, up to the sum of the grants. The
//! balance may go negative: a free must first make up for what was allocated beyond the grant.
//! Every method returns how the unspent part changed, so the caller can keep its sums exact.

use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicIsize, AtomicUsize};
use crate::sync::{constructor, store_load_order};

#[derive(Debug)]
pub(super) struct Reservations {
    granted: AtomicIsize,
    balance: AtomicIsize,
    /// Everything that was ever drawn, wrapping. Frees do not lower it.
    drawn: AtomicUsize,
}

impl Reservations {
    constructor! {
        pub(super) fn new() -> Self {
            Self {
                granted: AtomicIsize::new(0),
                balance: AtomicIsize::new(0),
                drawn: AtomicUsize::new(0),
            }
        }
    }

    pub(super) fn granted_bytes(&self) -> usize {
        self.granted.load(Relaxed) as usize
    }

    #[inline]
    pub(super) fn unspent_bytes(&self) -> usize {
        self.balance.load(Relaxed).max(0) as usize
    }

    /// What is left of `need` after drawing on this, or `None` if it is covered. A need of zero
    /// is covered only while something is unspent, so an empty request still meets the limits.
    #[inline]
    pub(super) fn uncovered(&self, need: usize) -> Option<usize> {
        let unspent = self.unspent_bytes();
        (unspent < need.max(1)).then(|| need - unspent)
    }

    /// What was allocated from the grants and not freed again.
    #[inline]
    pub(super) fn spent_bytes(&self) -> usize {
        (self.granted.load(Relaxed) - self.balance.load(Relaxed).max(0)).max(0) as usize
    }

    /// Names the present for [`drawn_since`](Self::drawn_since).
    #[inline]
    pub(super) fn mark(&self) -> usize {
        self.drawn.load(SeqCst)
    }

    /// Which grant an allocation drew on is unknown, so one that ends is assumed to have paid for
    /// everything drawn since its mark. That leaves the other grants the most.
    #[inline]
    pub(super) fn drawn_since(&self, mark: usize) -> usize {
        self.mark().wrapping_sub(mark)
    }

    /// Returns the grant's mark.
    #[inline]
    pub(super) fn grant(&self, bytes: usize) -> usize {
        let mark = self.mark();
        // `granted` goes first, or a concurrent `trim` would cut the new balance.
        self.granted.fetch_add(bytes as isize, SeqCst);
        let _ = self.balance.fetch_update(SeqCst, Relaxed, |old| Some(old.max(0) + bytes as isize));
        mark
    }

    /// Ends a grant of `bytes`, of which `untouched` are taken to be still in the balance.
    #[inline]
    pub(super) fn release(&self, bytes: usize, untouched: usize) -> isize {
        let untouched = untouched as isize;
        let take = |old: isize| (old > 0 && untouched > 0).then(|| (old - untouched).max(0));
        let taken =
            self.balance.fetch_update(SeqCst, Relaxed, take).map_or(0, |old| old.min(untouched));
        self.granted.fetch_sub(bytes as isize, SeqCst);
        taken + self.trim()
    }

    /// Applies an allocation (positive) or a free (negative), and returns the part that the balance
    /// covers. The accounts above have counted that part already.
    #[inline]
    pub(super) fn absorb(&self, bytes: isize) -> isize {
        if bytes == 0 || self.granted.load(Relaxed) == 0 {
            return 0;
        }
        if bytes > 0 {
            self.drawn.fetch_add(bytes as usize, SeqCst);
        }
        let old = self.balance.fetch_sub(bytes, SeqCst);
        let drawn = old.max(0) - (old - bytes).max(0);
        if bytes > 0 { drawn } else { drawn + self.trim() }
    }

    /// How much a free of `bytes` would add to the unspent part.
    pub(super) fn refill_bytes(&self, bytes: usize) -> usize {
        let balance = self.balance.load(Relaxed);
        ((balance + bytes as isize).min(self.granted.load(Relaxed)) - balance.max(0)).max(0)
            as usize
    }

    /// Cuts the balance down to the grants. A refill and a release each write one of the two
    /// and then read the other, so at least one of them sees an excess.
    #[inline]
    fn trim(&self) -> isize {
        store_load_order();
        loop {
            let balance = self.balance.load(SeqCst);
            let granted = self.granted.load(SeqCst);
            if balance <= granted {
                return 0;
            }
            if self.balance.compare_exchange(balance, granted, SeqCst, Relaxed).is_ok() {
                return balance - granted;
            }
        }
    }
}
