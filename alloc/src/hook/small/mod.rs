//! Small blocks, which end in a tag that names their owner.
//!
//! A block comes from the thread's list for its class, and goes back there. Behind the lists are
//! slabs for the smallest classes, and jemalloc for the others. A free block that the thread keeps
//! has no owner and counts as cached.

mod class;
mod list;
mod outbox;
mod slabs;
mod tag;
mod waiting;

use std::alloc::GlobalAlloc;
use std::ptr::null_mut;

pub(super) use class::Class;
use list::List;
pub(super) use list::set_lists_meter;
use memweir_tracker::hook::{self, Owner, ThreadCounters};
use outbox::Outbox;
use slabs::Returned;
pub(crate) use slabs::sweep_shelves;
use tag::Tag;

use super::thread;
use crate::heap::Jemalloc;
use crate::owner_map::OwnerMap;

impl Class {
    /// Every call that it makes is its last step, so that it needs no stack frame.
    #[inline(always)]
    pub(super) fn alloc(self) -> *mut u8 {
        let list = List::of(self);
        let Some(block) = list.pop() else { return self.alloc_past_list() };
        // SAFETY: the list had the block, and so it has a tag.
        unsafe {
            let meter = list.meter();
            if let Some(tag) = Tag::read(block, self).passed_to(meter.owner())
                && meter.try_charge_cached(self.bytes())
            {
                tag.write(block, self);
                return block;
            }
            self.reuse_slowly(block, meter)
        }
    }

    /// # Safety
    ///
    /// `block` has just come off the list.
    #[cold]
    #[inline(never)]
    unsafe fn reuse_slowly(self, block: *mut u8, meter: ThreadCounters) -> *mut u8 {
        // SAFETY: as for this function.
        unsafe { self.retag(block, meter.owner()) };
        meter.charge_cached(self.bytes());
        block
    }

    /// # Safety
    ///
    /// The caller has `block`, which is of this class and has a tag.
    #[inline(always)]
    unsafe fn retag(self, block: *mut u8, owner: Owner) {
        // SAFETY: as for this function. The class is tested too, so that no mark can lead to a slab
        // that is not there.
        unsafe {
            let tag = Tag::read(block, self).passed_to(owner).unwrap_or_else(|| {
                if self.has_slabs() {
                    slabs::forget_owner(block);
                }
                Tag::new(owner, false)
            });
            tag.write(block, self);
        }
    }

    #[inline(never)]
    fn alloc_past_list(self) -> *mut u8 {
        thread::attach::<Jemalloc>();
        if self.has_slabs() {
            return self.alloc_from_slab();
        }
        // SAFETY: the layout is not empty, and the new block is of this class.
        unsafe {
            let block = Jemalloc.alloc(self.layout());
            if !block.is_null() {
                Tag::new(hook::charge(self.bytes()), false).write(block, self);
            }
            block
        }
    }

    /// Takes several blocks, and lists all but the one that it returns.
    #[inline(never)]
    fn alloc_from_slab(self) -> *mut u8 {
        let (list, owner) = (List::of(self), hook::owner());
        let Some(mut blocks) = slabs::take(self, owner) else { return null_mut() };
        let Some(first) = blocks.next() else { return null_mut() };
        // SAFETY: the blocks are ours, and of this class.
        unsafe {
            let tag = Tag::new(owner, Returned::of(first, self).sole_owner().is_some());
            self.unpoison(first);
            tag.write(first, self);
            match thread::meter().filter(|_| blocks.len() <= list.room()) {
                Some(meter) => {
                    meter.add_cached(blocks.len() * self.bytes());
                    list.fill(blocks, tag);
                }
                // Nothing will tell this thread that it ends, so it may keep nothing.
                None => {
                    slabs::give_back(self, blocks);
                    slabs::let_go(self);
                }
            }
        }
        hook::charge(self.bytes());
        first
    }

    /// A block whose user may overwrite the tag, so the owner moves to `owners`.
    #[inline(always)]
    pub(super) fn alloc_untagged(self, owners: &OwnerMap, size: usize) -> *mut u8 {
        let block = self.alloc();
        if !block.is_null() {
            // SAFETY: the new block has a tag.
            owners.enter(block, size, unsafe { Tag::read(block, self).owner() }, self.bytes());
        }
        block
    }

