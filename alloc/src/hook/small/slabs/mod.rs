//! Where the smallest blocks come from: slabs, which hand them out and take them back in batches.
//!
//! For each class a thread holds one slab to take from. Any thread gives blocks back to any slab,
//! without a lock, and its pages return to jemalloc once it has neither a holder nor a block out. A
//! slab with enough free blocks goes on a shelf of the current core, to be used before a new one.

mod shelf;
mod slab;

use std::cell::Cell;
use std::iter;

use memweir_tracker::hook::Owner;
use shelf::Shelf;
pub(super) use slab::{MOST_BYTES, Returned, forget_owner};
use slab::{Run, Slab};

use super::Class;
use crate::cores::current_core;

/// Cores with higher numbers share shelves with these.
const CORES: usize = 16;

/// A sweep visits every shelved slab, so it waits until this many records have outlived their pages.
const WORTH_SWEEPING: usize = 1024;

/// After a bulk free, a shelf can have very many records without pages on top.
const MOST_POPS: usize = 32;

static SHELVES: [[Shelf; Class::WITH_SLABS]; CORES] =
    [const { [const { Shelf::new() }; Class::WITH_SLABS] }; CORES];

thread_local! {
    static HELD: [Cell<Option<Slab>>; Class::WITH_SLABS] =
        const { [const { Cell::new(None) }; Class::WITH_SLABS] };
}

/// The remainder changes nothing for a class with slabs, and rules out a panic.
fn slot(class: Class) -> usize {
    class.index() % Class::WITH_SLABS
}

/// From 1 to 64 poisoned blocks of a class with slabs, which the caller tags for `owner`. `None` if
/// the heap is out of memory.
#[inline]
pub(super) fn take(class: Class, owner: Owner) -> Option<Run> {
    while class.has_slabs() {
        let held = HELD.with(|held| held[slot(class)].get());
        // SAFETY: this thread holds it.
        if let Some(run) = held.and_then(|slab| unsafe { slab.take(owner) }) {
            return Some(run);
        }
        let next = unshelve(class).or_else(|| Slab::create(class, owner))?;
        replace_held(class, Some(next));
    }
    None
}

/// Ends the calling thread's hold on a slab of this class, so that it can be freed or used elsewhere.
pub(super) fn let_go(class: Class) {
    replace_held(class, None);
}

/// # Safety
///
/// The caller gives up `run`, which [`take`] gave for this class.
pub(super) unsafe fn give_back(class: Class, run: Run) {
    // SAFETY: as for this function.
    unsafe {
        if let Some(blocks) = Returned::of_run(run, class) {
            finish(blocks);
        }
    }
}

/// # Safety
///
/// The caller gives up `blocks`, which are poisoned.
#[inline]
pub(super) unsafe fn finish(blocks: Returned) {
    // SAFETY: as for this function.
    unsafe { shelve(blocks.class(), blocks.finish()) }
}

/// Frees the records that wait on a shelf although their pages have gone.
pub(crate) fn sweep_shelves() {
    if !slab::take_emptied_count(WORTH_SWEEPING) {
        return;
    }
    for shelf in SHELVES.as_flattened() {
        let (taken, kept) = (shelf.take_all(), Shelf::new());
        // SAFETY: each has just come off a shelf, and goes back to that one if it is told to.
        unsafe {
            let held = iter::from_fn(|| taken.pop()).filter_map(|slab| slab.hold());
            held.filter_map(|slab| slab.let_go()).for_each(|slab| kept.push(slab));
            // In their old order, so that those at the bottom go on draining.
            iter::from_fn(|| kept.pop()).for_each(|slab| shelf.push(slab));
        }
    }
}

fn replace_held(class: Class, slab: Option<Slab>) {
    if let Some(old) = HELD.with(|held| held[slot(class)].replace(slab)) {
        // SAFETY: this thread held it, for this class.
        unsafe { shelve(class, old.let_go()) };
    }
}

/// # Safety
///
/// The caller was told to shelve `slab`, which is of this class.
#[inline]
unsafe fn shelve(class: Class, slab: Option<Slab>) {
    if let Some(slab) = slab {
        let shelf = shelves(class).find(|shelf| !shelf.is_in_use());
        // SAFETY: as for this function.
        unsafe { shelf.unwrap_or(&SHELVES[0][slot(class)]).push(slab) }
    }
}

#[inline(never)]
fn unshelve(class: Class) -> Option<Slab> {
    let popped = shelves(class).flat_map(|shelf| iter::from_fn(|| shelf.pop()));
    // SAFETY: each has just come off a shelf.
    popped.take(MOST_POPS).find_map(|slab| unsafe { slab.hold() })
}

/// Those of a class, starting with the current core's.
fn shelves(class: Class) -> impl Iterator<Item = &'static Shelf> {
    let own = current_core() % CORES;
    (own..own + CORES).map(move |core| &SHELVES[core % CORES][slot(class)])
}
