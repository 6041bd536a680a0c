//! Small blocks, which end in a tag that names their owner.
//!
//! A block comes from the thread's free list for its class, and goes back there. Behind the lists are
//! slabs for the smallest classes, and jemalloc for the others.

mod deferred;
mod free_batch;
mod list;
mod tag;

use std::alloc::GlobalAlloc;
use std::hint::cold_path;
use std::ptr::null_mut;

use free_batch::FreeBatch;
use list::Lists;
use memweir_tracker::hook::{self, Owner, ThreadCounters};
use tag::Tag;

use super::Entered;
use crate::heap::{BudgetedJemalloc, Jemalloc};
use crate::owner_map::OwnerMap;
use crate::size_class::Class;
use crate::slab::{self, Freed, HeldSlabs};

/// One cache's free small blocks.
#[repr(C)]
pub(super) struct SmallBlocks {
    lists: Lists,
    slabs: HeldSlabs,
    batch: FreeBatch,
}

impl SmallBlocks {
    pub(super) fn new() -> Self {
        Self { lists: Lists::new(), slabs: HeldSlabs::default(), batch: FreeBatch::default() }
    }

    pub(super) fn empty(&self, counters: ThreadCounters) {
        for class in Class::all() {
            while let Some(block) = self.lists.of(class).pop() {
                counters.remove_cached(class.bytes());
                // SAFETY: the list of this class had it.
                unsafe { class.give_back(block) };
            }
        }
        self.flush_batch(counters);
        Class::all().filter(|class| class.has_slabs()).for_each(|class| self.slabs.release(class));
    }

