//! Blocks that have a size class. Those in this file end in a tag that names their owner.
//!
//! A block comes from the thread's free list for its class, and goes back there. Behind the lists are
//! slabs for the smallest classes, and jemalloc for the others.
//!
//! A freed block's tag is often cold. So within a scope a free is deferred, and touches nothing of its
//! block. A batch of them has its tags loaded together, and is listed under one use of the gate.

mod deferred;
mod list;
mod untagged;

use std::alloc::GlobalAlloc;
use std::hint::cold_path;

use list::Lists;
use memweir_tracker::hook::{self, Owner, ThreadCounters};

use super::{Entered, without_cache};
use crate::heap::{BudgetedJemalloc, Jemalloc};
use crate::prefetch::prefetch;
use crate::size_class::Class;
use crate::slab::{self, HeldSlabs};

/// One cache's free blocks.
#[repr(C)]
pub(super) struct SmallBlocks {
    lists: Lists,
    slabs: HeldSlabs,
}

impl SmallBlocks {
    pub(super) fn new() -> Option<Self> {
        Some(Self { lists: Lists::new()?, slabs: HeldSlabs::default() })
    }

    pub(super) fn empty(&self, counters: ThreadCounters) {
        self.lists.empty(|class, blocks| {
            counters.remove_cached(blocks.len() * class.bytes());
            // SAFETY: the list of this class had them.
            unsafe { class.give_back(blocks) };
        });
        Class::all().filter(|class| class.has_slabs()).for_each(|class| self.slabs.release(class));
    }
}

impl Class {
    /// Every call in it is a tail call, so that it needs no stack frame.
    #[inline(always)]
    pub(crate) fn alloc(self) -> *mut u8 {
        let take = |cache: Entered| Some((cache.small.lists.of(self).pop()?, cache.counters()));
        let Some((block, counters)) = Entered::try_new().and_then(take) else {
            cold_path();
            return self.alloc_slowly();
        };
        // SAFETY: the list of this class had the block.
        unsafe {
            if counters.try_charge_cached(self.bytes()) {
                self.tag(block).write(counters.owner());
                return block;
            }
            self.charge_slowly(block, counters)
        }
    }

    /// # Safety
    ///
    /// `block` has just come off the list.
    #[cold]
    #[inline(never)]
    unsafe fn charge_slowly(self, block: *mut u8, counters: ThreadCounters) -> *mut u8 {
        // SAFETY: as for this function.
        unsafe { self.tag(block).write(counters.charge_cached(self.bytes())) };
        block
    }

    #[inline(never)]
    fn alloc_slowly(self) -> *mut u8 {
        super::attach::<Jemalloc>();
        // SAFETY: the layout is not empty, and the new block is of this class.
        unsafe {
            let block = match self.has_slabs() {
                true => self.take_from_slab().unwrap_or_default(),
                false => BudgetedJemalloc.alloc(self.layout()),
            };
            if !block.is_null() {
                self.tag(block).write(hook::charge(self.bytes()));
            }
            block
        }
    }

    /// Takes several blocks, and lists all but the one that it returns.
    #[inline(never)]
    fn take_from_slab(self) -> Option<*mut u8> {
        let Some(cache) = Entered::try_new().or_else(Entered::try_reopening) else {
            return slab::take_one(self);
        };
        let list = cache.small.lists.of(self);
        if list.is_empty() {
            let blocks = without_cache(|| cache.small.slabs.take(self))?;
            let count = blocks.len();
            cache.counters().add_cached(count * self.bytes());
            // SAFETY: the blocks are ours, and an empty list has room for all that a slab gives.
            unsafe { list.fill(blocks, count) };
        }
        cache.counters().remove_cached(self.bytes());
        list.pop()
    }

