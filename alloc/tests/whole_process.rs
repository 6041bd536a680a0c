//! Tests of figures that belong to the whole process, and so take turns.

mod common;

use std::alloc::Layout;
use std::cell::RefCell;
use std::hint::black_box;
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};
use std::thread;

use common::{M, manager, query};
use memweir_alloc::{Allocator, ChunkAllocator, TrackingAllocator, heap_control};
use memweir_testing::seeded_rng;
use memweir_tracker::{MemoryManager, Settings, Task, hook};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watching(limit_mib: usize) -> MemoryManager {
    let mut settings = Settings::default();
    settings.memory_limit = Some((limit_mib * M).into());
    MemoryManager::new(settings, Some(heap_control(memweir_tracker::Size::Percent(5.0)))).unwrap()
}

#[test]
fn thousands_of_short_threads_and_tasks_leak_no_bytes_and_no_ids() {
    struct AtExit(Task, Vec<u8>);
    impl Drop for AtExit {
        fn drop(&mut self) {
            self.0.in_scope(|| self.1.extend(black_box(vec![0; 5000])));
        }
    }
    thread_local!(static AT_EXIT: RefCell<Option<AtExit>> = const { RefCell::new(None) });

    let _alone = alone();
    let manager = manager(1000);
    let (owners, cached_bytes) = (hook::live_owners(), hook::thread_cached_bytes());
    for _ in 0..250 {
        let threads = [(); 8].map(|()| {
            let task = query(&manager);
            thread::spawn(move || {
                let result = task.tracker("t").in_scope(|| vec![String::from("row"); 20]);
                let kept = task.in_scope(|| vec![0; 100]);
                AT_EXIT.set(Some(AtExit(task, kept)));
                result
            })
        });
        let results = threads.map(|thread| thread.join().unwrap());
        assert_eq!(manager.snapshot().leftovers.len(), results.len());
    }
    assert_eq!((manager.used_bytes(), manager.snapshot().leftovers.len()), (0, 0));
    // An earlier test's manager may have gone meanwhile.
    assert!(hook::live_owners() <= owners);
    assert!(hook::thread_cached_bytes() <= cached_bytes + M / 2, "ended threads keep blocks");
}

#[test]
fn freed_chunks_are_reused_shown_as_cached_and_given_back() {
    let _alone = alone();
    let (manager, cache) = (watching(1000), ChunkAllocator::global());
    let task = query(&manager);
    let before = cache.stats();
    assert_eq!(before.capacity_bytes, 50 * M);
    for _ in 0..100 {
        drop(task.in_scope(|| Allocator.allocate(Layout::new::<[u8; M]>())).unwrap());
    }
    let after = cache.stats();
    assert!(after.hits + after.steals - before.hits - before.steals >= 50, "{after:?}");
    assert_eq!(task.used_bytes(), 0);

    // The collector may empty the cache at any moment, so the figure is read until it stands.
    let shown = (0..100).any(|_| {
        drop(Allocator.allocate(Layout::new::<[u8; M]>()));
        manager.snapshot().process.unwrap().chunk_cache_bytes == M
    });
    assert!(shown);
    heap_control(memweir_tracker::Size::Percent(5.0)).release_all();
    assert_eq!(cache.cached_bytes(), 0);
}

#[test]
#[cfg_attr(memweir_asan, ignore = "the sanitizer's own memory is resident too")]
fn the_pages_of_freed_small_blocks_serve_the_next_reservation() {
    let _alone = alone();
    let manager = watching(640);
    let resident_mib = || manager.snapshot().process.unwrap().resident_bytes / M;
    let (task, at_start) = (query(&manager), resident_mib());
    let blocks = task.in_scope(|| vec![vec![1u8; 2000]; 250_000]);
    assert!(resident_mib() > at_start + 450);
    drop(blocks);
    let _reserved = task.reserve_blocking(500 * M).unwrap();
    assert!(resident_mib() < at_start + 100);
}

