//! What one thread has counted and not yet added to the accounts.
//!
//! Only its thread writes a ledger, with plain loads and stores. Any thread may read it, which is
//! why figures stay exact while a thread that freed some blocks sleeps. Ledgers are static, so a
//! thread that ends without notice leaves a correct one behind.
//!
//! Half of an account's batch size goes to the thread's own scope. The other half is shared by
//! the ways that collect frees of other owners' blocks.

use crossbeam_utils::atomic::AtomicCell;
use smallvec::SmallVec;

use super::{Account, PROCESS, account};
use crate::scope::untracked;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicIsize, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{constructor, filled, global};

/// Threads past this many count every block directly, which is slower and as exact.
const LEDGERS: usize = if cfg!(memweir_loom) { 3 } else { 4096 };
const WAYS: usize = if cfg!(memweir_loom) { 1 } else { 4 };

#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct Ledger {
    /// Net bytes allocated by `owner`.
    own_bytes: AtomicIsize,
    own_batch_bytes: AtomicIsize,
    /// `own_bytes` plus the free blocks that the allocator keeps for this thread. Moving a block
    /// between the two, which is the hook's fast path, leaves the sum alone.
    own_and_cached_bytes: AtomicIsize,
    owner: AtomicU32,
    taken: AtomicBool,
    /// Another owner's id above the bytes freed for it, in one word so that readers see a pair.
    freed: [AtomicU64; WAYS],
    freed_batch_bytes: [AtomicU32; WAYS],
    /// Has the allocator report the frees that it has put off.
    put_off: AtomicCell<Option<fn()>>,
}

global! {
    static TABLE: [Ledger; LEDGERS] = filled![Ledger::new(); LEDGERS];
}
global! {
    static EVER_TAKEN: AtomicUsize = AtomicUsize::new(0);
}

fn in_use() -> &'static [Ledger] {
    &TABLE[..EVER_TAKEN.load(Acquire)]
}

fn batch_bytes(owner: u32) -> u32 {
    account(owner).map_or(0, |account| account.task().batch_bytes.load(Relaxed))
}

fn add_used(owner: u32, bytes: isize) {
    if let Some(account) = account(owner) {
        account.add_used(bytes);
    }
}

fn unpack(word: u64) -> (u32, isize) {
    ((word >> 32) as u32, word as u32 as isize)
}

impl Ledger {
    constructor! {
        fn new() -> Self {
            Self {
                own_bytes: AtomicIsize::new(0),
                own_batch_bytes: AtomicIsize::new(0),
                own_and_cached_bytes: AtomicIsize::new(0),
                owner: AtomicU32::new(PROCESS),
                taken: AtomicBool::new(false),
                freed: filled![AtomicU64::new(0); WAYS],
                freed_batch_bytes: filled![AtomicU32::new(0); WAYS],
                put_off: AtomicCell::new(None),
            }
        }
    }

