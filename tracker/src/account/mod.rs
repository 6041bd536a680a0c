//! The counters behind every scope.
//!
//! Accounts form chains: tracker, the trackers above it, task, group, root. A change is added to
//! each link directly, so no figure is a sum of others. Each link keeps two:
//!
//! - `used`: bytes of live blocks.
//! - `committed`: those, plus what is reserved and not yet allocated. Limits apply to this one.
//!
//! Everything here is lock-free and allocates nothing, because the allocator hook calls it.

mod allowance;
pub(crate) mod ledger;
mod table;

use std::sync::Weak;

use allowance::Allowance;
use crossbeam_utils::atomic::AtomicCell;
pub(crate) use table::{
    AccountPin, GuardPin, PROCESS, account, live_accounts, process_account, uncounted_account,
};

use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicIsize, AtomicU32, AtomicUsize};
use crate::sync::{Mutex, constructor};
use crate::tracker::Node;

/// Stands for "no limit". Far enough from `isize::MAX` that sums of a few never overflow.
pub(crate) const UNLIMITED: usize = isize::MAX as usize / 8;

/// The largest limit of a root or a group. Any request above it meets one of those, never
/// [`UNLIMITED`].
pub(crate) const MAX_LIMIT_BYTES: usize = UNLIMITED / 4;

/// The most that one thread holds back from an account's figures.
pub(crate) const MAX_BATCH_BYTES: usize = 1 << 20;

type Link = AtomicCell<Option<&'static Account>>;
const _: () = assert!(Link::is_lock_free());

/// How a request relates to what its own account has been promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    /// An allocation, which draws on the account's reservations and its minimum.
    Allocation,
    /// A reservation, which adds to the others and draws on the minimum.
    Reservation,
    /// A reservation that its owner can do without, so it must leave a limit's last tenth free.
    Optional,
    /// A minimum, which only the accounts above can cover.
    Minimum,
}

/// Where on a chain a request does not fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortage {
    pub(crate) account: &'static Account,
    pub(crate) limit_bytes: usize,
    /// The part of the request that no promise below covers.
    pub(crate) need_bytes: usize,
    pub(crate) missing_bytes: usize,
    /// The limit is the task's share of its group, not its own.
    pub(crate) is_share: bool,
}

impl Shortage {
    /// One that was not found by walking a chain, and only serves to be reported.
    pub(crate) fn at(account: &'static Account) -> Self {
        let limit_bytes = account.limit();
        Self { account, limit_bytes, need_bytes: 0, missing_bytes: 0, is_share: false }
    }

    /// What it lacks by the latest figures, if no other waiter had a claim.
    pub(crate) fn missing_bytes_now(&self) -> usize {
        (self.account.committed_bytes() + self.need_bytes).saturating_sub(self.limit_bytes)
    }
}

/// Bytes promised to an account. Its holder withdraws it once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Promise {
    pub(crate) bytes: usize,
    demand: Demand,
    mark: usize,
}

/// The fullest state that a commitment left any account of its chain in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fullness {
    Roomy,
    Pressed,
    Overfull,
}

/// One link of a chain. The counters come first; what follows them is mostly read.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Account {
    used: AtomicIsize,
    committed: AtomicIsize,
    reserved: Allowance,
    minimum: Allowance,
    pins: AtomicUsize,
    /// More pins, which only `first_thread` changes.
    first_thread_guards: AtomicUsize,
    /// On a task: what it allocated beyond its promises, less what it has freed since.
    unreserved: AtomicUsize,
    /// On a root: growth that may pass before resident memory is sampled again.
    pub(crate) bytes_until_sample: AtomicIsize,

    peak: AtomicIsize,
    pub(crate) limit_bytes: AtomicUsize,
    /// Revocation starts above this, ahead of any refusal.
    pub(crate) pressure_bytes: AtomicUsize,
    /// Memory being freed for the oldest waiter, which later reservations must leave alone.
    pub(crate) claimed_bytes: AtomicUsize,
    /// On a task: its share of its group.
    pub(crate) share_bytes: AtomicUsize,
    /// On a group: its tasks' shares apply above this. Zero for fixed shares.
    pub(crate) shares_above_bytes: AtomicUsize,
    id: AtomicU32,
    parent: Link,
    /// `None` where the account is its own task, or its own root.
    task: Link,
    root: Link,
    /// On a task: the batch size of all its scopes.
    pub(crate) batch_bytes: AtomicU32,
    pub(crate) cancelled: AtomicBool,
    /// On a root: the collector has paused tasks.
    pub(crate) paused: AtomicBool,
    /// Stands for the first thread that entered the account with a guard.
    first_thread: AtomicUsize,
    /// Leads a safe point that knows only the account back to its task.
    pub(crate) node: Mutex<Weak<Node>>,
}

