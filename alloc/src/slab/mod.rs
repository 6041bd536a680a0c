//! Slabs: a page cut into blocks of one small size class, taken and freed in batches.
//!
//! For each class, a thread cache *holds* one slab, and only the holder takes blocks from it. Any thread
//! frees blocks to any slab, without a lock. A slab with no holder and enough free blocks goes on a
//! per-core partial-slab list, to be used before a new one. Its page returns to jemalloc once it has
//! no holder and no block in use.

mod freed;
mod meta;
mod partial;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::iter;

use freed::Freed;
pub(crate) use meta::SLAB_BYTES;
use meta::{Blocks, Slab, WORD_BLOCKS};
use partial::PartialList;

use crate::os::current_core;
use crate::size_class::Class;
use crate::sync::{AtomicBool, AtomicPtr};

/// Cores with higher numbers share lists with these.
const CORES: usize = 16;

/// A sweep visits every listed slab, so it waits until this many have lost their pages.
const WORTH_SWEEPING: usize = 1024;

/// How many words of bitmaps are loading before the first is changed.
const PREFETCHED_RUNS: usize = 16;

/// Bounds one search of the lists. After a bulk free, very many slabs on top can be without pages.
const MOST_POPS: usize = 32;

#[allow(clippy::declare_interior_mutable_const, reason = "each use is a new list")]
const EMPTY_LIST: PartialList =
    PartialList { top: AtomicPtr::new(std::ptr::null_mut()), is_popping: AtomicBool::new(false) };

static PARTIAL: [[PartialList; Class::WITH_SLABS]; CORES] =
    [const { [EMPTY_LIST; Class::WITH_SLABS] }; CORES];

/// The remainder changes nothing for a class with slabs, and rules out a panic.
fn slot(class: Class) -> usize {
    class.index() % Class::WITH_SLABS
}

/// The slab that one thread cache holds for each class.
#[derive(Default)]
pub(crate) struct HeldSlabs([Cell<Option<Slab>>; Class::WITH_SLABS]);

impl HeldSlabs {
    /// From 1 to 64 poisoned blocks of a class with slabs. `None` if the heap is out of memory.
    #[inline]
    pub(crate) fn take(&self, class: Class) -> Option<Blocks> {
        while class.has_slabs() {
            let held = self.0[slot(class)].get();
            // SAFETY: the slab is held through this value, which one thread uses at a time.
            if let Some(blocks) = held.and_then(|slab| unsafe { slab.take() }) {
                return Some(blocks);
            }
            let next = pop_partial(class).or_else(|| Slab::create(class))?;
            self.replace(class, Some(next));
        }
        None
    }

    /// Ends the hold on a slab of this class, so that it can be freed or used elsewhere.
    pub(crate) fn release(&self, class: Class) {
        self.replace(class, None);
    }

    fn replace(&self, class: Class, slab: Option<Slab>) {
        if let Some(old) = self.0[slot(class)].replace(slab) {
            // SAFETY: `old` was held here, for this class.
            unsafe { push_partial(class, old.release()) };
        }
    }
}

/// One block that is not poisoned, for a thread that has no cache.
pub(crate) fn take_one(class: Class) -> Option<*mut u8> {
    let (slabs, mut taken) = (HeldSlabs::default(), [std::ptr::null_mut(); WORD_BLOCKS]);
    let count = iter::zip(&mut taken, slabs.take(class)?).map(|(at, block)| *at = block).count();
    let (&first, rest) = taken[..count].split_first()?;
    // SAFETY: the slab has just given these blocks.
    unsafe {
        free_all(rest, class);
        class.unpoison(first);
    }
    slabs.release(class);
    Some(first)
}

/// # Safety
///
/// The caller gives up `blocks`, which are poisoned and of this class, and came from slabs.
pub(crate) unsafe fn free_all(blocks: &[*mut u8], class: Class) {
    // SAFETY: as for this function.
    let mut runs = unsafe { Freed::runs(blocks, class) };
    loop {
        let mut batch = [None; PREFETCHED_RUNS];
        for (slot, run) in iter::zip(&mut batch, &mut runs) {
            run.prefetch();
            *slot = Some(run);
        }
        for run in batch {
            let Some(run) = run else { return };
            // SAFETY: as for this function. `mark_free` returns only a slab that `push_partial` accepts.
            unsafe { push_partial(class, run.mark_free()) };
        }
    }
}

/// Frees the metadata of listed slabs whose pages have gone.
pub(crate) fn sweep_partial_lists() {
    if !meta::take_emptied_count(WORTH_SWEEPING) {
        return;
    }
    for list in PARTIAL.as_flattened() {
        let (taken, kept) = (list.take_all(), EMPTY_LIST);
        // SAFETY: each slab is held right after its pop, and pushed only if `release` returns it.
        unsafe {
            let held = iter::from_fn(|| taken.pop()).filter_map(|slab| slab.hold());
            held.filter_map(|slab| slab.release()).for_each(|slab| kept.push(slab));
            // In their old order, so that those at the bottom go on draining.
            iter::from_fn(|| kept.pop()).for_each(|slab| list.push(slab));
        }
    }
}

/// # Safety
///
/// `slab` is of this class, and meets the contract of [`PartialList::push`].
#[inline]
unsafe fn push_partial(class: Class, slab: Option<Slab>) {
    if let Some(slab) = slab {
        let list = partial_lists(class).find(|list| !list.is_being_popped());
        // SAFETY: as for this function.
        unsafe { list.unwrap_or(&PARTIAL[0][slot(class)]).push(slab) }
    }
}

/// A listed slab, which the caller then holds.
#[inline(never)]
fn pop_partial(class: Class) -> Option<Slab> {
    let popped = partial_lists(class).flat_map(|list| iter::from_fn(|| list.pop()));
    // SAFETY: this thread has just popped the slab.
    popped.take(MOST_POPS).find_map(|slab| unsafe { slab.hold() })
}

/// The lists of a class, starting with the current core's.
fn partial_lists(class: Class) -> impl Iterator<Item = &'static PartialList> {
    let own = current_core() % CORES;
    (own..own + CORES).map(move |core| &PARTIAL[core % CORES][slot(class)])
}
