//! The hook in awkward places.

use std::alloc::{self, Layout};
use std::hint::black_box;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{panic, thread};

use crate::common::{M, manager, query};

/// Allocates and frees one block of each kind, and returns their total length.
fn churn() -> usize {
    [10, 1000, 100_000].map(|size| black_box(vec![1u8; size])).iter().map(Vec::len).sum()
}

const CHURNED: usize = 101_010;

#[test]
fn a_byte_buffer_is_aligned_for_any_number_that_fits_in_it() {
    for size in 1..600usize {
        let align = 1 << size.ilog2().min(4);
        let buffers: [Vec<u8>; 4] = std::array::from_fn(|_| Vec::with_capacity(size));
        assert!(buffers.iter().all(|bytes| bytes.as_ptr().addr() % align == 0), "{size}");
    }
}

#[test]
fn it_allocates_before_main() {
    static EARLY: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn early() {
        EARLY.store(churn(), SeqCst);
    }
    #[used]
    #[unsafe(link_section = ".init_array")]
    static CONSTRUCTOR: extern "C" fn() = early;
    assert_eq!(EARLY.load(SeqCst), CHURNED);
}

#[test]
fn it_allocates_in_a_panic_hook_and_the_panic_leaves_the_scope() {
    struct Expected;
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| match info.payload().is::<Expected>() {
        true => assert_eq!(churn(), CHURNED),
        false => usual(info),
    }));
    let task = query(&manager(100));
    let panics = panic::AssertUnwindSafe(|| task.in_scope(|| panic::panic_any(Expected)));
    drop(panic::catch_unwind(panics).unwrap_err());
    assert!(memweir_tracker::MemTracker::current().is_none());
    assert_eq!((task.used_bytes(), task.peak_bytes() > 0), (0, true));
}

#[test]
#[cfg_attr(memweir_asan, ignore = "the sanitizer's own allocator may be locked at the fork")]
fn it_counts_in_a_child_that_was_forked_while_other_threads_allocated() {
    let manager = manager(100);
    let (task, busy, stop) = (query(&manager), query(&manager), AtomicBool::new(false));
    let statuses = thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(SeqCst) {
                busy.in_scope(churn);
            }
        });
        // SAFETY: the child only allocates, which the heaps allow after a fork, and then exits.
        let statuses = [(); 10].map(|()| unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(30);
                let block = task.in_scope(|| (churn(), vec![0u8; M]));
                let charged = task.used_bytes() >= M;
                drop(block);
                libc::_exit(i32::from(!charged || task.used_bytes() != 0));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        });
        stop.store(true, SeqCst);
        statuses
    });
    assert_eq!(statuses, [0; 10]);
}

#[test]
fn it_never_refuses_for_a_limit_and_charges_nothing_when_the_heap_does() {
    let task = query(&manager(1));
    task.cancel("stop");
    let mut block = task.in_scope(|| vec![3u8; 4 * M]);
    let used_bytes = task.used_bytes();
    task.in_scope(|| {
        assert!(block.try_reserve_exact(1 << 60).is_err());
        // SAFETY: the layout is not empty.
        let refused = unsafe { alloc::alloc(Layout::array::<u8>(1 << 60).unwrap()) };
        assert!(black_box(refused).is_null());
    });
    assert_eq!((task.used_bytes(), block[4 * M - 1]), (used_bytes, 3));
    drop(block);
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn the_charge_is_the_real_size_and_a_large_power_of_two_stays_one() {
    let task = query(&manager(100));
    let charge = |size| {
        let _block = task.in_scope(|| black_box(Vec::<u8>::with_capacity(size)));
        task.used_bytes()
    };
    assert!((8..=32).contains(&charge(1)));
    for size in [4096, M] {
        assert!((size..=size + 16).contains(&charge(size)));
    }
}
