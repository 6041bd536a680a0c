//! Every free reaches its owner, wherever and whenever it happens.

use std::alloc::{self, Layout};
use std::sync::{Mutex, mpsc};
use std::thread;

use memweir_testing::seeded_rng;

use crate::common::{M, manager, query};

/// Both sides of each boundary between the ways that a block's owner is kept.
const SIZES: [usize; 14] =
    [1, 4, 5, 508, 509, 4092, 4093, 4096, 4097, 5000, 65_536, 65_537, 100_000, 3 * M];

#[test]
fn a_block_moves_on_realloc_and_is_credited_on_another_thread_after_its_task_ended() {
    for (old, new) in SIZES.into_iter().flat_map(|old| SIZES.map(|new| (old, new))) {
        let manager = manager(100);
        let (a, b) = (query(&manager), query(&manager));
        let mut block = a.in_scope(|| vec![7u8; old]);
        assert!(a.used_bytes() >= old);
        drop(a);
        assert!(manager.snapshot().leftovers[0].used_bytes >= old);
        let resize = move || {
            b.in_scope(|| {
                block.reserve_exact(new.saturating_sub(old));
                block.truncate(new);
                block.shrink_to(new);
            });
            assert!(block == vec![7; old.min(new)]);
            if old != new {
                assert!(b.used_bytes() >= new, "{old} to {new}");
                assert_eq!(manager.used_bytes(), b.used_bytes(), "{old} to {new}");
            }
            b.in_scope(|| drop(block));
            assert_eq!((b.used_bytes(), manager.used_bytes()), (0, 0), "{old} to {new}");
            assert!(manager.snapshot().leftovers.is_empty());
        };
        thread::spawn(resize).join().unwrap();
    }
}

#[test]
fn random_layouts_keep_their_bytes_and_alignment_and_every_total_returns_to_zero() {
    let mut random = seeded_rng();
    let manager = manager(1000);
    let tasks: Vec<_> = (0..9).map(|_| query(&manager)).collect();
    let mut blocks: Vec<(*mut u8, Layout, u8)> = Vec::with_capacity(20_000);
    for step in 0.. {
        let _entered = tasks[random.usize(..tasks.len())].enter();
        let scale = random.u32(..14);
        let (size, fill) = (random.usize(1..=2 << scale), random.u8(..));
        let holds = |start: *mut u8, size, byte| {
            // SAFETY: each caller passes initialised bytes of a live block.
            let bytes = unsafe { std::slice::from_raw_parts(start, size) };
            bytes[0] == byte && bytes[1..] == bytes[..size - 1]
        };
        // SAFETY: every block is used within its layout, and freed once with that layout.
        unsafe {
            let (start, layout) = if step < 20_000 && (blocks.is_empty() || random.bool()) {
                let layout = Layout::from_size_align(size, 1 << random.u32(..=scale)).unwrap();
                let start = alloc::alloc_zeroed(layout);
                assert!(holds(start, size, 0));
                (start, layout)
            } else if blocks.is_empty() {
                break;
            } else {
                let (start, layout, byte) = blocks.swap_remove(random.usize(..blocks.len()));
                if random.bool() {
                    assert!(holds(start, layout.size(), byte));
                    alloc::dealloc(start, layout);
                    continue;
                }
                let start = alloc::realloc(start, layout, size);
                assert!(holds(start, size.min(layout.size()), byte));
                (start, Layout::from_size_align(size, layout.align()).unwrap())
            };
            assert_eq!(start.addr() % layout.align(), 0);
            start.write_bytes(fill, size);
            blocks.push((start, layout, fill));
        }
    }
    assert!(tasks.iter().all(|task| task.used_bytes() == 0 && task.peak_bytes() > 0));
    assert_eq!(manager.used_bytes(), 0);
}

#[test]
fn small_blocks_that_changed_hands_among_one_task_s_are_credited_to_theirs_in_a_bulk_free() {
    type Replace = fn(&mut Vec<u8>);
    let by_reuse: Replace = |block| {
        *block = Vec::new();
        block.reserve_exact(20);
    };
    let by_realloc: Replace = |block| block.reserve_exact(21);
    for replace in [by_reuse, by_realloc] {
        let manager = manager(100);
        let (many, few) = (query(&manager), query(&manager));
        let mut blocks = Vec::with_capacity(20_000);
        many.in_scope(|| blocks.resize_with(20_000, || Vec::<u8>::with_capacity(20)));
        few.in_scope(|| blocks.iter_mut().step_by(1000).for_each(replace));
        assert!(few.used_bytes() >= 20 * 20);
        drop(blocks);
        assert_eq!((many.used_bytes(), few.used_bytes()), (0, 0));
    }
}