impl Account {
    constructor! {
        fn new(id: u32) -> Self {
            Self {
                used: AtomicIsize::new(0),
                committed: AtomicIsize::new(0),
                reserved: Allowance::new(),
                minimum: Allowance::new(),
                pins: AtomicUsize::new(0),
                first_thread_guards: AtomicUsize::new(0),
                unreserved: AtomicUsize::new(0),
                bytes_until_sample: AtomicIsize::new(isize::MAX),
                peak: AtomicIsize::new(0),
                limit_bytes: AtomicUsize::new(UNLIMITED),
                pressure_bytes: AtomicUsize::new(UNLIMITED),
                claimed_bytes: AtomicUsize::new(0),
                share_bytes: AtomicUsize::new(UNLIMITED),
                shares_above_bytes: AtomicUsize::new(UNLIMITED),
                id: AtomicU32::new(id),
                parent: Link::new(None),
                task: Link::new(None),
                root: Link::new(None),
                batch_bytes: AtomicU32::new(MAX_BATCH_BYTES as u32),
                cancelled: AtomicBool::new(false),
                paused: AtomicBool::new(false),
                first_thread: AtomicUsize::new(0),
                node: Mutex::new(Weak::new()),
            }
        }
    }

    /// Prepares an idle account for a new owner. Its counters are zero already.
    fn reopen(&self, parent: Option<&'static Account>, is_tracker: bool) {
        self.parent.store(parent);
        self.root.store(parent.map(Account::root));
        self.task.store(parent.filter(|_| is_tracker).map(Account::task));
        self.peak.store(0, Relaxed);
        self.unreserved.store(0, Relaxed);
        self.bytes_until_sample.store(isize::MAX, Relaxed);
        self.claimed_bytes.store(0, Relaxed);
        for limit in
            [&self.limit_bytes, &self.pressure_bytes, &self.share_bytes, &self.shares_above_bytes]
        {
            limit.store(UNLIMITED, Relaxed);
        }
        self.batch_bytes.store(MAX_BATCH_BYTES as u32, Relaxed);
        self.cancelled.store(false, Relaxed);
        self.paused.store(false, Relaxed);
        self.first_thread.store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    #[inline]
    fn parent(&self) -> Option<&'static Account> {
        self.parent.load()
    }

