//! A lease: spare reserved bytes of one account, from which reservations are cut with one atomic
//! operation and no write to the accounts above.
//!
//! The spare bytes are an ordinary grant, so limits count them. Whoever finds a limit nearly full
//! closes the leases first, which makes every figure exact again. Allocations can draw on the spare
//! bytes too, so a lease serves only while none of the account's grants is spent.

use super::{Account, Demand, Grant};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};

const CLOSED: usize = usize::MAX;

/// A lease keeps at most so many batches, which is an eighth of a small limit.
const MOST_BATCHES: usize = 32;

/// Each method takes the one account that the lease is for, which the caller has pinned.
#[derive(Debug)]
pub(crate) struct Lease {
    spare_bytes: AtomicUsize,
}

impl Lease {
    pub(crate) fn closed() -> Self {
        Self { spare_bytes: AtomicUsize::new(CLOSED) }
    }

    /// `None` while it is closed.
    #[inline]
    pub(crate) fn spare_bytes(&self) -> Option<usize> {
        Some(self.spare_bytes.load(Acquire)).filter(|&bytes| bytes != CLOSED)
    }

    #[inline]
    pub(crate) fn can_serve(account: &Account) -> bool {
        account.reserved.spent_bytes() == 0
    }

    /// Opens it with nothing to spare. It fills as reservations end.
    pub(crate) fn open(&self) -> bool {
        self.spare_bytes.compare_exchange(CLOSED, 0, AcqRel, Acquire).is_ok()
    }

    #[inline]
    pub(crate) fn take(&self, account: &Account, bytes: usize) -> Option<Grant> {
        let mark = Self::can_serve(account).then(|| account.reserved.mark())?;
        let less = |spare: usize| spare.checked_sub(bytes).filter(|_| spare != CLOSED);
        self.spare_bytes.fetch_update(AcqRel, Acquire, less).ok()?;
        Some(Grant { bytes, demand: Demand::Reservation, mark })
    }

    /// Ends `grant`, and keeps what was not allocated of it. Does nothing, and returns false, if the
    /// lease is closed or full.
    #[inline]
    pub(crate) fn give_back(&self, account: &'static Account, grant: Grant) -> bool {
        if grant.demand == Demand::Minimum {
            return false;
        }
        let reserved = &account.reserved;
        let spent_bytes =
            grant.bytes.min(reserved.drawn_since(grant.mark)).min(reserved.spent_bytes());
        let most_bytes = MOST_BATCHES * account.batch_bytes();
        let more = |spare: usize| {
            spare.checked_add(grant.bytes - spent_bytes).filter(|&spare| spare <= most_bytes)
        };
        let is_kept = self.spare_bytes.fetch_update(AcqRel, Acquire, more).is_ok();
        if is_kept && spent_bytes > 0 {
            account.add_committed(-reserved.release(spent_bytes, 0), Demand::Reservation);
        }
        is_kept
    }

    /// Gives the spare bytes back. Reservations that were cut from it end as any other does.
    pub(crate) fn close(&self, account: &'static Account) {
        let bytes = self.spare_bytes.swap(CLOSED, AcqRel);
        if bytes != CLOSED && bytes > 0 {
            account.add_committed(-account.reserved.release(bytes, bytes), Demand::Reservation);
        }
    }
}