#[test]
fn small_blocks_that_threads_swap_in_bulk_keep_their_bytes_and_every_total_returns_to_zero() {
    let mut random = seeded_rng();
    let manager = manager(1000);
    let tasks = [(); 3].map(|()| query(&manager));
    let shared = [(); 8].map(|()| Mutex::new(Vec::<Vec<u8>>::new()));
    let is_intact = |block: &Vec<u8>| block[1..] == block[..block.len() - 1];
    let swap_some = |mut random: fastrand::Rng| {
        for _ in 0..40 {
            let _entered = tasks.get(random.usize(..=tasks.len())).map(|task| task.enter());
            let (count, most_bytes) = (random.usize(..2000), 4 << random.u32(..7));
            let new = (0..count).map(|_| vec![random.u8(..); random.usize(1..=most_bytes)]);
            let mut blocks: Vec<_> = new.collect();
            let mut slot = shared[random.usize(..shared.len())].lock().unwrap();
            // A few stay for longer, so that slabs are left partly in use.
            blocks.extend(slot.extract_if(.., |_| random.u8(..16) == 0));
            let mut old = std::mem::replace(&mut *slot, blocks);
            drop(slot);
            if random.bool() {
                random.shuffle(&mut old);
            }
            assert!(old.into_iter().all(|block| is_intact(&block)));
        }
    };
    for _ in 0..3 {
        thread::scope(|scope| {
            for random in [(); 4].map(|()| random.fork()) {
                scope.spawn(|| swap_some(random));
            }
        });
    }
    assert!(shared.into_iter().all(|slot| slot.into_inner().unwrap().iter().all(is_intact)));
    assert_eq!(tasks.each_ref().map(|task| task.used_bytes()), [0; 3]);
}

#[test]
fn figures_are_exact_while_the_thread_that_freed_sleeps() {
    let task = query(&manager(1000));
    let blocks = task.in_scope(|| vec![vec![0u8; 100]; 10]);
    let ((freed, has_freed), (wake, sleep)) = (mpsc::channel(), mpsc::channel::<()>());
    let sleeper = thread::spawn(move || {
        drop(blocks);
        freed.send(()).unwrap();
        sleep.recv().unwrap_err();
    });
    has_freed.recv().unwrap();
    assert_eq!(task.used_bytes(), 0);
    drop(wake);
    sleeper.join().unwrap();
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn a_thread_in_a_scope_hides_at_most_4_kib_of_its_frees_whatever_its_own_limit() {
    for budget_mib in [8, 1000] {
        let (manager, barrier) = (manager(budget_mib), std::sync::Barrier::new(2));
        let (owner, other) = (query(&manager), query(&manager));
        let blocks: [_; 100] = owner.in_scope(|| std::array::from_fn(|_| vec![0u8; 2000]));
        let mut hidden_bytes = 0;
        thread::scope(|scope| {
            scope.spawn(|| {
                let _entered = other.enter();
                for block in blocks {
                    drop(block);
                    barrier.wait();
                    barrier.wait();
                }
            });
            for left in (0..100).rev() {
                barrier.wait();
                hidden_bytes = hidden_bytes.max(owner.used_bytes().saturating_sub(left * 2048));
                barrier.wait();
            }
        });
        assert!(hidden_bytes <= 4 << 10, "{hidden_bytes}");
        assert_eq!(owner.used_bytes(), 0);
    }
}

#[test]
fn a_thread_hides_at_most_a_256th_of_a_small_limit_from_it() {
    let manager = manager(1);
    let task = query(&manager);
    let barrier = std::sync::Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _entered = task.enter();
            let _blocks: [_; 500] = std::array::from_fn(|_| Box::new([0u8; 60]));
            barrier.wait();
            barrier.wait();
        });
        barrier.wait();
        let (used_bytes, fits) = (task.used_bytes(), |bytes| task.try_reserve(bytes).is_ok());
        let fits = [fits(M - used_bytes), fits(M - used_bytes + M / 256)];
        barrier.wait();
        assert!(used_bytes >= 500 * 60);
        assert_eq!(fits, [true, false]);
    });
}