    #[inline]
    pub(crate) fn task(&'static self) -> &'static Account {
        self.task.load().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn root(&'static self) -> &'static Account {
        self.root.load().unwrap_or(self)
    }

    /// Whether `self` is `ancestor` or lies below it.
    pub(crate) fn is_within(&'static self, ancestor: &Account) -> bool {
        // The caller may hold no pin, so links can change under it. The bound ends a cycle.
        let chain = std::iter::successors(Some(self), |account| account.parent());
        chain.take(1 << 16).any(|account| std::ptr::eq(account, ancestor))
    }

    /// Live bytes, without what threads still hold back.
    pub(crate) fn flushed_bytes(&self) -> usize {
        self.used.load(Acquire).max(0) as usize
    }

    /// Live bytes, with what threads still hold back.
    pub(crate) fn used_bytes(&'static self) -> usize {
        ledger::Pending::collect().used_bytes(self)
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        self.peak.load(Relaxed) as usize
    }

    #[inline]
    pub(crate) fn committed_bytes(&self) -> usize {
        self.committed.load(SeqCst).max(0) as usize
    }

    /// What the accounts above see of this one: its commitments, or its minimum if that is more.
    pub(crate) fn held_bytes(&self) -> usize {
        self.committed_bytes() + self.minimum.unspent_bytes()
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.held_bytes().saturating_sub(self.flushed_bytes())
    }

    /// On a root: whether `bytes` more would be too many to allocate on the last sample.
    #[inline]
    pub(crate) fn is_sample_due(&self, bytes: usize) -> bool {
        self.bytes_until_sample.load(Relaxed).max(0) as usize <= bytes
    }

    pub(crate) fn unreserved_bytes(&self) -> usize {
        self.unreserved.load(Relaxed)
    }

    pub(crate) fn minimum_bytes(&self) -> usize {
        self.minimum.promised_bytes()
    }

    /// Records blocks allocated (positive) or freed (negative) on the whole chain.
    pub(crate) fn add_used(&'static self, bytes: isize) {
        let task = self.task();
        let mut demand = bytes;
        let mut link = Some(self);
        while let Some(account) = link {
            // Once `used` is zero the account may be reused, so that write comes last.
            link = account.parent();
            demand -= account.reserved.absorb(demand);
            if demand != 0 {
                account.committed.fetch_add(demand, SeqCst);
                demand -= account.minimum.absorb(demand);
            }
            if std::ptr::eq(account, task) {
                let change = if bytes > 0 { demand } else { bytes };
                let changed =
                    |old: usize| Some(old.saturating_add_signed(change)).filter(|&new| new != old);
                let _ = account.unreserved.fetch_update(Relaxed, Relaxed, changed);
            }
            let used = account.used.fetch_add(bytes, AcqRel).wrapping_add(bytes);
            if bytes > 0 {
                if used > account.peak.load(Relaxed) {
                    account.peak.fetch_max(used, Relaxed);
                }
                if link.is_none() {
                    account.bytes_until_sample.fetch_sub(bytes, Relaxed);
                }
            }
        }
    }

    /// On a task: whether `bytes` more fit on the whole chain, even if no promise covers them. It is
    /// the usual case, and spares the search for a [`shortage`](Self::shortage).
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

    /// Finds the lowest account of the chain that has no room for `bytes` more. A share that only
    /// applies above a watermark comes last, so that it cannot hide a limit that always does.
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

    /// Whether promises on the chain cover `bytes`, so that they would add nothing to the root.
    pub(crate) fn is_covered(&'static self, bytes: usize, demand: Demand) -> bool {
        let chain = std::iter::successors(Some(self), |account| account.parent());
        let allowances = chain.flat_map(|account| [&account.reserved, &account.minimum]);
        let own = match demand {
            Demand::Allocation => 0,
            Demand::Reservation | Demand::Optional => 1,
            Demand::Minimum => 2,
        };
        allowances.skip(own).try_fold(bytes, |need, allowance| allowance.uncovered(need)).is_none()
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    /// Promises `bytes` to this account, whatever the limits. The caller holds a pin.
    #[inline]
    pub(crate) fn promise(&'static self, bytes: usize, demand: Demand) -> (Promise, Fullness) {
        let mark = self.allowance(demand).promise(bytes);
        (Promise { bytes, demand, mark }, self.add_committed(bytes as isize, demand))
    }

    /// Takes a promise back, as far as it has not been allocated. The caller holds a pin.
    #[inline]
    pub(crate) fn withdraw(&'static self, Promise { bytes, demand, mark }: Promise) {
        let unspent = self.allowance(demand).withdraw(bytes, mark);
        self.add_committed(-unspent, demand);
    }

    #[inline]
    fn allowance(&self, demand: Demand) -> &Allowance {
        if demand == Demand::Minimum { &self.minimum } else { &self.reserved }
    }

    #[inline]
    fn add_committed(&'static self, mut bytes: isize, demand: Demand) -> Fullness {
        let mut fullness = Fullness::Roomy;
        let mut draws = demand == Demand::Minimum;
        let mut link = if draws { self.parent() } else { Some(self) };
        while let Some(account) = link {
            if draws {
                bytes -= account.reserved.absorb(bytes);
            }
            if bytes == 0 {
                break;
            }
            let committed = (account.committed.fetch_add(bytes, SeqCst) + bytes).max(0) as usize;
            if committed > account.limit() {
                fullness = Fullness::Overfull;
            } else if committed > account.pressure_bytes.load(Relaxed) {
                fullness = fullness.max(Fullness::Pressed);
            }
            bytes -= account.minimum.absorb(bytes);
            draws = true;
            link = account.parent();
        }
        fullness
    }
}

/// The batch size that keeps each thread's error under 0.4% of a limit.
pub(crate) fn batch_bytes_for(limit_bytes: usize) -> usize {
    (limit_bytes / 256).clamp(1 << 10, MAX_BATCH_BYTES)
}
