//! malloc and free through the hook, in a query's scope, against the same calls without it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use memweir::heap::Jemalloc;
use memweir::{MemTracker, Runtime, TrackingAllocator, untracked};
use mimalloc::MiMalloc;

use crate::board::{Board, looped, repeated, timed};

const OPERATIONS: usize = 1 << 20;

static TRACKED: TrackingAllocator = TrackingAllocator::new();

/// A live block. Its first byte is written, as any user of it would.
struct Block(*mut u8, usize);

// SAFETY: a `Block` is the only owner of its memory, and any thread may free it.
unsafe impl Send for Block {}

/// Out of line and with a size unknown to the compiler, like the global allocator's own entry.
#[inline(never)]
fn allocate(heap: &impl GlobalAlloc, size: usize, align: usize) -> *mut u8 {
    // SAFETY: every caller passes a small size that is not zero, and an alignment of one.
    unsafe { heap.alloc(Layout::from_size_align_unchecked(size, align)) }
}

#[inline(never)]
fn deallocate(heap: &impl GlobalAlloc, start: *mut u8, size: usize, align: usize) {
    // SAFETY: `Block::free` passes what `allocate` gave, with the same heap and layout.
    unsafe { heap.dealloc(start, Layout::from_size_align_unchecked(size, align)) }
}

impl Block {
    #[inline(always)]
    fn new(heap: &impl GlobalAlloc, size: usize, align: usize) -> Self {
        let start = allocate(heap, size, align);
        assert!(!start.is_null());
        // SAFETY: `start` is not null, and the block has at least one byte.
        unsafe { start.write_volatile(1) };
        Self(start, size)
    }

    #[inline(always)]
    fn free(self, heap: &impl GlobalAlloc, align: usize) {
        deallocate(heap, self.0, self.1, align);
    }
}

/// Starts this thread's batching, as its first allocation does in a program that has the hook.
pub fn attach() {
    Block::new(&TRACKED, 1, 1).free(&TRACKED, 1);
}

/// Sizes from 8 bytes to `most`, with each power of two as likely as the next.
fn sizes(most: usize) -> Vec<u16> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..OPERATIONS).map(|_| (8.0 * (most as f64 / 8.0).powf(rng.f64())) as u16).collect()
}

/// Keeps `live` blocks, and times replacing one in scattered order by one of each size.
fn churn(heap: &impl GlobalAlloc, sizes: &[u16], live: usize) -> Duration {
    assert!(live.is_power_of_two());
    let align = black_box(1);
    let new = |&size: &u16| Block::new(heap, size.into(), align);
    let mut blocks: Vec<_> = sizes.iter().rev().take(live).map(new).collect();
    let time = timed(|| {
        for (size, place) in sizes.iter().zip((0usize..).step_by(0x9e37_79b1)) {
            std::mem::replace(&mut blocks[place & (live - 1)], new(size)).free(heap, align);
        }
    });
    blocks.into_iter().for_each(|block| block.free(heap, align));
    time
}

fn fill_and_free(heap: &impl GlobalAlloc, sizes: &[u16]) {
    let align = black_box(1);
    let blocks: Vec<_> = sizes.iter().map(|&size| Block::new(heap, size.into(), align)).collect();
    blocks.into_iter().for_each(|block| block.free(heap, align));
}

fn churn_on_two_threads(
    heap: &(impl GlobalAlloc + Sync),
    sizes: &[u16],
    scope: &MemTracker,
) -> Duration {
    std::thread::scope(|threads| {
        let other = threads.spawn(|| scope.in_scope(|| churn(heap, sizes, 256)));
        churn(heap, sizes, 256).max(other.join().expect("it does not panic"))
    })
}

/// The thread that frees is in no scope.
fn free_elsewhere(heap: &(impl GlobalAlloc + Sync), sizes: &[u16]) {
    let (align, (sender, receiver)) = (black_box(1), sync_channel::<Vec<Block>>(8));
    std::thread::scope(|threads| {
        threads.spawn(move || {
            receiver.into_iter().flatten().for_each(|block| block.free(heap, align))
        });
        for sizes in sizes.chunks(4096) {
            sender
                .send(sizes.iter().map(|&size| Block::new(heap, size.into(), align)).collect())
                .expect("the other thread lives");
        }
        drop(sender);
    });
}

macro_rules! on_each_heap {
    (|$heap:ident| $work:expr) => {
        on_each_heap!($heap, $work, "memweir" TRACKED, "jemalloc" Jemalloc, "glibc" System, "mimalloc" MiMalloc)
    };
    ($heap:ident, $work:expr, $($name:literal $value:expr),*) => {
        vec![$(repeated($name, || { let $heap = &$value; $work })),*]
    };
}

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("hook") {
        return;
    }
    let (one, mixed, small) = (vec![64; OPERATIONS], sizes(2048), sizes(128));
    let entered = scope.enter();
    for (work, heaps) in [
        ("malloc and free, 64 bytes", on_each_heap!(|heap| churn(heap, &one, 256))),
        ("malloc and free, 8 bytes to 2 KiB", on_each_heap!(|heap| churn(heap, &mixed, 256))),
        ("  outside any scope", on_each_heap!(|heap| untracked(|| churn(heap, &mixed, 256)))),
        ("  on two threads", on_each_heap!(|heap| churn_on_two_threads(heap, &mixed, scope))),
        (
            "malloc, and free by another thread",
            on_each_heap!(|heap| timed(|| free_elsewhere(heap, &small))),
        ),
    ] {
        board.compare(work, OPERATIONS, heaps);
    }
    let heaps = on_each_heap!(|heap| churn(heap, &small, OPERATIONS));
    board.compare_slow("malloc and free among 1M live blocks", OPERATIONS, heaps);
    let heaps = on_each_heap!(|heap| timed(|| fill_and_free(heap, &small)));
    board.compare_slow("malloc of 1M blocks, then free in order", OPERATIONS, heaps);
    drop(entered);

    let in_scope = looped("memweir", || black_box(scope).in_scope(|| black_box(())));
    board.compare("entering and leaving a scope", 1, vec![in_scope]);
    let enter = looped("memweir", || drop(black_box(black_box(scope).enter())));
    board.compare("  with a guard", 1, vec![enter]);
}

/// The same work in a task that is sampled for its heap profile, and in one that is not.
pub fn run_sampled(board: &mut Board, runtime: &Runtime) {
    if !board.wants("sampling") {
        return;
    }
    let [on, off] =
        ["on", "off"].map(|label| runtime.query(label).start().expect("nothing queues"));
    runtime.set_task_heap_sampling(on.id(), true);
    for (work, sizes, live) in [
        ("sampled malloc and free, 64 bytes", vec![64; OPERATIONS], 256),
        ("sampled malloc and free, 8 bytes to 2 KiB", sizes(2048), 256),
        ("sampled malloc and free among 1M live blocks", sizes(128), OPERATIONS),
    ] {
        let sizes = &sizes;
        let tasks = [("memweir", &on), ("sampling off", &off)].map(|(name, task)| {
            repeated(name, move || task.in_scope(|| churn(&TRACKED, sizes, live)))
        });
        board.compare(work, OPERATIONS, tasks.into());
    }
}