#[test]
#[cfg_attr(memweir_asan, ignore = "the sanitizer's own memory is resident too")]
#[cfg_attr(not(feature = "jemalloc"), ignore = "glibc keeps an arena for each thread")]
fn tiny_blocks_are_reused_and_their_pages_given_back_while_the_thread_that_made_them_sleeps() {
    let _alone = alone();
    let manager = watching(640);
    let purged_mib = || {
        heap_control(memweir_tracker::Size::Percent(5.0)).release_all();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
    };
    let (task, at_start) = (query(&manager), purged_mib());
    let (blocks, barrier) = (Mutex::new(Vec::new()), Barrier::new(2));
    let block = || Box::new([1u8; 124]);
    let [full, refilled, at_end] = thread::scope(|scope| {
        scope.spawn(|| {
            task.in_scope(|| blocks.lock().unwrap().resize_with(M, block));
            barrier.wait();
            barrier.wait();
        });
        barrier.wait();
        let (mut blocks, full) = (std::mem::take(&mut *blocks.lock().unwrap()), purged_mib());
        let mut keep = [true, false].into_iter().cycle();
        blocks.retain(|_| keep.next().unwrap());
        task.in_scope(|| blocks.resize_with(M, block));
        let refilled = purged_mib();
        drop(blocks);
        let at_end = purged_mib();
        barrier.wait();
        [full, refilled, at_end]
    });
    assert!((at_start + 128..at_start + 150).contains(&full), "{at_start} {full}");
    assert!(refilled < full + 8 && at_end < at_start + 12, "{at_start} {full} {refilled} {at_end}");
    assert_eq!(task.used_bytes(), 0);
}

#[test]
#[cfg_attr(memweir_asan, ignore = "the sanitizer's own memory is resident too")]
fn a_leak_is_cancelled_before_the_process_passes_its_limit() {
    let _alone = alone();
    let manager = watching(128);
    let (neighbour, leaker) = (query(&manager), query(&manager));
    let _table = neighbour.in_scope(|| vec![1u8; 8 * M]);
    let mut leaked = Vec::new();
    while leaker.checkpoint().is_ok() {
        assert!(leaked.len() < 512, "the leak was never stopped");
        leaked.push(leaker.in_scope(|| vec![1u8; M / 4]));
    }
    let resident_bytes = manager.snapshot().process.unwrap().resident_bytes;
    assert!((100 * M..=128 * M).contains(&resident_bytes), "{resident_bytes}");
    assert!(neighbour.checkpoint().is_ok());
}

#[test]
#[cfg_attr(memweir_asan, ignore = "the sanitizer's own handler runs in the last round too")]
fn a_c_thread_that_first_allocates_in_its_last_destructor_leaves_nothing_behind() {
    use std::ffi::c_void;
    use std::sync::OnceLock;
    static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

    /// Sets the key again for as long as `rounds` lasts. glibc stops after four.
    extern "C" fn count_down(rounds: *mut c_void) {
        match rounds.addr() - 1 {
            0 => drop(black_box((
                Box::new([0u8; 3000]),
                Allocator.allocate(Layout::new::<[u8; 32 << 10]>()),
            ))),
            // SAFETY: the key exists.
            _ => _ = unsafe { libc::pthread_setspecific(*KEY.wait(), rounds.wrapping_byte_sub(1)) },
        }
    }
    extern "C" fn start(_: *mut c_void) -> *mut c_void {
        count_down(std::ptr::without_provenance_mut(5));
        std::ptr::null_mut()
    }

    let _alone = alone();
    let (mut key, mut thread, before) = (0, 0, hook::thread_cached_bytes());
    // SAFETY: the key and each thread are written before they are used.
    unsafe {
        assert_eq!(libc::pthread_key_create(&mut key, Some(count_down)), 0);
        KEY.set(key).unwrap();
        for _ in 0..100 {
            assert_eq!(
                libc::pthread_create(&mut thread, std::ptr::null(), start, std::ptr::null_mut()),
                0
            );
            libc::pthread_join(thread, std::ptr::null_mut());
        }
    }
    heap_control(memweir_tracker::Size::Percent(5.0)).decay();
    assert!(hook::thread_cached_bytes() < before + M, "ended threads keep blocks");
}

