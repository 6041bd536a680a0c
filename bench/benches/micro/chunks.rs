//! Getting a chunk, touching each of its pages and giving it back, again and again.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;

use memweir::heap::Jemalloc;
use memweir::{Allocator, Bytes, MemTracker};

use crate::board::{Board, looped};

/// # Safety
///
/// The caller owns `size` bytes at `start`.
#[inline(never)]
unsafe fn touch(start: *mut u8, size: usize) {
    // SAFETY: each offset is under `size`.
    (0..size).step_by(4096).for_each(|offset| unsafe { start.add(offset).write_volatile(1) });
}

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("chunks") {
        return;
    }
    let _entered = scope.enter();
    for size in (12..=25).map(|bits| 1usize << bits) {
        let layout = Layout::from_size_align(size, 16).expect("a small power of two");
        let ours = looped("memweir", || {
            let chunk = Allocator.allocate(black_box(layout)).expect("it is far under the limit");
            // SAFETY: this closure has the only handle to a chunk of `size` bytes.
            unsafe { touch(chunk.as_ptr().as_ptr(), size) };
        });
        // SAFETY: the block is checked, used within its size, and freed with its layout.
        let peer = looped("jemalloc", || unsafe {
            let start = Jemalloc.alloc(black_box(layout));
            assert!(!start.is_null());
            touch(start, size);
            Jemalloc.dealloc(start, layout);
        });
        let held = Allocator.allocate(layout).expect("it is far under the limit");
        // SAFETY: this closure has the only handle to a chunk of `size` bytes.
        let floor = looped("the touching alone", || unsafe { touch(held.as_ptr().as_ptr(), size) });
        let floor = (size >= 256 << 10).then_some(floor);
        let contenders = [ours, peer].into_iter().chain(floor).collect();
        board.compare(&format!("reusing a chunk of {}", Bytes(size)), 1, contenders);
    }
}
