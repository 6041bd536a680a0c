//! Accounts and scopes: the counters, and which of them each thread is charging.
//!
//! Accounts form chains: tracker, the trackers above it, task, group, root. A change is added to
//! each link directly, so no figure is a sum of others. Each link keeps two:
//!
//! - `used`: bytes of live blocks.
//! - `committed`: those, plus what is reserved and not yet allocated. Limits apply to this one.
//!
//! This is all that the allocator [`hook`] needs, so counting takes no lock and allocates nothing.

mod check;
mod counters;
pub mod hook;
mod lease;
mod pin;
mod reservations;
pub(crate) mod sampling;
mod slots;
mod stack;
mod table;
mod unflushed;

pub(crate) use check::{Shortage, pressure_bytes};
use crossbeam_utils::atomic::AtomicCell;
pub(crate) use lease::Lease;
pub(crate) use pin::AccountPin;
use reservations::Reservations;
use sampling::Sampling;
pub use stack::{Entered, untracked};
pub(crate) use stack::{current_scope, flush, in_scope, is_admitted_at_once, thread_number};
pub(crate) use table::{process_account, retired_bytes, trim};
pub(crate) use unflushed::{Unflushed, claim_frees};

use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicIsize, AtomicU32, AtomicUsize};
use crate::sync::constructor;

/// Stands for "no limit". Far enough from `isize::MAX` that sums of a few never overflow.
pub(crate) const UNLIMITED: usize = isize::MAX as usize / 8;

/// The largest limit of a root or a group. Any request above it meets one of those, never
/// [`UNLIMITED`].
pub(crate) const MAX_LIMIT_BYTES: usize = UNLIMITED / 4;

/// The most that a host can report for one scope or holder. A thousand such add up without overflow.
pub(crate) const MAX_REPORTED_BYTES: usize = UNLIMITED >> 10;

/// The most that one thread holds back from an account's figures.
const MAX_BATCH_BYTES: usize = 1 << 20;

type Link = AtomicCell<Option<&'static Account>>;
const _: () = assert!(Link::is_lock_free());

/// What a request is for, which decides what it may draw on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word leaves no padding in a `Grant`, whose copying would stall the reservation's fast path.
#[repr(usize)]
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

/// One reservation or minimum of an account. Its holder must release it exactly once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) bytes: usize,
    demand: Demand,
    mark: usize,
}

/// How full the fullest account of a chain is after a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fullness {
    Roomy,
    UnderPressure,
    OverLimit,
}

/// One link of a chain. Counters that are written often come first, apart from the rest.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Account {
    used: AtomicIsize,
    committed: AtomicIsize,
    reserved: Reservations,
    minimum: Reservations,
    pins: AtomicUsize,
    /// Pins of scope guards on `first_thread`. Only that thread writes this.
    first_thread_guards: AtomicUsize,
    /// On a task: what it allocated beyond its reservations, less what it has freed since.
    unreserved: AtomicUsize,
    /// On a root: growth that may pass before resident memory is sampled again.
    pub(crate) bytes_until_sample: AtomicIsize,
    /// On a root: everything that was ever allocated, wrapping.
    pub(crate) allocated_bytes: AtomicUsize,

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
    /// On a task and a root: about what memweir keeps for the scopes under it.
    pub(crate) bookkeeping_bytes: AtomicUsize,
    /// Its index in the table, which is unique while it is pinned.
    id: AtomicU32,
    /// The id that its blocks carry.
    owner: AtomicU32,
    parent: Link,
    /// Adopts the blocks that outlive the account.
    heir: Link,
    /// `None` where the account is its own task, or its own root.
    task: Link,
    root: Link,
    /// On a task: the batch size of all its scopes.
    batch_bytes: AtomicU32,
    pub(crate) cancelled: AtomicBool,
    /// On a task: it has allocated or passed a safe point since the arbiter cleared this.
    pub(crate) is_active: AtomicBool,
    /// On a root: the collector has paused tasks.
    pub(crate) paused: AtomicBool,
    /// Identifies the first thread that entered the account with a guard.
    first_thread: AtomicUsize,
    pub(crate) sampling: Sampling,
    /// How often a reservation changed `committed`.
    #[cfg(all(test, not(memweir_loom)))]
    pub(crate) writes: AtomicUsize,
}

#[cfg(not(memweir_loom))]
#[allow(unsafe_code)]
// SAFETY: each field is of atomic numbers or flags, or is a `Link`, whose zero is `None`.
unsafe impl crate::sync::AllAtomic for Account {}

