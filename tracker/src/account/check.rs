//! The limit check: whether a request fits on a chain, and where it does not. It only reads.

use super::{Account, Demand, MAX_LIMIT_BYTES};
use crate::sync::atomic::Ordering::Relaxed;

/// Revocation starts when commitments pass this part of a limit.
pub(crate) const fn pressure_bytes(limit_bytes: usize) -> usize {
    limit_bytes - limit_bytes / 10
}

/// Where on a chain a request does not fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortage {
    pub(crate) account: &'static Account,
    pub(crate) limit_bytes: usize,
    /// The part of the request that no reservation below covers.
    pub(crate) need_bytes: usize,
    pub(crate) missing_bytes: usize,
    /// The limit is the task's share of its group, not its own.
    pub(crate) is_share: bool,
}

impl Shortage {
    /// Names `account`'s limit for a report, with no request behind it.
    pub(crate) fn at(account: &'static Account) -> Self {
        let limit_bytes = account.limit();
        Self { account, limit_bytes, need_bytes: 0, missing_bytes: 0, is_share: false }
    }

    /// The missing bytes by the current figures, ignoring other waiters' claims.
    pub(crate) fn missing_bytes_now(&self) -> usize {
        (self.account.committed_bytes() + self.need_bytes).saturating_sub(self.limit_bytes)
    }
}

impl Account {
    /// On a task: whether `bytes` more fit on the whole chain, even if no reservation covers them. It is
    /// the usual case, and is cheaper than a search for a [`shortage`](Self::shortage).
    #[inline]
    pub(crate) fn has_ample_room(&'static self, bytes: usize) -> bool {
        if bytes > MAX_LIMIT_BYTES
            || self.committed_bytes() + bytes > self.share_bytes.load(Relaxed)
        {
            return false;
        }
        let mut account = self;
        loop {
            let wanted = account.committed_bytes() + account.claimed_bytes.load(Relaxed) + bytes;
            if wanted > account.pressure_bytes.load(Relaxed) || wanted > account.limit() {
                return false;
            }
            let Some(parent) = account.parent() else { return true };
            account = parent;
        }
    }

    /// Finds the lowest account of the chain that has no room for `bytes` more. A dynamic share
    /// is reported only if no limit above it is full too, since a task is never cancelled for one.
    #[inline]
    pub(crate) fn shortage(&'static self, bytes: usize, demand: Demand) -> Option<Shortage> {
        let mut need = bytes.min(MAX_LIMIT_BYTES + 1);
        let mut link = if demand == Demand::Minimum { self.parent() } else { Some(self) };
        let mut draws = matches!(demand, Demand::Allocation | Demand::Minimum);
        let (mut over_share, mut over_dynamic_share) = (None, None);
        while let Some(account) = link {
            if draws {
                need = account.reserved.uncovered(need)?;
            }
            let wanted = account.committed_bytes() + need;
            let limit_bytes = match demand {
                Demand::Optional => account.pressure_bytes.load(Relaxed).min(account.limit()),
                _ => account.limit(),
            };
            let claimed = match demand {
                Demand::Allocation => 0,
                _ => account.claimed_bytes.load(Relaxed),
            };
            let over = |wanted: usize, limit_bytes, is_share| {
                (wanted > limit_bytes).then(|| {
                    let missing_bytes = wanted - limit_bytes;
                    Shortage { account, limit_bytes, need_bytes: need, missing_bytes, is_share }
                })
            };
            if over_share.is_some() {
                match account.shares_above_bytes.load(Relaxed) {
                    0 => return over_share,
                    watermark if wanted > watermark => over_dynamic_share = over_share,
                    _ => {}
                }
            }
            if let Some(shortage) = over(wanted + claimed, limit_bytes, false) {
                return Some(shortage);
            }
            over_share = over(wanted, account.share_bytes.load(Relaxed), true);
            need = account.minimum.uncovered(need)?;
            draws = true;
            link = account.parent();
        }
        over_dynamic_share
    }

    /// Whether reservations on the chain cover `bytes`, so that they would add nothing to the root.
    pub(crate) fn is_covered(&'static self, bytes: usize, demand: Demand) -> bool {
        let chain = std::iter::successors(Some(self), |account| account.parent());
        let balances = chain.flat_map(|account| [&account.reserved, &account.minimum]);
        let own = match demand {
            Demand::Allocation => 0,
            Demand::Reservation | Demand::Optional => 1,
            Demand::Minimum => 2,
        };
        balances.skip(own).try_fold(bytes, |need, balance| balance.uncovered(need)).is_none()
    }
}
