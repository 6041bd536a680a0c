//! The slabs, the partial-slab list and the thread cache's gate under loom, which `scripts/loom.sh` runs.
//!
//! The real source files are compiled here against loom's atomics, and against a heap that finds a
//! double free, a leak and most uses after a free.
#![cfg(memweir_loom)]
#![allow(dead_code, unused_imports, reason = "the models use a part of each file")]

#[path = "../src/slab/freed.rs"]
mod freed;
#[path = "../src/thread_cache/gate.rs"]
mod gate;
#[path = "../src/slab/meta.rs"]
mod meta;
#[path = "../src/os/mod.rs"]
mod os;
#[path = "../src/page_map.rs"]
mod page_map;
#[path = "../src/slab/partial.rs"]
mod partial;
#[path = "../src/poison.rs"]
mod poison;
#[path = "../src/prefetch.rs"]
mod prefetch;

mod sync {
    pub use loom::sync::atomic::*;

    /// With `membarrier` on the other side, that is what it amounts to.
    pub fn light_fence() {
        fence(Ordering::SeqCst);
    }
}

mod size_class {
    #[derive(Clone, Copy)]
    pub struct Class(pub usize);

    impl Class {
        pub fn bytes(self) -> usize {
            self.0
        }
    }
}

mod heap {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::RefCell;

    thread_local! {
        // Loom runs all of a model's threads on one. Freed blocks are kept until the model ends.
        static BLOCKS: RefCell<Vec<(*mut u8, Layout, bool)>> = const { RefCell::new(Vec::new()) };
    }

    pub struct BudgetedJemalloc;

    // SAFETY: the blocks are the system's.
    unsafe impl GlobalAlloc for BudgetedJemalloc {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: as for this function.
            let block = unsafe { System.alloc(layout) };
            BLOCKS.with_borrow_mut(|blocks| blocks.push((block, layout, true)));
            block
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            BLOCKS.with_borrow_mut(|blocks| {
                let (.., is_live) = blocks.iter_mut().find(|known| known.0 == block).unwrap();
                assert!(std::mem::take(is_live), "a double free");
            });
            // SAFETY: the block is still allocated. Loom panics at any use of an atomic that has these bytes.
            unsafe { block.write_bytes(0x7f, layout.size()) };
        }
    }

    pub fn assert_all_freed() {
        for (block, layout, is_live) in BLOCKS.take() {
            assert!(!is_live, "a leak");
            // SAFETY: `alloc` got it from there.
            unsafe { System.dealloc(block, layout) };
        }
    }
}

use freed::Freed;
use gate::{Gate, State};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use meta::Slab;
use partial::PartialList;
use size_class::Class;

/// Four blocks to a slab, so that each free is worth a place on the list.
const CLASS: Class = Class(1024);

fn model(scenario: fn(&Arc<PartialList>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let (top, is_popping) =
            (sync::AtomicPtr::new(std::ptr::null_mut()), sync::AtomicBool::new(false));
        let list = Arc::new(PartialList { top, is_popping });
        scenario(&list);
        // SAFETY: each slab has just been popped.
        assert!(std::iter::from_fn(|| list.pop()).all(|slab| unsafe { slab.hold() }.is_none()));
        heap::assert_all_freed();
    });
}

fn take(slab: Slab) -> Vec<*mut u8> {
    // SAFETY: each caller holds the slab.
    unsafe { slab.take() }.into_iter().flatten().collect()
}

fn free(list: &PartialList, blocks: &[*mut u8]) {
    for &block in blocks {
        // SAFETY: each caller frees its blocks once.
        unsafe {
            let run = Freed::runs(&[block], CLASS).next().unwrap();
            run.mark_free().into_iter().for_each(|slab| list.push(slab));
        }
    }
}

fn release(list: &PartialList, slab: Slab) {
    // SAFETY: each caller holds the slab.
    unsafe { slab.release().into_iter().for_each(|slab| list.push(slab)) };
}

/// Takes what a listed slab has, and frees it again.
fn reuse(list: &PartialList) {
    // SAFETY: it has just been popped.
    if let Some(slab) = list.pop().and_then(|slab| unsafe { slab.hold() }) {
        let blocks = take(slab);
        release(list, slab);
        free(list, &blocks);
    }
}

/// A slab with all its blocks in use, and its holder.
fn full_slab() -> (Slab, Vec<*mut u8>) {
    let slab = Slab::create(CLASS).unwrap();
    (slab, take(slab))
}

#[test]
fn a_slab_goes_once_with_the_last_of_two_frees_and_a_release() {
    model(|list| {
        let (slab, blocks) = full_slab();
        free(list, &blocks[2..]);
        let threads = [blocks[0], blocks[1]].map(|block| {
            let list = list.clone();
            thread::spawn(move || free(&list, &[block]))
        });
        release(list, slab);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_listed_slab_is_reused_or_gone_while_its_last_block_is_freed() {
    model(|list| {
        let (slab, blocks) = full_slab();
        free(list, &blocks[2..]);
        release(list, slab);
        let theirs = list.clone();
        let freeing = thread::spawn(move || free(&theirs, &blocks[..2]));
        reuse(list);
        freeing.join().unwrap();
    });
}

#[test]
fn two_threads_pop_and_push_without_losing_a_slab() {
    model(|list| {
        let last_blocks = [(); 2].map(|()| {
            let (slab, blocks) = full_slab();
            free(list, &blocks[3..]);
            release(list, slab);
            blocks[..3].to_vec()
        });
        let theirs = list.clone();
        let other = thread::spawn(move || reuse(&theirs));
        reuse(list);
        other.join().unwrap();
        last_blocks.iter().for_each(|blocks| free(list, blocks));
    });
}

#[test]
fn a_cache_is_never_used_by_its_owner_and_another_thread_at_once() {
    loom::model(|| {
        let shared = Arc::new((Gate::locked(), UnsafeCell::new(0)));
        shared.0.unlock(State::Open);
        let theirs = shared.clone();
        let taking = thread::spawn(move || {
            let (gate, cache) = &*theirs;
            for _ in 0..2 {
                if gate.try_lock(State::Open) {
                    sync::fence(sync::Ordering::SeqCst);
                    let is_idle = !gate.is_owner_inside();
                    if is_idle {
                        cache.with_mut(|_| ());
                    }
                    gate.unlock(if is_idle { State::Emptied } else { State::Open });
                }
            }
        });
        let (gate, cache) = &*shared;
        for _ in 0..3 {
            if gate.enter() {
                cache.with_mut(|_| ());
                gate.leave();
            } else {
                gate.reopen();
            }
        }
        taking.join().unwrap();
    });
}