    /// # Safety
    ///
    /// The class has no slabs. The caller gives up `block`, which jemalloc gave in this class, and
    /// which is charged to `owner`.
    #[inline(always)]
    pub(super) unsafe fn dealloc_untagged(self, block: *mut u8, owner: Owner) {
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
    pub(super) unsafe fn adopt(self, block: *mut u8) {
        // SAFETY: as for this function, so it has a tag.
        unsafe {
            let owner = Tag::read(block, self).owner();
            if owner != hook::owner() {
                self.retag(block, hook::recharge(owner, self.bytes(), self.bytes()));
            }
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which is of this class and has a tag.
    #[inline(always)]
    pub(super) unsafe fn dealloc(self, block: *mut u8) {
        let list = List::of(self);
        // SAFETY: as for this function, so it has a tag. A list with room has a meter.
        unsafe {
            if list.room() == 0 {
                return self.dealloc_past_list(block, thread::meter(), Outbox::of_thread());
            }
            let owner = Tag::read(block, self).owner();
            list.push(block);
            list.meter().credit_to_cache(owner, self.bytes());
        }
    }

    /// A full list means that many blocks are being freed, and those are seldom in the processor's
    /// cache. Blocks that were allocated together have one owner, which their slab knows.
    ///
    /// The caller finds the thread-locals: in a library that is a call, and would need a stack frame.
    #[inline(never)]
    unsafe fn dealloc_past_list(
        self,
        block: *mut u8,
        meter: Option<ThreadCounters>,
        outbox: &Outbox,
    ) {
        // SAFETY: as for `dealloc`.
        unsafe {
            let Some(meter) = meter.filter(|_| self.has_slabs()) else {
                return self.dealloc_unkept(block);
            };
            let returned = Returned::of(block, self);
            match returned.sole_owner() {
                Some(owner) => {
                    self.poison(block);
                    send_back(returned, owner, meter, outbox)
                }
                None => self.dealloc_by_tag(block, meter),
            }
        }
    }

    /// Where it may, this only prefetches the tag, and reads it some frees later.
    #[inline(never)]
    unsafe fn dealloc_by_tag(self, mut block: *mut u8, meter: ThreadCounters) {
        let mut class = self;
        if meter.may_defer(free_waiting) {
            let Some(older) = waiting::exchange(block, self) else { return };
            (block, class) = (older.0.as_ptr(), older.1);
        }
        // SAFETY: this call or an earlier one was given the block, with this class.
        unsafe {
            let owner = Tag::read(block, class).owner();
            class.poison(block);
            send_back(Returned::of(block, class), owner, meter, Outbox::of_thread())
        }
    }

    #[inline(never)]
    unsafe fn dealloc_unkept(self, block: *mut u8) {
        thread::attach::<Jemalloc>();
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
                slabs::finish(Returned::of(block, self));
            } else {
                Jemalloc.dealloc(block, self.layout());
            }
        }
    }
}

/// # Safety
///
/// The caller gives up `block`, which is one block and is poisoned.
#[inline(always)]
unsafe fn send_back(block: Returned, owner: Owner, meter: ThreadCounters, outbox: &Outbox) {
    let bytes = block.class().bytes();
    if outbox.push(block) {
        return keep_and_empty(meter, owner, bytes);
    }
    meter.credit_to_cache(owner, bytes);
}

#[inline(never)]
fn keep_and_empty(meter: ThreadCounters, owner: Owner, bytes: usize) {
    meter.credit_to_cache(owner, bytes);
    empty_outbox(meter);
}

#[inline(always)]
fn empty_outbox(meter: ThreadCounters) {
    let (blocks, bytes) = Outbox::of_thread().take_all();
    meter.remove_cached(bytes);
    // SAFETY: only `send_back` fills the outbox, and each entry leaves it once.
    blocks.for_each(|blocks| unsafe { slabs::finish(blocks) });
}

fn free_waiting() {
    for (block, class) in waiting::take_all() {
        // SAFETY: `dealloc_by_tag` was given it, with this class.
        unsafe { class.dealloc_unkept(block.as_ptr()) };
    }
}

/// Gives back the calling thread's free blocks and slabs.
pub(super) fn give_all_back() {
    let Some(meter) = thread::meter() else { return };
    free_waiting();
    for class in Class::all() {
        while let Some(block) = List::of(class).pop() {
            meter.remove_cached(class.bytes());
            // SAFETY: the list of this class had it.
            unsafe { class.give_back(block) };
        }
    }
    empty_outbox(meter);
    Class::all().filter(|class| class.has_slabs()).for_each(slabs::let_go);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_at_most_360_kib() {
        let listed: usize = Class::all().map(|class| class.bytes() * list::capacity(class)).sum();
        // The block that fills the outbox can take it past its bound.
        let bytes = listed + outbox::MOST_BYTES + 256;
        assert!(bytes <= 360 << 10, "{bytes}");
    }
}
