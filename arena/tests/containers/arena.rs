use std::alloc::Layout;

use memweir_arena::{Arena, KeyHasher};
use memweir_tracker::untracked;

use crate::trial::Trial;

#[test]
fn blocks_are_aligned_and_keep_their_bytes() {
    Trial::at_every_failure(|trial| {
        let mut arena = Arena::new();
        for _ in 0..2 {
            let mut blocks = Vec::new();
            for fill in 0..20_u8 {
                let layouts: Vec<_> = (0..trial.size(16))
                    .map(|_| {
                        Layout::from_size_align(trial.size(20_000), 1 << trial.size(13)).unwrap()
                    })
                    .collect();
                let bytes = layouts.iter().map(|layout| layout.size() + layout.align() - 1).sum();
                trial.grow(arena.bytes_to_add(bytes), || {
                    for layout in layouts {
                        let block = arena.try_alloc_layout(layout)?.as_ptr();
                        assert!(block.addr().is_multiple_of(layout.align()));
                        // SAFETY: the block is ours until the reset, and is written first.
                        let block = unsafe {
                            block.write_bytes(fill, layout.size());
                            std::slice::from_raw_parts(block, layout.size())
                        };
                        untracked(|| blocks.push((block, vec![fill; layout.size()])));
                    }
                    Ok(())
                });
                trial.assert_charged(arena.allocated_bytes());
            }
            assert!(blocks.iter().all(|(block, twin)| block == twin));
            arena.reset();
            trial.assert_charged(arena.allocated_bytes());
        }
    });
}

#[test]
fn chunks_double_and_older_ones_are_not_used_again() {
    let arena = Arena::new();
    assert_eq!(arena.allocated_bytes(), 0);
    arena.try_alloc(1_u8).unwrap();
    assert_eq!((arena.allocated_bytes(), arena.remaining_bytes()), (4096, 4095));
    arena.try_alloc([0_u8; 8192]).unwrap();
    assert_eq!((arena.allocated_bytes(), arena.remaining_bytes()), (4096 + 8192, 0));
    arena.try_alloc(1_u8).unwrap();
    assert_eq!(arena.allocated_bytes(), 4096 + 8192 + 16384);
}

#[test]
fn reset_keeps_the_newest_chunk() {
    let mut arena = Arena::new();
    arena.try_alloc(1_u8).unwrap();
    let first = arena.try_alloc_slice(&[7_u8; 65536]).unwrap().as_ptr();
    arena.reset();
    assert_eq!((arena.allocated_bytes(), arena.remaining_bytes()), (65536, 65536));
    assert_eq!(arena.try_alloc_slice(&[8_u8; 65536]).unwrap().as_ptr(), first);
}

#[test]
fn empty_requests_allocate_nothing() {
    let arena = Arena::new();
    assert!(arena.try_alloc_slice::<u128>(&[]).unwrap().as_ptr().is_aligned());
    assert_eq!(arena.try_alloc_slice(&[(); 5]).unwrap().len(), 5);
    assert_eq!(arena.try_alloc_str("").unwrap(), "");
    assert_eq!(arena.allocated_bytes(), 0);
}

#[test]
fn hashbrown_runs_on_it_and_sees_refusals() {
    Trial::once(|trial| {
        let arena = Arena::new();
        let mut squares = hashbrown::HashMap::with_hasher_in(KeyHasher::default(), &arena);
        trial.with_room(1 << 20, || {
            (0..1000_u64).for_each(|n| _ = squares.insert(n, n * n));
            assert!(squares.try_reserve(1 << 20).is_err());
        });
        assert!((0..1000).all(|n| squares[&n] == n * n));
        trial.assert_charged(arena.allocated_bytes());
    });
}

#[cfg(memweir_asan)]
#[test]
fn bytes_that_were_not_handed_out_are_poisoned() {
    unsafe extern "C" {
        safe fn __asan_address_is_poisoned(address: *const u8) -> i32;
    }
    let poisoned = |address| __asan_address_is_poisoned(address) != 0;

    let mut arena = Arena::new();
    let block = arena.try_alloc([0_u64; 2]).unwrap().as_ptr().cast::<u8>();
    assert!(!poisoned(block) && poisoned(block.wrapping_sub(1)));
    arena.reset();
    assert!(poisoned(block));
}