    /// Moves a live block to the current scope.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, which `alloc` of this class returned.
    #[inline]
    pub(crate) unsafe fn move_to_current_scope(self, block: *mut u8) {
        // SAFETY: as for this function, so it has a tag.
        unsafe {
            let owner = self.tag(block).read();
            if !hook::is_current(owner) {
                self.tag(block).write(hook::recharge(owner, self.bytes(), self.bytes()));
            }
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which is of this class and has a tag.
    #[inline(always)]
    pub(crate) unsafe fn dealloc(self, block: *mut u8) {
        // SAFETY: as for this function.
        unsafe {
            if !deferred::try_push(block, self) {
                cold_path();
                self.dealloc_now(block);
            }
        }
    }

    /// Every free outside a scope comes here, so this too makes only tail calls.
    #[inline(never)]
    unsafe fn dealloc_now(self, block: *mut u8) {
        // SAFETY: as for `dealloc`.
        unsafe {
            let Some(cache) = Entered::try_new() else {
                cold_path();
                return self.dealloc_uncached(block);
            };
            let (list, counters) = (cache.small.lists.of(self), cache.counters());
            if counters.may_defer(free_deferred) {
                return self.start_batch(block, cache);
            }
            // Another thread's blocks come in the order of their addresses, with cold tags.
            prefetch(self.tag(block).cast::<u8>().wrapping_add(4 * self.bytes()));
            let owner = self.tag(block).read();
            if list.is_full() {
                return self.credit_and_overflow(block, owner, cache);
            }
            list.push(block);
            drop(cache);
            counters.credit_to_cache(owner, self.bytes());
        }
    }

    /// Frees the deferred blocks, and defers this one.
    #[inline(never)]
    unsafe fn start_batch(self, block: *mut u8, cache: Entered) {
        list_deferred(&cache);
        deferred::open();
        // SAFETY: as for `dealloc`.
        let is_deferred = unsafe { deferred::try_push(block, self) };
        debug_assert!(is_deferred);
    }

    #[inline(never)]
    unsafe fn credit_and_overflow(self, block: *mut u8, owner: Owner, cache: Entered) {
        cache.counters().credit_to_cache(owner, self.bytes());
        // SAFETY: as for `dealloc`.
        unsafe { self.overflow(block, &cache) }
    }

    /// Takes a block that counts as cached, and whose list is full. Slabs take blocks back fastest in
    /// bulk, so they get half of the list.
    #[cold]
    #[inline(never)]
    unsafe fn overflow(self, block: *mut u8, cache: &Entered) {
        // SAFETY: as for `dealloc`. The list has room once it has lost some blocks.
        without_cache(|| unsafe {
            if !self.has_slabs() {
                cache.counters().remove_cached(self.bytes());
                return BudgetedJemalloc.dealloc(block, self.layout());
            }
            let (list, count) = (cache.small.lists.of(self), list::capacity(self) / 2);
            cache.counters().remove_cached(count * self.bytes());
            list.take_oldest(count, |blocks| self.give_back(blocks));
            list.push(block);
        })
    }

    #[inline(never)]
    unsafe fn dealloc_uncached(self, block: *mut u8) {
        super::attach::<Jemalloc>();
        drop(Entered::try_reopening());
        // SAFETY: as for `dealloc`.
        unsafe { self.credit_and_give_back(block) }
    }

    unsafe fn credit_and_give_back(self, block: *mut u8) {
        // SAFETY: as for `dealloc`.
        unsafe {
            self.unpoison(block);
            hook::credit(self.tag(block).read(), self.bytes());
            self.poison(block);
            self.give_back(&[block]);
        }
    }

    /// # Safety
    ///
    /// The caller gives up `blocks`, which are poisoned and of this class.
    unsafe fn give_back(self, blocks: &[*mut u8]) {
        // SAFETY: the class says where the blocks came from.
        unsafe {
            if self.has_slabs() {
                return slab::free_all(blocks, self);
            }
            for &block in blocks {
                self.unpoison(block);
                BudgetedJemalloc.dealloc(block, self.layout());
            }
        }
    }
}

/// Credits the deferred blocks, and moves them to their lists.
#[inline(always)]
fn list_deferred(cache: &Entered) {
    let counters = cache.counters();
    let (own, mut own_bytes) = (counters.owner(), 0);
    for (block, class) in deferred::take_all() {
        let list = cache.small.lists.of(class);
        // SAFETY: `dealloc` was given the block, with this class.
        unsafe {
            class.unpoison(block);
            match class.tag(block).read() {
                owner if owner == own => own_bytes += class.bytes(),
                owner => counters.credit_to_cache(owner, class.bytes()),
            }
            if list.is_full() { class.overflow(block, cache) } else { list.push(block) }
        }
    }
    counters.credit_to_cache(own, own_bytes);
}

/// Runs before the thread's counters are flushed.
fn free_deferred() {
    match Entered::try_new() {
        Some(cache) => list_deferred(&cache),
        // A hooked `free` that jemalloc calls meanwhile must not start a batch over these blocks.
        None => without_cache(|| {
            for (block, class) in deferred::take_all() {
                // SAFETY: `dealloc` was given the block, with this class.
                unsafe { class.credit_and_give_back(block) };
            }
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed_bytes(is_large: bool) -> usize {
        let classes = Class::all().filter(|class| class.is_large() == is_large);
        classes.map(|class| class.bytes() * list::capacity(class)).sum()
    }

    #[test]
    fn a_thread_keeps_at_most_360_kib_and_within_the_budget_3120_kib_more() {
        assert!(listed_bytes(false) <= 360 << 10, "{}", listed_bytes(false));
        assert_eq!(listed_bytes(true), 3120 << 10);
    }

    #[test]
    fn an_empty_list_has_room_for_all_that_a_slab_gives() {
        let slabs = HeldSlabs::default();
        for class in Class::all().filter(|class| class.has_slabs()) {
            let blocks: Vec<_> = slabs.take(class).unwrap().collect();
            assert!(blocks.len() <= list::capacity(class));
            // SAFETY: the slab has just given them.
            unsafe { class.give_back(&blocks) };
            slabs.release(class);
        }
    }
}
