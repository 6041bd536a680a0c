//! `Allocator`: its three routes, growth, refusals, and collections on top of it.

use std::alloc::Layout;
use std::thread;

use memweir_alloc::{Allocation, Allocator};
use memweir_tracker::MemoryError;

use crate::common::{M, manager, query};

fn bytes(size: usize) -> Layout {
    Layout::array::<u8>(size).unwrap()
}

fn write(block: &Allocation, offset: usize, value: u8) {
    assert!(offset < block.size());
    // SAFETY: within the block.
    unsafe { block.as_ptr().add(offset).write(value) }
}

fn read(block: &Allocation, offset: usize) -> u8 {
    assert!(offset < block.size());
    // SAFETY: within the block, and the tests read only what is initialised.
    unsafe { block.as_ptr().add(offset).read() }
}

#[test]
fn each_route_rounds_aligns_and_charges_once() {
    let task = query(&manager(1000));
    let routes = [
        (0, 0),
        (1, 1),
        (4095, 4095),
        (4096, 4096),
        (4097, 8192),
        (3 * M, 4 * M),
        (65 * M, 66 * M),
    ];
    for (size, rounded) in routes {
        let block = task.in_scope(|| Allocator.allocate(bytes(size))).unwrap();
        assert_eq!(block.size(), rounded);
        assert!((rounded..=Allocator::footprint(size)).contains(&task.used_bytes()), "{size}");
        thread::spawn(move || drop(block)).join().unwrap();
        for align in [8, 64, 4096, 1 << 16] {
            let layout = Layout::from_size_align(size, align).unwrap();
            let block = task.in_scope(|| Allocator.allocate(layout)).unwrap();
            assert!(block.as_ptr().addr().get().is_multiple_of(align) && block.size() >= size);
        }
        assert_eq!(task.used_bytes(), 0);
    }
}

#[test]
fn the_footprint_covers_every_small_size() {
    let task = query(&manager(100));
    for (size, align) in (1..4096).flat_map(|size| [(size, 1), (size, 64)]) {
        let layout = Layout::from_size_align(size, align).unwrap();
        let _block = task.in_scope(|| Allocator.allocate(layout)).unwrap();
        assert!(task.used_bytes() <= Allocator::footprint(size), "{layout:?}");
    }
}

#[test]
fn zeroed_blocks_are_zero_to_their_end_even_when_reused() {
    for size in [100, 5000, 5000, 5000, 64 * M] {
        let block = Allocator.allocate_zeroed(bytes(size)).unwrap();
        for offset in [0, size / 2, block.size() - 1] {
            assert_eq!(read(&block, offset), 0);
            write(&block, offset, 9);
        }
    }
}

#[test]
fn growth_keeps_the_contents_through_every_route() {
    let task = query(&manager(1000));
    let _entered = task.enter();
    let mut block = Allocation::empty(64);
    block.grow(10, 0).unwrap();
    write(&block, 9, 42);
    for size in [11, 5000, 6000, M, 64 * M, 200 * M] {
        block.grow(size, 10).unwrap();
        write(&block, size - 1, 1);
        assert_eq!((read(&block, 9), block.as_ptr().addr().get() % 64), (42, 0));
    }
    assert_eq!(task.used_bytes(), 200 * M);
}

#[test]
fn a_mapping_grows_without_a_second_copy_and_draws_only_the_difference() {
    let task = query(&manager(140));
    let _entered = task.enter();
    let mut block = Allocator.allocate(bytes(66 * M)).unwrap();
    write(&block, 66 * M - 1, 5);
    assert_eq!(Allocator::growth_footprint(66 * M, 128 * M), 62 * M);
    let _reserved = task.try_reserve(70 * M).unwrap();
    block.grow(128 * M, 66 * M).unwrap();
    assert_eq!((read(&block, 66 * M - 1), read(&block, 128 * M - 1)), (5, 0));
    assert_eq!((task.peak_bytes(), task.reserved_bytes()), (128 * M, 8 * M));
}