#[cfg(memweir_loom)]
impl Default for Account {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Account {
    constructor! {
        fn new(id: u32) -> Self {
            Self {
                used: AtomicIsize::new(0),
                committed: AtomicIsize::new(0),
                reserved: Reservations::new(),
                minimum: Reservations::new(),
                pins: AtomicUsize::new(0),
                first_thread_guards: AtomicUsize::new(0),
                unreserved: AtomicUsize::new(0),
                bytes_until_sample: AtomicIsize::new(isize::MAX),
                allocated_bytes: AtomicUsize::new(0),
                peak: AtomicIsize::new(0),
                limit_bytes: AtomicUsize::new(UNLIMITED),
                pressure_bytes: AtomicUsize::new(UNLIMITED),
                claimed_bytes: AtomicUsize::new(0),
                share_bytes: AtomicUsize::new(UNLIMITED),
                shares_above_bytes: AtomicUsize::new(UNLIMITED),
                bookkeeping_bytes: AtomicUsize::new(0),
                id: AtomicU32::new(id),
                owner: AtomicU32::new(id),
                parent: Link::new(None),
                heir: Link::new(None),
                task: Link::new(None),
                root: Link::new(None),
                batch_bytes: AtomicU32::new(MAX_BATCH_BYTES as u32),
                cancelled: AtomicBool::new(false),
                is_active: AtomicBool::new(false),
                paused: AtomicBool::new(false),
                first_thread: AtomicUsize::new(0),
                sampling: Sampling::new(),
                #[cfg(all(test, not(memweir_loom)))]
                writes: AtomicUsize::new(0),
            }
        }
    }

    /// Prepares an idle account for a new owner. Its counters are zero already.
    fn reopen(
        &self,
        parent: Option<&'static Account>,
        heir: Option<&'static Account>,
        is_tracker: bool,
    ) {
        self.heir.store(heir);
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
        self.is_active.store(true, Relaxed);
        self.paused.store(false, Relaxed);
        self.first_thread.store(0, Relaxed);
        self.sampling.reset();
    }

