//! Memory promised to an account and not yet allocated.
//!
//! Allocations lower the balance and frees raise it again, up to the sum of the promises. The
//! balance may go negative: a free must first make up for what was allocated beyond the promise.
//! Every method returns how the unspent part changed, so the caller can keep its sums exact.

use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicIsize, AtomicUsize};
use crate::sync::{constructor, store_load_order};

#[derive(Debug)]
pub(super) struct Allowance {
    promised: AtomicIsize,
    balance: AtomicIsize,
    /// Everything that was ever drawn, wrapping. Frees do not lower it.
    drawn: AtomicUsize,
}

impl Allowance {
    constructor! {
        pub(super) fn new() -> Self {
            Self {
                promised: AtomicIsize::new(0),
                balance: AtomicIsize::new(0),
                drawn: AtomicUsize::new(0),
            }
        }
    }

    pub(super) fn promised_bytes(&self) -> usize {
        self.promised.load(Relaxed) as usize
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

    /// Returns the mark that `withdraw` needs.
    #[inline]
    pub(super) fn promise(&self, bytes: usize) -> usize {
        let mark = self.drawn.load(SeqCst);
        // `promised` goes first, or a concurrent `trim` would cut the new balance.
        self.promised.fetch_add(bytes as isize, SeqCst);
        let _ = self.balance.fetch_update(SeqCst, Relaxed, |old| Some(old.max(0) + bytes as isize));
        mark
    }

    /// Ends a promise. Which promise an allocation drew on is unknown, so the others keep as much
    /// as they could have left: all but what nothing can have drawn since `mark`.
    #[inline]
    pub(super) fn withdraw(&self, bytes: usize, mark: usize) -> isize {
        let untouched = bytes.saturating_sub(self.drawn.load(SeqCst).wrapping_sub(mark)) as isize;
        let take = |old: isize| (old > 0 && untouched > 0).then(|| (old - untouched).max(0));
        let taken =
            self.balance.fetch_update(SeqCst, Relaxed, take).map_or(0, |old| old.min(untouched));
        self.promised.fetch_sub(bytes as isize, SeqCst);
        taken + self.trim()
    }

    /// Takes a change in demand, and returns the part that the accounts above need not see.
    #[inline]
    pub(super) fn absorb(&self, bytes: isize) -> isize {
        if bytes == 0 || self.promised.load(Relaxed) == 0 {
            return 0;
        }
        if bytes > 0 {
            self.drawn.fetch_add(bytes as usize, SeqCst);
        }
        let old = self.balance.fetch_sub(bytes, SeqCst);
        let drawn = old.max(0) - (old - bytes).max(0);
        if bytes > 0 { drawn } else { drawn + self.trim() }
    }

    /// Cuts the balance down to the promises. A refill and a withdrawal each write one of the two
    /// and then read the other, so at least one of them sees an excess.
    #[inline]
    fn trim(&self) -> isize {
        store_load_order();
        loop {
            let balance = self.balance.load(SeqCst);
            let promised = self.promised.load(SeqCst);
            if balance <= promised {
                return 0;
            }
            if self.balance.compare_exchange(balance, promised, SeqCst, Relaxed).is_ok() {
                return balance - promised;
            }
        }
    }
}
