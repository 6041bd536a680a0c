//! Rust's allocator on another heap, beside a hooked `malloc`.
#![cfg(all(feature = "jemalloc", not(memweir_asan)))]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use common::{M, manager, query};
use memweir_alloc::{Heap, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator<System> = TrackingAllocator::with_heap(System);
memweir_alloc::hook_c_malloc!();

#[test]
fn the_system_heap_under_a_hooked_malloc_charges_a_block_once() {
    let task = query(&manager(100));
    let mut block = task.in_scope(|| vec![1u8; M]);
    assert!((M..M + 100).contains(&task.used_bytes()), "{}", task.used_bytes());
    task.in_scope(|| block.reserve_exact(M));
    assert!((2 * M..2 * M + 100).contains(&task.used_bytes()), "{}", task.used_bytes());
    drop(block);
    assert_eq!(task.used_bytes(), 0);
}

struct Panicking;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Panicking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for this function.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as for this function.
        unsafe { System.dealloc(block, layout) }
    }
}

impl Heap for Panicking {
    fn block_bytes(&self, _: Layout) -> usize {
        panic!("a fault in the host's heap")
    }
}

#[test]
fn a_panic_in_a_heap_aborts_and_does_not_unwind() {
    const CHILD: &str = "MEMWEIR_PANIC_IN_HEAP";
    if std::env::var_os(CHILD).is_some() {
        // SAFETY: the layout is not empty.
        let allocate =
            || unsafe { TrackingAllocator::with_heap(Panicking).alloc(Layout::new::<u64>()) };
        _ = std::panic::catch_unwind(allocate);
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["a_panic_in_a_heap", "--nocapture"]).env(CHILD, "1").output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("a fault in the host's heap"));
}
