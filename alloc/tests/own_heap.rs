//! A host's own heap under the hook. This one counts its calls.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use common::{M, manager, query};
use futures::FutureExt;
use memweir_alloc::{Heap, TrackingAllocator, heap_control};
use memweir_tracker::{TrackedFutureExt, carry_scope};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static PURGES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to `System`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as for this function.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as for this function.
        unsafe { System.dealloc(block, layout) }
    }
}

impl Heap for Counting {
    fn purge() {
        PURGES.set(PURGES.get() + 1);
    }
}

#[global_allocator]
static ALLOC: TrackingAllocator<Counting> = TrackingAllocator::with_heap(Counting);

#[test]
fn entering_a_scope_and_a_reservation_that_fits_allocate_nothing() {
    let task = query(&manager(100));
    let tracker = task.tracker("t");
    let before = ALLOCATIONS.get();
    task.in_scope(|| {
        let _entered = tracker.enter();
        carry_scope(|| tracker.checkpoint())().unwrap();
        drop(tracker.try_reserve(M).unwrap());
        drop(tracker.reserve(M).tracked(&task).now_or_never().unwrap().unwrap());
    });
    assert_eq!(ALLOCATIONS.get(), before);

    // A scope that goes on reserving sets a lease up, once.
    let reserve = |times| (0..times).for_each(|_| drop(tracker.try_reserve(M).unwrap()));
    reserve(10);
    let before = ALLOCATIONS.get();
    reserve(1000);
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn the_hook_makes_one_call_for_each_block_and_the_heap_s_purge_is_used() {
    let task = query(&manager(100));
    let before = ALLOCATIONS.get();
    let _blocks = task.in_scope(|| [10, M].map(|size| black_box(Vec::<u8>::with_capacity(size))));
    assert_eq!((ALLOCATIONS.get() - before, task.used_bytes()), (2, M + 14));
    heap_control(memweir_tracker::Size::Percent(5.0)).release_all();
    assert_eq!(PURGES.get(), 1);
}