    #[inline]
    pub(crate) fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    #[inline]
    fn owner(&self) -> u32 {
        self.owner.load(Relaxed)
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
    #[inline]
    pub(crate) fn flushed_bytes(&self) -> usize {
        self.used.load(Acquire).max(0) as usize
    }

    /// Live bytes, with what threads still hold back.
    pub(crate) fn used_bytes(&'static self) -> usize {
        unflushed::used_bytes(self)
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

    /// On a root: whether resident memory must be sampled again before `bytes` more are allocated.
    #[inline]
    pub(crate) fn is_sample_due(&self, bytes: usize) -> bool {
        self.bytes_until_sample.load(Relaxed).max(0) as usize <= bytes
    }

    /// On a task: notes that it is doing something. It writes only after the arbiter has looked.
    #[inline]
    pub(crate) fn note_activity(&self) {
        if !self.is_active.load(Relaxed) {
            self.is_active.store(true, Relaxed);
        }
    }

    pub(crate) fn batch_bytes(&'static self) -> usize {
        self.task().batch_bytes.load(Relaxed) as usize
    }

    pub(crate) fn unreserved_bytes(&self) -> usize {
        self.unreserved.load(Relaxed)
    }

    pub(crate) fn minimum_bytes(&self) -> usize {
        self.minimum.granted_bytes()
    }

    /// Records blocks allocated (positive) or freed (negative) on the whole chain.
    pub(crate) fn add_used(&'static self, bytes: isize) {
        self.add_used_below(None, bytes);
    }

    /// Moves `bytes` to `heir`. The accounts that both chains share see no change in their use.
    fn move_used(&'static self, heir: &'static Account, bytes: usize) {
        let mut chain = std::iter::successors(Some(self), |account| account.parent());
        let shared = chain.find(|account| heir.is_within(account));
        let gained = heir.add_used_below(shared, bytes as isize);
        let change = gained + self.add_used_below(shared, -(bytes as isize));
        if let Some(shared) = shared {
            shared.add_committed(change, Demand::Allocation);
        }
    }

    /// Stops before `top`, and returns the part of `bytes` that no reservation below it covers.
    #[inline]
    fn add_used_below(&'static self, top: Option<&Account>, bytes: isize) -> isize {
        let task = self.task();
        let mut demand = bytes;
        let mut link = Some(self);
        while let Some(account) = link.filter(|&at| top.is_none_or(|top| !std::ptr::eq(at, top))) {
            // Once `used` is zero the account may be reused, so that write comes last.
            link = account.parent();
            demand -= account.reserved.absorb(demand);
            if demand != 0 {
                account.committed.fetch_add(demand, SeqCst);
                demand -= account.minimum.absorb(demand);
            }
            if std::ptr::eq(account, task) {
                if bytes > 0 {
                    account.note_activity();
                }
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
                    account.allocated_bytes.fetch_add(bytes as usize, Relaxed);
                }
            }
        }
        demand
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    /// Sets the limit, and the pressure threshold that goes with it.
    pub(crate) fn set_limit(&self, limit_bytes: usize) {
        let pressure =
            if limit_bytes < UNLIMITED { pressure_bytes(limit_bytes) } else { UNLIMITED };
        self.limit_bytes.store(limit_bytes, Relaxed);
        self.pressure_bytes.store(pressure, Relaxed);
    }

    /// On a task: sets the batch size that keeps each thread's error under 0.4% of `limit_bytes`.
    pub(crate) fn fit_batch_to(&self, limit_bytes: usize) {
        self.batch_bytes.store((limit_bytes / 256).clamp(1 << 10, MAX_BATCH_BYTES) as u32, Relaxed);
    }

    /// Reserves `bytes` if they fit on the whole chain. The caller holds a pin.
    pub(crate) fn try_grant(
        &'static self,
        bytes: usize,
        demand: Demand,
    ) -> Result<Grant, Shortage> {
        loop {
            self.shortage(bytes, demand).map_or(Ok(()), Err)?;
            match self.grant(bytes, demand) {
                // Another thread allocated after the check, so check again.
                (grant, Fullness::OverLimit) => self.release(grant),
                (grant, _) => return Ok(grant),
            }
        }
    }

    /// Reserves `bytes` without checking any limit. The caller holds a pin.
    #[inline]
    pub(crate) fn grant(&'static self, bytes: usize, demand: Demand) -> (Grant, Fullness) {
        let mark = self.reservations(demand).grant(bytes);
        (Grant { bytes, demand, mark }, self.add_committed(bytes as isize, demand))
    }

    /// Ends a grant, and gives back the part that was not allocated. The caller holds a pin.
    #[inline]
    pub(crate) fn release(&'static self, Grant { bytes, demand, mark }: Grant) {
        let reservations = self.reservations(demand);
        let unspent =
            reservations.release(bytes, bytes.saturating_sub(reservations.drawn_since(mark)));
        self.add_committed(-unspent, demand);
    }

    /// Gives the unspent part of the minimum to the accounts above, and returns its size. To the
    /// minimum this is an allocation, so its grant may end at any time. The caller holds a pin.
    pub(crate) fn withdraw_minimum(&'static self) -> usize {
        let bytes = self.minimum.unspent_bytes();
        self.add_committed(-self.minimum.absorb(bytes as isize), Demand::Minimum);
        bytes
    }

    /// Undoes a withdrawal of `bytes`, without checking any limit. The caller holds a pin.
    pub(crate) fn restore_minimum(&'static self, bytes: usize) {
        self.add_committed(-self.minimum.absorb(-(bytes as isize)), Demand::Minimum);
    }

    /// What [`restore_minimum`](Self::restore_minimum) would take of the accounts above.
    pub(crate) fn bytes_to_restore_minimum(&self, bytes: usize) -> usize {
        self.minimum.refill_bytes(bytes)
    }

    #[inline]
    fn reservations(&self, demand: Demand) -> &Reservations {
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
            #[cfg(all(test, not(memweir_loom)))]
            account.writes.fetch_add(1, Relaxed);
            let committed = (account.committed.fetch_add(bytes, SeqCst) + bytes).max(0) as usize;
            if committed > account.limit() {
                fullness = Fullness::OverLimit;
            } else if committed > account.pressure_bytes.load(Relaxed) {
                fullness = fullness.max(Fullness::UnderPressure);
            }
            bytes -= account.minimum.absorb(bytes);
            draws = true;
            link = account.parent();
            // Many threads can be granted the same freed and still resident bytes before one allocates.
            if link.is_none() && bytes > 0 {
                account.bytes_until_sample.fetch_sub(bytes, Relaxed);
            }
        }
        fullness
    }
}