#[test]
#[cfg(feature = "jemalloc")]
fn large_aligned_blocks_are_reused_and_are_taken_back_from_a_thread_that_sleeps() {
    #[derive(Clone)]
    #[repr(align(128))]
    struct Line(#[expect(dead_code, reason = "only its size matters")] [u8; 128]);

    let _alone = alone();
    let (manager, barrier) = (watching(2000), Barrier::new(2));
    let (task, heap) = (query(&manager), heap_control(memweir_tracker::Size::Percent(5.0)));
    let buffers = || [(); 8].map(|()| black_box(vec![Line([1; 128]); 512]));
    let [cached_bytes, left_bytes] = thread::scope(|scope| {
        scope.spawn(|| {
            // A thread asks for its share of the budget only after many calls of the heap.
            task.in_scope(|| (0..20).for_each(|_| drop(buffers())));
            barrier.wait();
            barrier.wait();
            drop([(); 8].map(|()| black_box(vec![1u8; 64 << 10])));
            assert!(buffers().iter().all(|buffer| buffer.as_ptr().is_aligned()));
        });
        barrier.wait();
        let cached_bytes = hook::thread_cached_bytes();
        heap.release_all();
        let left_bytes = hook::thread_cached_bytes();
        barrier.wait();
        [cached_bytes, left_bytes]
    });
    assert!(cached_bytes >= left_bytes + M / 4, "{cached_bytes} became {left_bytes}");
    assert_eq!(task.used_bytes(), 0);
}

#[test]
#[cfg(feature = "jemalloc")]
fn a_cache_that_was_taken_back_fills_again_only_for_a_busy_thread() {
    let _alone = alone();
    let use_blocks = || drop(black_box(Vec::from_iter((20..80).map(|n| vec![1u8; n * 50]))));
    let heap = heap_control(memweir_tracker::Size::Percent(5.0));
    // The figure is the whole process's, in which the last test's thread may still be ending.
    heap.release_all();
    let empty_bytes = hook::thread_cached_bytes();
    use_blocks();
    assert!(hook::thread_cached_bytes() < empty_bytes + (48 << 10));
    (0..10).for_each(|_| use_blocks());
    let full_bytes = hook::thread_cached_bytes();
    heap.release_all();
    assert!(full_bytes > hook::thread_cached_bytes() + (48 << 10));
}

#[test]
fn caches_are_taken_back_from_under_threads_that_allocate() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    let _alone = alone();
    let (task, stop, mut rng) = (query(&manager(1000)), AtomicBool::new(false), seeded_rng());
    thread::scope(|scope| {
        for (mark, mut rng) in (1..=4).map(|mark| (mark, rng.fork())) {
            let (task, stop) = (&task, &stop);
            scope.spawn(move || {
                let (_entered, mut blocks) = (task.enter(), vec![Vec::new(); 2000]);
                while !stop.load(Relaxed) {
                    let size = 1 << rng.u32(3..13);
                    let old = std::mem::replace(
                        &mut blocks[rng.usize(..2000)],
                        vec![mark; rng.usize(..size)],
                    );
                    assert!(
                        old.iter().take(24).all(|&byte: &u8| byte == mark),
                        "a block has two users"
                    );
                    drop(Allocator.allocate(Layout::new::<[u8; 32 << 10]>()));
                }
            });
        }
        let heap = heap_control(memweir_tracker::Size::Percent(5.0));
        (0..2000).for_each(|_| heap.release_all());
        stop.store(true, Relaxed);
    });
    assert_eq!(task.used_bytes(), 0);
}