#[test]
fn a_mapping_that_grows_into_another_task_must_fit_there_whole() {
    let (from, small, large) = (query(&manager(100)), query(&manager(10)), query(&manager(100)));
    let mut block = from.in_scope(|| Allocator.allocate(bytes(64 * M))).unwrap();
    assert!(small.in_scope(|| block.grow(66 * M, 0)).is_err());
    large.in_scope(|| block.grow(66 * M, 0)).unwrap();
    assert_eq!([&from, &small, &large].map(|task| task.used_bytes()), [0, 0, 66 * M]);
}

#[test]
fn impossible_sizes_are_errors_that_change_nothing() {
    let task = query(&manager(100));
    for size in [100, 5000, 64 * M] {
        let mut block = task.in_scope(|| Allocator.allocate(bytes(size))).unwrap();
        write(&block, 0, 7);
        let before = (block.as_ptr(), block.size(), task.used_bytes());
        for huge in [usize::MAX, isize::MAX as usize + 1] {
            assert!(matches!(block.grow(huge, 1), Err(MemoryError::CapacityOverflow)));
        }
        for huge in [isize::MAX as usize, 1 << 60] {
            let limited = task.in_scope(|| block.grow(huge, 1));
            assert!(matches!(limited, Err(MemoryError::LimitExceeded(_))));
            assert!(matches!(block.grow(huge, 1), Err(MemoryError::OutOfMemory { .. })));
        }
        assert_eq!((block.as_ptr(), block.size(), task.used_bytes()), before);
        assert_eq!(read(&block, 0), 7);
    }
}

#[test]
fn collections_refuse_impossible_lengths_of_odd_and_empty_elements() {
    let task = query(&manager(100));
    let _entered = task.enter();
    let mut odd = allocator_api2::vec::Vec::new_in(Allocator);
    odd.push([1u8, 2, 3]);
    for length in [usize::MAX, usize::MAX / 3, usize::MAX / 6 - 1, 100 * M] {
        assert!(odd.try_reserve(length).is_err());
    }
    assert_eq!(odd[..], [[1, 2, 3]]);
    let mut empty = allocator_api2::vec::Vec::new_in(Allocator);
    empty.push(());
    assert!(empty.try_reserve(usize::MAX - 1).is_ok() && empty.try_reserve(usize::MAX).is_err());
}

#[test]
fn a_reserved_request_is_served_when_all_else_is_refused_but_not_once_cancelled() {
    let manager = manager(8);
    let (task, rival) = (query(&manager), query(&manager));
    let _reserved = task.try_reserve(4 * M).unwrap();
    let _flood = rival.in_scope(|| Vec::<u8>::with_capacity(16 * M));
    assert!(rival.in_scope(|| Allocator.allocate(bytes(1))).is_err());
    let _entered = task.enter();
    assert!(Allocator.allocate(bytes(4 * M)).is_ok());
    assert!(Allocator.allocate(bytes(4 * M + 1)).is_err());
    task.cancel("stop");
    assert!(matches!(Allocator.allocate(bytes(1)), Err(MemoryError::Cancelled(_))));
}

#[test]
fn hashbrown_runs_on_it_and_survives_a_refusal() {
    let task = query(&manager(1));
    let mut map = hashbrown::HashMap::new_in(Allocator);
    task.in_scope(|| {
        while map.try_reserve(1).is_ok() {
            map.insert(map.len(), map.len() * 2);
        }
    });
    assert!(map.len() > 5000 && map.iter().all(|(key, value)| *value == key * 2));
    assert!(task.used_bytes() >= map.len() * 16 && task.peak_bytes() <= M);
    thread::spawn(move || drop(map)).join().unwrap();
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn a_vec_on_it_grows_and_shrinks_through_every_route() {
    let task = query(&manager(1000));
    let _entered = task.enter();
    let mut values = allocator_api2::vec::Vec::new_in(Allocator);
    values.extend(0..100u8);
    for capacity in [5000, 6000, 64 * M, 65 * M, 66 * M] {
        values.reserve_exact(capacity - 100);
        assert_eq!(task.used_bytes(), Allocator::footprint(capacity));
    }
    values.shrink_to_fit();
    assert!(values.iter().copied().eq(0..100) && task.used_bytes() < 200);
    drop(values);
    assert_eq!(task.used_bytes(), 0);
}