    pub(crate) fn take(owner: &'static Account) -> Option<&'static Ledger> {
        let (index, ledger) = TABLE
            .iter()
            .enumerate()
            .find(|(_, ledger)| !ledger.taken.load(Relaxed) && !ledger.taken.swap(true, Acquire))?;
        EVER_TAKEN.fetch_max(index + 1, Release);
        ledger.switch_to(owner);
        Some(ledger)
    }

    pub(crate) fn give_back(&self) {
        self.flush();
        self.taken.store(false, Release);
    }

    #[inline(always)]
    pub(crate) fn owner(&self) -> u32 {
        self.owner.load(Relaxed)
    }

    /// Counts a cached block as allocated by the thread's own scope.
    #[inline(always)]
    pub(crate) fn charge(&self, bytes: usize) {
        let own_bytes = self.own_bytes.load(Relaxed).wrapping_add(bytes as isize);
        self.own_bytes.store(own_bytes, Relaxed);
        if own_bytes > self.own_batch_bytes.load(Relaxed) {
            self.flush_own();
        }
    }

    /// Like [`charge`](Self::charge), but does nothing if the batch has no room.
    #[inline(always)]
    pub(crate) fn try_charge(&self, bytes: usize) -> bool {
        let own_bytes = self.own_bytes.load(Relaxed).wrapping_add(bytes as isize);
        let fits = own_bytes <= self.own_batch_bytes.load(Relaxed);
        if fits {
            self.own_bytes.store(own_bytes, Relaxed);
        }
        fits
    }

    /// Counts a freed block of any owner as cached.
    #[inline(always)]
    pub(crate) fn credit(&self, owner: u32, bytes: usize) {
        if owner == self.owner() {
            self.credit_own(bytes);
        } else {
            self.add_cached(bytes as isize);
            self.credit_other(owner, bytes);
        }
    }

    #[inline(always)]
    fn credit_own(&self, bytes: usize) {
        let own_bytes = self.own_bytes.load(Relaxed).wrapping_sub(bytes as isize);
        self.own_bytes.store(own_bytes, Relaxed);
        if own_bytes.wrapping_add(self.own_batch_bytes.load(Relaxed)) < 0 {
            self.flush_own();
        }
    }

    #[inline(always)]
    fn credit_other(&self, owner: u32, bytes: usize) {
        let way = owner as usize % WAYS;
        let word = self.freed[way].load(Relaxed);
        // A way that holds another owner leaves high bits set here, so one test covers both.
        let total = (word ^ (u64::from(owner) << 32)).saturating_add(bytes as u64);
        if total < u64::from(self.freed_batch_bytes[way].load(Relaxed)) {
            self.freed[way].store(word + bytes as u64, Relaxed);
        } else {
            self.restart_way(way, owner, bytes);
        }
    }

    #[cold]
    fn restart_way(&self, way: usize, owner: u32, bytes: usize) {
        self.flush_way(way);
        let batch = batch_bytes(owner) / (2 * WAYS as u32);
        if bytes < batch as usize {
            self.freed_batch_bytes[way].store(batch, Relaxed);
            self.freed[way].store(u64::from(owner) << 32 | bytes as u64, Relaxed);
        } else {
            add_used(owner, -(bytes as isize));
        }
    }

    #[inline(always)]
    pub(crate) fn add_cached(&self, bytes: isize) {
        let sum = &self.own_and_cached_bytes;
        sum.store(sum.load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    #[inline]
    pub(crate) fn own_bytes(&self) -> isize {
        self.own_bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn switch_to(&self, owner: &'static Account) {
        self.flush();
        self.owner.store(owner.id(), Relaxed);
        self.own_batch_bytes.store(owner.task().batch_bytes.load(Relaxed) as isize / 2, Relaxed);
    }

    #[inline]
    pub(crate) fn before_flush(&self, report: fn()) {
        if self.put_off.load().is_none() {
            self.put_off.store(Some(report));
        }
    }

    #[inline]
    pub(crate) fn flush(&self) {
        if let Some(report) = self.put_off.load() {
            self.put_off.store(None);
            report();
        }
        if self.freed.iter().fold(0, |any, word| any | word.load(Relaxed)) != 0 {
            (0..WAYS).for_each(|way| self.flush_way(way));
        }
        if self.own_bytes.load(Relaxed) != 0 {
            self.flush_own();
        }
    }

    #[cold]
    fn flush_own(&self) {
        let bytes = self.own_bytes.load(Relaxed);
        self.own_bytes.store(0, Relaxed);
        self.add_cached(-bytes);
        add_used(self.owner.load(Relaxed), bytes);
    }

    #[cold]
    fn flush_way(&self, way: usize) {
        let (owner, bytes) = unpack(self.freed[way].load(Relaxed));
        // The id goes too: after this flush it may stand for an account with another batch size.
        self.freed[way].store(0, Relaxed);
        self.freed_batch_bytes[way].store(0, Relaxed);
        if bytes != 0 {
            add_used(owner, -bytes);
        }
    }
}

/// Bytes of free blocks that all threads keep for reuse.
pub(crate) fn thread_cached_bytes() -> usize {
    let cached = |ledger: &Ledger| ledger.own_and_cached_bytes.load(Relaxed) - ledger.own_bytes();
    in_use().iter().map(|ledger| cached(ledger).max(0) as usize).sum()
}

/// What all threads hold back at one moment.
pub(crate) struct Pending(SmallVec<[(&'static Account, isize); 16]>);

impl Pending {
    pub(crate) fn collect() -> Self {
        // Leaving the caller's scope also flushes its ledger, so peaks are up to date too.
        untracked(|| {
            let entries = in_use().iter().flat_map(|ledger| {
                // More than a batch is on its way to the account, and must not count in both.
                let (owner, bytes) = (ledger.owner.load(Relaxed), ledger.own_bytes.load(Relaxed));
                let held_back = bytes.unsigned_abs() <= batch_bytes(owner) as usize / 2;
                let own = (owner, if held_back { bytes } else { 0 });
                let freed = ledger.freed.iter().map(|word| unpack(word.load(Relaxed)));
                freed.map(|(owner, bytes)| (owner, -bytes)).chain([own])
            });
            let entries = entries.filter(|&(_, bytes)| bytes != 0);
            Self(entries.filter_map(|(owner, bytes)| Some((account(owner)?, bytes))).collect())
        })
    }

    pub(crate) fn used_bytes(&self, of: &'static Account) -> usize {
        let within = self.0.iter().filter(|(account, _)| account.is_within(of));
        let pending: isize = within.map(|(_, bytes)| bytes).sum();
        (of.used.load(Acquire) + pending).max(0) as usize
    }
}
