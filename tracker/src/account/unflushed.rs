//! Exact figures: an account's own, plus what all threads still hold back from it.

use smallvec::SmallVec;

use super::stack::untracked;
use super::table::{account, while_locked};
use super::{Account, counters};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};
use crate::sync::global;

global! {
    // Odd while frees are being claimed, which moves bytes from under a reader.
    static CLAIMS: AtomicUsize = AtomicUsize::new(0);
}

/// Credits the frees that threads hold back, so that limits see them even if those threads sleep.
pub(crate) fn claim_frees() {
    while_locked(|| {
        CLAIMS.fetch_add(1, AcqRel);
        counters::claim_frees();
        CLAIMS.fetch_add(1, AcqRel);
    });
}

/// It takes a lock only if it overlaps with [`claim_frees`].
pub(super) fn used_bytes(of: &'static Account) -> usize {
    let read = || Unflushed::collect().used_bytes(of);
    let (claims, bytes) = (CLAIMS.load(Acquire), read());
    if claims % 2 == 0 && CLAIMS.load(Acquire) == claims { bytes } else { while_locked(read) }
}

/// What all threads hold back at one moment.
pub(crate) struct Unflushed(SmallVec<[(&'static Account, isize); 16]>);

impl Unflushed {
    pub(crate) fn collect() -> Self {
        // Leaving the caller's scope also flushes its counters, so peaks are up to date too.
        untracked(|| {
            let entries = counters::unflushed().filter(|&(_, bytes)| bytes != 0);
            Self(entries.filter_map(|(owner, bytes)| Some((account(owner)?, bytes))).collect())
        })
    }

    pub(crate) fn used_bytes(&self, of: &'static Account) -> usize {
        let within = self.0.iter().filter(|(account, _)| account.is_within(of));
        let unflushed: isize = within.map(|(_, bytes)| bytes).sum();
        (of.used.load(Acquire) + unflushed).max(0) as usize
    }

    /// `of`'s used bytes and its peak.
    pub(crate) fn used_and_peak_bytes(&self, of: &'static Account) -> (usize, usize) {
        let used_bytes = self.used_bytes(of);
        (used_bytes, used_bytes.max(of.peak_bytes()))
    }
}
