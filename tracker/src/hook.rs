//! What an allocator calls to have its blocks counted.
//!
//! `memweir-alloc` is the one user that most programs need. An allocator keeps the [`Owner`] that
//! [`charge`] returns with the block, and hands it to [`credit`] with the same size. Apart from
//! [`admit`] and the two that count, these functions never lock, wait, panic or allocate.

use std::marker::PhantomData;

use crate::account::ledger::{self, Ledger};
use crate::account::{Demand, PROCESS, account, live_accounts, process_account, uncounted_account};
use crate::error::MemoryError;
use crate::scope::{in_fixed_scope, with_thread};
use crate::sync::atomic::Ordering::Relaxed;
use crate::tracker::MemTracker;

/// The scope that a block is charged to. The number stays valid until the block is credited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Owner(pub u32);

/// The scope that the calling thread is in.
#[inline(always)]
pub fn owner() -> Owner {
    Owner(current().0)
}

/// Charges a new block to the calling thread's scope.
#[inline(always)]
pub fn charge(bytes: usize) -> Owner {
    let (owner, ledger) = current();
    match ledger {
        Some(ledger) => {
            ledger.add_cached(bytes as isize);
            ledger.charge(bytes);
        }
        None => count_directly(owner, bytes as isize),
    }
    Owner(owner)
}

/// Credits a freed block to its owner.
#[inline(always)]
pub fn credit(owner: Owner, bytes: usize) {
    match current().1 {
        Some(ledger) => {
            ledger.add_cached(-(bytes as isize));
            ledger.credit(owner.0, bytes);
        }
        None => count_directly(owner.0, -(bytes as isize)),
    }
}

/// Only copies, because a larger closure would keep the thread-local from being inlined.
#[inline(always)]
fn current() -> (u32, Option<&'static Ledger>) {
    with_thread(|thread| (thread.owner.get(), thread.ledger.get()))
}

/// Counts the free blocks that an allocator keeps for one thread, until that thread detaches.
#[derive(Clone, Copy, Debug)]
pub struct ThreadMeter(&'static Ledger, PhantomData<*const ()>);

impl ThreadMeter {
    /// The scope that the thread is in.
    #[inline(always)]
    pub fn owner(self) -> Owner {
        Owner(self.0.owner())
    }

    /// Credits a freed block to its owner, and counts it as cached.
    #[inline(always)]
    pub fn keep(self, owner: Owner, bytes: usize) {
        self.0.credit(owner.0, bytes);
    }

    /// Charges a cached block to [`owner`](Self::owner).
    #[inline(always)]
    pub fn reuse(self, bytes: usize) {
        self.0.charge(bytes);
    }

    /// Like [`reuse`](Self::reuse), but does nothing if that would take a flush.
    #[inline(always)]
    #[must_use]
    pub fn try_reuse(self, bytes: usize) -> bool {
        self.0.try_charge(bytes)
    }

    /// Asks to put off reporting a few frees. If it may, `report` is called before the thread's
    /// next flush. A thread outside any scope may not, since it might sleep and never flush.
    #[inline(always)]
    pub fn may_put_off(self, report: fn()) -> bool {
        let is_in_scope = self.0.owner() != PROCESS;
        if is_in_scope {
            self.0.before_flush(report);
        }
        is_in_scope
    }

    /// Counts free blocks that came from the heap as cached.
    #[inline]
    pub fn stock(self, bytes: usize) {
        self.0.add_cached(bytes as isize);
    }

    /// Forgets cached blocks that go back to the heap.
    #[inline]
    pub fn discard(self, bytes: usize) {
        self.0.add_cached(-(bytes as isize));
    }
}

/// Moves a block that was resized in place to the calling thread's scope.
#[inline]
pub fn recharge(owner: Owner, old_bytes: usize, new_bytes: usize) -> Owner {
    // Crediting all of it first would let a rival take the room, and use up reservations twice.
    let stays = owner.0 == with_thread(|thread| thread.owner.get());
    let kept_bytes = if stays { old_bytes.min(new_bytes) } else { 0 };
    credit(owner, old_bytes - kept_bytes);
    charge(new_bytes - kept_bytes)
}

#[cold]
fn count_directly(owner: u32, bytes: isize) {
    if let Some(account) = account(owner) {
        account.add_used(bytes);
    }
}

/// Lets the calling thread batch its counting, unless too many threads do already.
///
/// Only the installed allocator may call it, and it arranges for [`detach_thread`] to run when the
/// thread ends.
pub fn attach_thread() -> Option<ThreadMeter> {
    with_thread(|thread| {
        let ledger = thread.ledger.get().or_else(|| Ledger::take(account(thread.owner.get())?));
        thread.ledger.set(ledger);
        ledger.map(|ledger| ThreadMeter(ledger, PhantomData))
    })
}

/// Flushes the calling thread's batches. From here on it counts every block directly.
///
/// Only the allocator that attached the thread may call it, after its last use of the meter.
pub fn detach_thread() {
    with_thread(|thread| thread.ledger.take().map(Ledger::give_back));
}

/// Runs `work` with its allocations counted nowhere, for an allocator that takes memory from the
/// global one and does its own counting.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    in_fixed_scope(uncounted_account(), work)
}

/// The safe point of a fallible allocator: may the calling thread's scope have `bytes` more?
///
/// It never waits. It may give back caches before it refuses.
#[inline]
pub fn admit(bytes: usize) -> Result<(), MemoryError> {
    let (Some(task), ledger) = with_thread(|thread| (thread.task.get(), thread.ledger.get()))
    else {
        return Ok(());
    };
    let own_bytes = ledger.map_or(0, Ledger::own_bytes);
    // A size that passes the sample's test is under `isize::MAX`, so the sum cannot overflow.
    if task.cancelled.load(Relaxed)
        || task.root().is_sample_due(bytes)
        || !(task.has_ample_room(bytes + own_bytes.max(0) as usize) || fits(bytes, own_bytes))
    {
        return admit_slowly(bytes);
    }
    Ok(())
}

/// How many bytes a block of `owner` adds to the calling thread's task by growing and moving there.
pub fn growth_bytes(owner: Owner, old_bytes: usize, new_bytes: usize) -> usize {
    let task = |id| account(id).map(|account| account.task().id());
    let stays = task(owner.0) == task(with_thread(|thread| thread.owner.get()));
    if stays { new_bytes.saturating_sub(old_bytes) } else { new_bytes }
}

#[inline(never)]
fn fits(bytes: usize, own_bytes: isize) -> bool {
    let wanted = bytes.saturating_add_signed(own_bytes);
    account(owner().0).is_none_or(|scope| scope.shortage(wanted, Demand::Allocation).is_none())
}

#[cold]
fn admit_slowly(bytes: usize) -> Result<(), MemoryError> {
    MemTracker::current().map_or(Ok(()), |tracker| tracker.admit(bytes))
}

/// Bytes allocated outside any scope, memweir's own bookkeeping included.
pub fn process_bytes() -> usize {
    process_account().used_bytes()
}

/// Bytes of free blocks that all threads keep for reuse.
pub fn thread_cached_bytes() -> usize {
    ledger::thread_cached_bytes()
}

/// How many owner ids are taken. One is held by each manager, group, task and tracker, for as long
/// as it or any of its blocks lives.
pub fn live_owners() -> usize {
    live_accounts()
}
