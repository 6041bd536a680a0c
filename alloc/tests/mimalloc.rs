//! mimalloc's purge. `default_heap.rs` runs the suite over it when jemalloc is off.
#![cfg(feature = "mimalloc")]

mod common;

use std::hint::black_box;
use std::sync::{Barrier, mpsc};
use std::thread;

use common::{M, query};
use memweir_alloc::{Mimalloc, TrackingAllocator, heap_control};
use memweir_tracker::{MemoryManager, Settings, Size};

#[global_allocator]
static ALLOC: TrackingAllocator<Mimalloc> = TrackingAllocator::with_heap(Mimalloc);

#[test]
fn freed_pages_serve_the_next_reservation_while_the_thread_that_made_them_sleeps() {
    let mut settings = Settings::default();
    settings.memory_limit = Some((256 * M).into());
    let manager = MemoryManager::new(settings, Some(heap_control(Size::Percent(5.0)))).unwrap();
    let resident_mib = || manager.snapshot().process.unwrap().resident_bytes / M;
    for size in [200, 2000, 100_000, 4 * M] {
        let (task, at_start) = (query(&manager), resident_mib());
        let ((sender, made), barrier) = (mpsc::channel(), Barrier::new(2));
        let (full, reserved, at_end) = thread::scope(|scope| {
            scope.spawn(|| {
                sender.send(task.in_scope(|| vec![vec![1u8; size]; 128 * M / size])).unwrap();
                barrier.wait();
            });
            let blocks = black_box(made.recv().unwrap());
            manager.collect();
            let full = resident_mib();
            drop(blocks);
            let figures = (full, task.reserve_blocking(180 * M), resident_mib());
            barrier.wait();
            figures
        });
        drop(reserved.unwrap());
        assert!(full > at_start + 100 && at_end < 48, "{size}: {at_start} {full} {at_end}");
    }
}
