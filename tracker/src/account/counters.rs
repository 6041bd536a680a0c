//! Per-thread counters: what one thread has counted and not yet added to the accounts.
//!
//! Only the thread itself writes them, with plain loads and stores. Any thread may read them, so
//! figures stay exact while a thread that freed blocks sleeps. They live in a static table, so they
//! stay readable if their thread ends without detaching.
//!
//! Half of an account's batch size goes to the thread's own scope. The other half is shared by a
//! small direct-mapped cache, whose entries (ways) add up frees of other owners' blocks.
//! Another thread can claim a way's bytes and credit them, so that limits see a sleeping thread's frees.
//!
//! One countdown of allocated bytes leads to the slow path, both for a full batch and for a sample.

use crossbeam_utils::atomic::AtomicCell;

use super::table::{PROCESS, account, add_used};
use super::{Account, sampling};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicIsize, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{constructor, filled, global};

/// Threads past this many count every block directly, which is slower and as exact.
const MAX_THREADS: usize = if cfg!(memweir_loom) { 3 } else { 4096 };
const WAYS: usize = if cfg!(memweir_loom) { 1 } else { 4 };

/// Frees in the thread's own scope cannot be claimed, so they are flushed this many times sooner.
const OWN_FREES_DIVISOR: isize = 16;

/// One step of the count in the high half of `claimed`.
const EPOCH: u64 = 1 << 32;

/// Only its own thread reads it, so loom need not model it.
type Private = std::sync::atomic::AtomicIsize;

#[derive(Debug)]
#[repr(C, align(128))]
pub(super) struct Counters {
    /// Net bytes allocated by `owner`.
    own_bytes: AtomicIsize,
    /// What may be allocated before the batch can be full or a sample is due. Frees add nothing.
    countdown_bytes: Private,
    own_batch_bytes: AtomicIsize,
    /// `own_bytes` plus the free blocks that the allocator keeps for this thread. Moving a block
    /// between the two, which is the hook's fast path, leaves the sum alone.
    own_and_cached_bytes: AtomicIsize,
    /// Cached blocks that went back to the heap. Whichever thread has the cache to itself writes this.
    uncached_bytes: AtomicIsize,
    owner: AtomicU32,
    taken: AtomicBool,
    /// An owner's id in the high half and its freed bytes in the low, so that readers see a pair.
    freed: [AtomicU64; WAYS],
    /// The part of each way's bytes that other threads have credited, in the low half. The high half
    /// counts the steps of its flushes, and is odd during one.
    claimed: [AtomicU64; WAYS],
    freed_batch_bytes: [AtomicU32; WAYS],
    /// The allocator's function that credits the frees that it has deferred.
    deferred: AtomicCell<Option<fn()>>,
    /// How far the next sample point lies past the end of the countdown.
    sample_gap_bytes: Private,
}

global! {
    static TABLE: [Counters; MAX_THREADS] = filled![Counters::new(); MAX_THREADS];
}
global! {
    static EVER_TAKEN: AtomicUsize = AtomicUsize::new(0);
}

fn in_use() -> &'static [Counters] {
    &TABLE[..EVER_TAKEN.load(Acquire)]
}

fn batch_bytes(owner: u32) -> u32 {
    account(owner).map_or(0, |account| account.batch_bytes() as u32)
}

fn unpack(word: u64) -> (u32, isize) {
    ((word >> 32) as u32, word as u32 as isize)
}

impl Counters {
    constructor! {
        fn new() -> Self {
            Self {
                own_bytes: AtomicIsize::new(0),
                countdown_bytes: Private::new(0),
                own_batch_bytes: AtomicIsize::new(0),
                own_and_cached_bytes: AtomicIsize::new(0),
                uncached_bytes: AtomicIsize::new(0),
                owner: AtomicU32::new(PROCESS),
                taken: AtomicBool::new(false),
                freed: filled![AtomicU64::new(0); WAYS],
                claimed: filled![AtomicU64::new(0); WAYS],
                freed_batch_bytes: filled![AtomicU32::new(0); WAYS],
                deferred: AtomicCell::new(None),
                sample_gap_bytes: Private::new(0),
            }
        }
    }