    #[inline(always)]
    fn flush_batch(&self, counters: ThreadCounters) {
        let (blocks, bytes) = self.batch.take_all();
        counters.remove_cached(bytes);
        // SAFETY: only `add_to_batch` fills the batch, and each entry leaves it once.
        blocks.for_each(|blocks| unsafe { slab::free(blocks) });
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
        // SAFETY: the list had the block, and so it has a tag.
        unsafe {
            if let Some(tag) = Tag::read(block, self).passed_to(counters.owner())
                && counters.try_charge_cached(self.bytes())
            {
                tag.write(block, self);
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
        unsafe { self.retag(block, counters.charge_cached(self.bytes())) };
        block
    }

    /// # Safety
    ///
    /// The caller owns `block`, which is of this class and has a tag.
    #[inline(always)]
    unsafe fn retag(self, block: *mut u8, owner: Owner) {
        // SAFETY: as for this function. The class is tested too, so that a stray flag cannot lead to
        // a slab that does not exist.
        unsafe {
            let tag = Tag::read(block, self).passed_to(owner).unwrap_or_else(|| {
                if self.has_slabs() {
                    slab::forget_owner(block);
                }
                Tag::new(owner, false)
            });
            tag.write(block, self);
        }
    }

    #[inline(never)]
    fn alloc_slowly(self) -> *mut u8 {
        super::attach::<Jemalloc>();
        let cache = Entered::try_new().or_else(Entered::try_reopening);
        if self.has_slabs() {
            return match cache {
                Some(cache) => {
                    cache.hidden(|| self.alloc_from_slab(&cache.small.slabs, Some(&cache)))
                }
                None => self.alloc_from_slab(&HeldSlabs::default(), None),
            };
        }
        drop(cache);
        // SAFETY: the layout is not empty, and the new block is of this class.
        unsafe {
            let block = BudgetedJemalloc.alloc(self.layout());
            if !block.is_null() {
                Tag::new(hook::charge(self.bytes()), false).write(block, self);
            }
            block
        }
    }

    /// Takes several blocks, and lists all but the one that it returns.
    #[inline(never)]
    fn alloc_from_slab(self, slabs: &HeldSlabs, cache: Option<&Entered>) -> *mut u8 {
        let owner = hook::owner();
        let Some(mut blocks) = slabs.take(self, owner) else { return null_mut() };
        let Some(first) = blocks.next() else { return null_mut() };
        // SAFETY: the blocks are ours, and of this class.
        unsafe {
            let tag = Tag::new(owner, Freed::of(first, self).sole_owner().is_some());
            self.unpoison(first);
            tag.write(first, self);
            match cache.filter(|cache| blocks.len() <= cache.small.lists.of(self).room()) {
                Some(cache) => {
                    cache.counters().add_cached(blocks.len() * self.bytes());
                    cache.small.lists.of(self).fill(blocks, tag);
                }
                None => {
                    Freed::of_all(blocks, self).into_iter().for_each(|rest| slab::free(rest));
                    slabs.release(self);
                }
            }
        }
        // SAFETY: the block is ours, and has a tag. Its owner differs from that only if it is sampled.
        unsafe { self.retag(first, hook::charge(self.bytes())) };
        first
    }

    /// A block whose user may overwrite the tag, so the owner moves to `owners`.
    #[inline(always)]
    pub(crate) fn alloc_untagged(self, owners: &OwnerMap, size: usize) -> *mut u8 {
        let block = self.alloc();
        if !block.is_null() {
            // SAFETY: the new block has a tag.
            owners.insert(block, size, unsafe { Tag::read(block, self).owner() }, self.bytes());
        }
        block
    }

    /// # Safety
    ///
    /// The class has no slabs. The caller gives up `block`, which jemalloc gave in this class, and
    /// which is charged to `owner`.
    #[inline(always)]
    pub(crate) unsafe fn dealloc_untagged(self, block: *mut u8, owner: Owner) {
        // SAFETY: with a tag it is like any other of its class.
        unsafe {
            Tag::new(owner, false).write(block, self);
            self.dealloc(block);
        }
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
            let owner = Tag::read(block, self).owner();
            if !hook::is_current(owner) {
                self.retag(block, hook::recharge(owner, self.bytes(), self.bytes()));
            }
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which is of this class and has a tag.
    #[inline(always)]
    pub(crate) unsafe fn dealloc(self, block: *mut u8) {
        // SAFETY: as for this function, so it has a tag.
        unsafe {
            let Some(cache) = Entered::try_new() else {
                cold_path();
                return self.dealloc_uncached(block);
            };
            let (list, counters) = (cache.small.lists.of(self), cache.counters());
            if list.room() == 0 {
                cold_path();
                return self.dealloc_slowly(block, cache);
            }
            let owner = Tag::read(block, self).owner();
            list.push(block);
            drop(cache);
            counters.credit_to_cache(owner, self.bytes());
        }
    }

    /// Frees a block whose list is full. That happens in bulk frees, where a tag is seldom in the
    /// processor's cache, so the owner comes from the slab if it has only one.
    #[inline(never)]
    unsafe fn dealloc_slowly(self, block: *mut u8, cache: Entered) {
        // SAFETY: as for `dealloc`.
        unsafe {
            if !self.has_slabs() {
                drop(cache);
                return self.credit_and_give_back(block);
            }
            let freed = Freed::of(block, self);
            match freed.sole_owner() {
                Some(owner) => {
                    self.poison(block);
                    add_to_batch(freed, owner, cache)
                }
                None => self.dealloc_by_tag(block, cache),
            }
        }
    }

    /// Inside a scope, this only prefetches the tag, and a later free reads it.
    #[inline(never)]
    unsafe fn dealloc_by_tag(self, mut block: *mut u8, cache: Entered) {
        let mut class = self;
        if cache.counters().may_defer(free_deferred) {
            let Some(older) = deferred::exchange(block, self) else { return };
            (block, class) = (older.0.as_ptr(), older.1);
        }
        // SAFETY: this call or an earlier one was given the block, with this class.
        unsafe {
            let owner = Tag::read(block, class).owner();
            class.poison(block);
            add_to_batch(Freed::of(block, class), owner, cache)
        }
    }

    #[inline(never)]
    unsafe fn dealloc_uncached(self, block: *mut u8) {
        super::attach::<Jemalloc>();
        drop(Entered::try_reopening());
        // SAFETY: as for `dealloc`.
        unsafe { self.credit_and_give_back(block) }
    }

    #[inline(never)]
    unsafe fn credit_and_give_back(self, block: *mut u8) {
        // SAFETY: as for `dealloc`.
        unsafe {
            hook::credit(Tag::read(block, self).owner(), self.bytes());
            self.give_back(block);
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which is of this class.
    #[inline(always)]
    unsafe fn give_back(self, block: *mut u8) {
        // SAFETY: the class says where the block came from.
        unsafe {
            if self.has_slabs() {
                self.poison(block);
                slab::free(Freed::of(block, self));
            } else {
                BudgetedJemalloc.dealloc(block, self.layout());
            }
        }
    }
}

/// # Safety
///
/// The caller gives up `block`, which is one block and is poisoned.
#[inline(always)]
unsafe fn add_to_batch(block: Freed, owner: Owner, cache: Entered) {
    let (counters, bytes) = (cache.counters(), block.class().bytes());
    if cache.small.batch.push(block) {
        return credit_and_flush_batch(cache, owner, bytes);
    }
    drop(cache);
    counters.credit_to_cache(owner, bytes);
}

#[inline(never)]
fn credit_and_flush_batch(cache: Entered, owner: Owner, bytes: usize) {
    cache.counters().credit_to_cache(owner, bytes);
    cache.hidden(|| cache.small.flush_batch(cache.counters()));
}

fn free_deferred() {
    for (block, class) in deferred::take_all() {
        // SAFETY: `dealloc_by_tag` was given it, with this class.
        unsafe { class.credit_and_give_back(block.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_at_most_360_kib() {
        let listed: usize = Class::all().map(|class| class.bytes() * list::capacity(class)).sum();
        // The block that fills the batch can take it past its bound.
        let bytes = listed + free_batch::MOST_BYTES + 256;
        assert!(bytes <= 360 << 10, "{bytes}");
    }
}
