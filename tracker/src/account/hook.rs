//! What an allocator calls to have its blocks counted.
//!
//! `memweir-alloc` is the one user that most programs need. An allocator keeps the [`Owner`] that
//! [`charge`] returns with the block, and hands it to [`credit`] with the same size. Apart from
//! the last four, which read figures, these functions never lock, wait, panic or allocate.

use std::marker::PhantomData;

use super::counters::{self, Counters};
use super::pin::AccountPin;
use super::sampling;
use super::stack::{in_scope, untracked, with_thread};
use super::table::{self, PROCESS, account, add_used, process_account, uncounted_account};

/// The scope that a block is charged to. The number stays valid until the block is credited.
///
/// It is under 2^31. A block that is sampled for a heap profile gets a number of its own.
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
    charge_part(bytes, bytes)
}

#[inline(always)]
fn charge_part(bytes: usize, block_bytes: usize) -> Owner {
    Owner(match current() {
        (_, Some(counters)) => {
            counters.add_cached(bytes as isize);
            counters.charge(bytes, block_bytes)
        }
        (owner, None) => charge_directly(owner, bytes, block_bytes),
    })
}

#[cold]
fn charge_directly(owner: u32, bytes: usize, block_bytes: usize) -> u32 {
    let is_due = sampling::next_interval() < block_bytes as isize;
    let marked = if is_due { sampling::mark(owner, block_bytes) } else { owner };
    add_used(owner, bytes as isize);
    marked
}

/// Whether a live block of `owner` is charged to the scope that the calling thread is in.
#[inline(always)]
pub fn is_current(owner: Owner) -> bool {
    owner.0 == current().0 || sampling::real_owner(owner.0) == current().0
}

/// Credits a freed block to its owner.
#[inline(always)]
pub fn credit(owner: Owner, bytes: usize) {
    match current().1 {
        Some(counters) => {
            counters.add_cached(-(bytes as isize));
            counters.credit(owner.0, bytes);
        }
        None => add_used(sampling::unmark(owner.0), -(bytes as isize)),
    }
}

/// The closure only copies, because a larger one would keep the thread-local from being inlined.
#[inline(always)]
fn current() -> (u32, Option<&'static Counters>) {
    with_thread(|thread| (thread.owner.get(), thread.counters.get()))
}

/// One thread's counters, for an allocator with a thread cache. Valid until the thread detaches.
#[derive(Clone, Copy, Debug)]
pub struct ThreadCounters(&'static Counters, PhantomData<*const ()>);

impl ThreadCounters {
    /// The scope that the thread is in.
    #[inline(always)]
    pub fn owner(self) -> Owner {
        Owner(self.0.owner())
    }

    /// Credits a freed block to its owner, and counts it as cached.
    #[inline(always)]
    pub fn credit_to_cache(self, owner: Owner, bytes: usize) {
        self.0.credit(owner.0, bytes);
    }

    /// Charges a cached block to the thread's scope, and returns the owner to keep with it.
    #[inline(always)]
    #[must_use]
    pub fn charge_cached(self, bytes: usize) -> Owner {
        Owner(self.0.charge(bytes, bytes))
    }

    /// Like [`charge_cached`](Self::charge_cached), for a block that keeps [`owner`](Self::owner).
    /// It does nothing if a flush or a sample may be due.
    #[inline(always)]
    #[must_use]
    pub fn try_charge_cached(self, bytes: usize) -> bool {
        self.0.try_charge(bytes, bytes)
    }

    /// Asks to defer crediting a few frees. If it may, `report` is called before the thread's
    /// next flush. A thread outside any scope may not, since it might sleep and never flush.
    #[inline(always)]
    pub fn may_defer(self, report: fn()) -> bool {
        let is_in_scope = self.0.owner() != PROCESS;
        if is_in_scope {
            self.0.before_flush(report);
        }
        is_in_scope
    }

    /// Counts free blocks that came from the heap as cached.
    #[inline]
    pub fn add_cached(self, bytes: usize) {
        self.0.add_cached(bytes as isize);
    }

    /// Stops counting cached blocks that go back to the heap. Any thread may call this one while it
    /// has the cache to itself.
    #[inline]
    pub fn remove_cached(self, bytes: usize) {
        self.0.remove_cached(bytes);
    }

    /// [`detach_thread`] for a thread that has ended without calling it.
    pub fn detach_ended_thread(self) {
        self.0.give_back();
    }
}

/// Moves a block that was resized in place to the calling thread's scope.
#[inline]
pub fn recharge(owner: Owner, old_bytes: usize, new_bytes: usize) -> Owner {
    // To a heap profile it is a new block.
    let owner = Owner(sampling::unmark(owner.0));
    // Crediting all of it first would let a rival take the room, and use up reservations twice.
    let stays = owner.0 == with_thread(|thread| thread.owner.get());
    let kept_bytes = if stays { old_bytes.min(new_bytes) } else { 0 };
    credit(owner, old_bytes - kept_bytes);
    charge_part(new_bytes - kept_bytes, new_bytes)
}

/// Lets the calling thread batch its counting, unless too many threads do already.
///
/// Only the installed allocator may call it, and it arranges for [`detach_thread`] to run when the
/// thread ends.
pub fn attach_thread() -> Option<ThreadCounters> {
    with_thread(|thread| {
        let counters =
            thread.counters.get().or_else(|| Counters::take(account(thread.owner.get())?));
        thread.counters.set(counters);
        counters.map(|counters| ThreadCounters(counters, PhantomData))
    })
}

/// Flushes the calling thread's batches. From here on it counts every block directly.
///
/// Only the allocator that attached the thread may call it, after its last use of the counters.
pub fn detach_thread() {
    with_thread(|thread| thread.counters.take().map(Counters::give_back));
}

/// Runs `work` with its allocations counted nowhere, for an allocator that takes memory from the
/// global one and does its own counting.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    in_scope(uncounted_account(), work)
}

/// How many bytes a block of `owner` adds to the calling thread's task by growing and moving there.
pub fn growth_bytes(owner: Owner, old_bytes: usize, new_bytes: usize) -> usize {
    let task = |id| account(id).map(|account| account.task().id());
    let stays =
        task(sampling::real_owner(owner.0)) == task(with_thread(|thread| thread.owner.get()));
    if stays { new_bytes.saturating_sub(old_bytes) } else { new_bytes }
}

/// Whether the global allocator reports to this module. It allocates one block to find out.
pub fn is_installed() -> bool {
    let account = AccountPin::open(None, None);
    let _block = in_scope(&account, || std::hint::black_box(Box::new(0u8)));
    account.used_bytes() > 0
}

/// Bytes allocated outside any scope, memweir's own bookkeeping included.
pub fn process_bytes() -> usize {
    process_account().used_bytes()
}

/// Bytes of free blocks that all threads keep for reuse.
pub fn thread_cached_bytes() -> usize {
    counters::thread_cached_bytes()
}

/// How many owner ids are taken. Each task and tracker holds one for as long as it or any of its
/// blocks lives, and each manager and group two.
pub fn live_owners() -> usize {
    untracked(table::live_owners)
}