    pub(super) fn take(owner: &'static Account) -> Option<&'static Counters> {
        let (index, counters) = TABLE.iter().enumerate().find(|(_, counters)| {
            !counters.taken.load(Relaxed) && !counters.taken.swap(true, Acquire)
        })?;
        EVER_TAKEN.fetch_max(index + 1, Release);
        counters.start_countdown(sampling::next_interval(), 0);
        counters.switch_to(owner);
        Some(counters)
    }

    pub(super) fn give_back(&self) {
        self.flush();
        self.taken.store(false, Release);
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> u32 {
        self.owner.load(Relaxed)
    }

    /// Counts `bytes` of a cached block as allocated by the thread's own scope, and returns the owner
    /// that the block must carry. `block_bytes` is more than `bytes` for a block that was resized.
    #[inline(always)]
    pub(super) fn charge(&self, bytes: usize, block_bytes: usize) -> u32 {
        if self.try_charge(bytes, block_bytes) {
            self.owner()
        } else {
            self.charge_slowly(bytes, block_bytes)
        }
    }

    /// Like [`charge`](Self::charge), but does nothing if the countdown would end.
    #[inline(always)]
    pub(super) fn try_charge(&self, bytes: usize, block_bytes: usize) -> bool {
        let left_bytes = self.countdown_bytes.load(Relaxed).wrapping_sub(block_bytes as isize);
        if left_bytes >= 0 {
            self.countdown_bytes.store(left_bytes, Relaxed);
            self.own_bytes.store(self.own_bytes().wrapping_add(bytes as isize), Relaxed);
        }
        left_bytes >= 0
    }

    #[cold]
    #[inline(never)]
    fn charge_slowly(&self, bytes: usize, block_bytes: usize) -> u32 {
        let (mut owner, mut until_sample) = (self.owner(), self.bytes_until_sample());
        until_sample -= block_bytes as isize;
        if until_sample < 0 {
            owner = sampling::mark(owner, block_bytes);
            until_sample = sampling::next_interval();
        }
        let mut own_bytes = self.own_bytes().wrapping_add(bytes as isize);
        self.own_bytes.store(own_bytes, Relaxed);
        // A batch that stayed nearly full would bring every allocation here.
        let batch_bytes = self.own_batch_bytes.load(Relaxed);
        if own_bytes > batch_bytes - batch_bytes / 8 {
            self.flush_own();
            own_bytes = 0;
        }
        self.start_countdown(until_sample, batch_bytes - own_bytes.max(0));
        owner
    }

    #[inline]
    fn bytes_until_sample(&self) -> isize {
        self.countdown_bytes.load(Relaxed) + self.sample_gap_bytes.load(Relaxed)
    }

    #[inline]
    fn start_countdown(&self, until_sample: isize, until_full: isize) {
        let bytes = until_sample.min(until_full);
        self.countdown_bytes.store(bytes, Relaxed);
        self.sample_gap_bytes.store(until_sample - bytes, Relaxed);
    }

    /// Counts a freed block of any owner as cached.
    #[inline(always)]
    pub(super) fn credit(&self, owner: u32, bytes: usize) {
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
        if own_bytes
            .wrapping_mul(OWN_FREES_DIVISOR)
            .wrapping_add(self.own_batch_bytes.load(Relaxed))
            < 0
        {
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
            self.freed[way].store(word + bytes as u64, Release);
        } else {
            self.restart_way(way, owner, bytes);
        }
    }

    #[cold]
    fn restart_way(&self, way: usize, owner: u32, bytes: usize) {
        let real_owner = sampling::unmark(owner);
        if real_owner != owner {
            self.add_cached(-(bytes as isize));
            return self.credit(real_owner, bytes);
        }
        self.flush_way(way);
        let batch = batch_bytes(owner) / (2 * WAYS as u32);
        if bytes < batch as usize {
            self.freed_batch_bytes[way].store(batch, Relaxed);
            self.freed[way].store(u64::from(owner) << 32 | bytes as u64, Release);
        } else {
            add_used(owner, -(bytes as isize));
        }
    }

    #[inline(always)]
    pub(super) fn add_cached(&self, bytes: isize) {
        let sum = &self.own_and_cached_bytes;
        sum.store(sum.load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    #[inline]
    pub(super) fn remove_cached(&self, bytes: usize) {
        let sum = &self.uncached_bytes;
        sum.store(sum.load(Relaxed).wrapping_add(bytes as isize), Relaxed);
    }

    #[inline]
    pub(super) fn own_bytes(&self) -> isize {
        self.own_bytes.load(Relaxed)
    }

    #[inline]
    pub(super) fn switch_to(&self, owner: &'static Account) {
        self.flush();
        self.owner.store(owner.owner(), Relaxed);
        let batch_bytes = owner.batch_bytes() as isize / 2;
        self.own_batch_bytes.store(batch_bytes, Relaxed);
        self.start_countdown(self.bytes_until_sample(), batch_bytes);
    }

    #[inline]
    pub(super) fn before_flush(&self, report: fn()) {
        if self.deferred.load().is_none() {
            self.deferred.store(Some(report));
        }
    }

    #[inline]
    pub(super) fn flush(&self) {
        if let Some(report) = self.deferred.load() {
            self.deferred.store(None);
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
        if bytes == 0 {
            return;
        }
        let (claimed, epoch) =
            (&self.claimed[way], self.claimed[way].load(Relaxed) / EPOCH * EPOCH);
        // No claim can succeed from here on, and each earlier one has read the way's old word.
        let (_, claimed_bytes) = unpack(claimed.swap(epoch.wrapping_add(EPOCH), AcqRel));
        // Clear the id too: after this flush it may be reused for an account with another batch size.
        self.freed[way].store(0, Relaxed);
        self.freed_batch_bytes[way].store(0, Relaxed);
        claimed.store(epoch.wrapping_add(2 * EPOCH), Release);
        if bytes != claimed_bytes {
            add_used(owner, claimed_bytes - bytes);
        }
    }

    /// A way's `claimed` word, its owner, and the bytes that nobody has credited.
    fn unclaimed(&self, way: usize) -> (u64, u32, isize) {
        let claimed = self.claimed[way].load(Acquire);
        let (owner, bytes) = unpack(self.freed[way].load(Acquire));
        let is_flushing = claimed & EPOCH != 0;
        (claimed, owner, if is_flushing { 0 } else { (bytes - unpack(claimed).1).max(0) })
    }
}

/// Credits the frees that all threads hold back in their ways.
pub(super) fn claim_frees() {
    for counters in in_use() {
        for (way, word) in counters.claimed.iter().enumerate() {
            let (claimed, owner, bytes) = counters.unclaimed(way);
            if bytes > 0
                && word.compare_exchange(claimed, claimed + bytes as u64, AcqRel, Relaxed).is_ok()
            {
                add_used(owner, -bytes);
            }
        }
    }
}

/// Bytes of free blocks that all threads keep for reuse.
pub(super) fn thread_cached_bytes() -> usize {
    let cached = |counters: &Counters| {
        let gone_bytes = counters.own_bytes().wrapping_add(counters.uncached_bytes.load(Relaxed));
        counters.own_and_cached_bytes.load(Relaxed).wrapping_sub(gone_bytes)
    };
    in_use().iter().map(|counters| cached(counters).max(0) as usize).sum()
}

/// Each owner's id with the bytes that one thread holds back from it, for all threads.
pub(super) fn unflushed() -> impl Iterator<Item = (u32, isize)> {
    in_use().iter().flat_map(|counters| {
        // More than a batch is being flushed right now, and must not count twice.
        let (owner, bytes) = (counters.owner(), counters.own_bytes());
        let held_back = bytes != 0 && bytes.unsigned_abs() <= batch_bytes(owner) as usize / 2;
        let own = (owner, if held_back { bytes } else { 0 });
        let freed = (0..WAYS).map(|way| counters.unclaimed(way));
        freed.map(|(_, owner, bytes)| (owner, -bytes)).chain([own])
    })
}
