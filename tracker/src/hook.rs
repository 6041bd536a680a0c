//! What an allocator calls to have its blocks counted.
//!
//! `memweir-alloc` is the one user that most programs need. An allocator keeps the [`Owner`] that
//! [`charge`] returns with the block, and hands it to [`credit`] with the same size. Apart from
//! [`admit`] and the two that count, these functions never lock, wait, panic or allocate.

use crate::account::ledger::{self, Ledger};
use crate::account::{Demand, PROCESS, UNCOUNTED, account, live_accounts};
use crate::error::MemoryError;
use crate::scope::{in_fixed_scope, with_thread};
use crate::sync::atomic::Ordering::Relaxed;
use crate::tracker::MemTracker;

/// The scope that a block is charged to. The number stays valid until the block is credited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Owner(pub u32);

/// Charges a new block to the calling thread's scope.
#[inline(always)]
pub fn charge(bytes: usize) -> Owner {
    with_thread(|thread| {
        match thread.ledger.get() {
            Some(ledger) => ledger.charge(bytes),
            None => count_directly(thread.owner.get(), bytes as isize),
        }
        Owner(thread.owner.get())
    })
}

/// Credits a freed block to its owner.
#[inline(always)]
pub fn credit(owner: Owner, bytes: usize) {
    with_thread(|thread| match thread.ledger.get() {
        Some(ledger) if owner.0 == thread.owner.get() => ledger.credit_own(bytes),
        Some(ledger) => ledger.credit_other(owner.0, bytes),
        None => count_directly(owner.0, -(bytes as isize)),
    });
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

/// Records that the calling thread keeps more, or fewer, bytes of free blocks for reuse.
#[inline(always)]
pub fn add_thread_cached(bytes: isize) {
    with_thread(|thread| thread.ledger.get().map(|ledger| ledger.add_cached(bytes)));
}

/// Lets the calling thread batch its counting, and says whether it now does.
///
/// The caller arranges for [`detach_thread`] to run when the thread ends.
pub fn attach_thread() -> bool {
    with_thread(|thread| {
        let ledger = thread.ledger.get().or_else(|| Ledger::take(thread.owner.get()));
        thread.ledger.set(ledger);
        ledger.is_some()
    })
}

/// Flushes the calling thread's batches. From here on it counts every block directly.
pub fn detach_thread() {
    with_thread(|thread| thread.ledger.take().map(Ledger::give_back));
}

/// Runs `work` with its allocations counted nowhere, for an allocator that takes memory from the
/// global one and does its own counting.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    in_fixed_scope(UNCOUNTED, work)
}

/// The safe point of a fallible allocator: may the calling thread's scope have `bytes` more?
///
/// It never waits. It may give back caches before it refuses.
#[inline]
pub fn admit(bytes: usize) -> Result<(), MemoryError> {
    let (owner, unflushed) = with_thread(|thread| {
        (thread.owner.get(), thread.ledger.get().map_or(0, Ledger::own_bytes))
    });
    let Some(account) = account(owner).filter(|_| owner > UNCOUNTED) else {
        return Ok(());
    };
    let wanted = bytes.saturating_add_signed(unflushed);
    if account.task().cancelled.load(Relaxed)
        || account.root().is_sample_due(bytes)
        || account.shortage(wanted, Demand::Allocation).is_some()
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

#[cold]
fn admit_slowly(bytes: usize) -> Result<(), MemoryError> {
    MemTracker::current().map_or(Ok(()), |tracker| tracker.admit(bytes))
}

/// Bytes allocated outside any scope, memweir's own bookkeeping included.
pub fn process_bytes() -> usize {
    account(PROCESS).map_or(0, |process| process.used_bytes())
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
