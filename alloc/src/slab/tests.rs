//! One slab's life, on one thread.

use std::sync::atomic::Ordering::Relaxed;

use super::*;

fn class_of(block_bytes: usize) -> Class {
    Class::all().find(|class| class.bytes() == block_bytes).unwrap()
}

fn new_slab(block_bytes: usize) -> Slab {
    Slab::create(class_of(block_bytes)).unwrap()
}

/// # Safety
///
/// The caller holds the slab.
unsafe fn take_all(slab: Slab) -> Vec<*mut u8> {
    // SAFETY: as for this function.
    std::iter::from_fn(|| unsafe { slab.take() }).flatten().collect()
}

/// Gives them back one by one, and counts the times that the slab is due for a list.
///
/// # Safety
///
/// The blocks are in use.
unsafe fn give_back(blocks: &[*mut u8]) -> usize {
    // SAFETY: as for this function.
    blocks.iter().filter_map(|&block| unsafe { freed(block).mark_free() }).count()
}

/// # Safety
///
/// The block is in use.
unsafe fn freed(block: *mut u8) -> Freed {
    // SAFETY: as for this function.
    unsafe {
        let class = class_of(Slab::of(block).0.as_ref().block_bytes.into());
        Freed::runs(&[block], class).next().unwrap()
    }
}

#[test]
fn a_slab_gives_each_of_its_blocks_once_and_again_after_it_came_back() {
    for class in Class::all().filter(|class| class.has_slabs()) {
        let (slab, bytes) = (Slab::create(class).unwrap(), class.bytes());
        // SAFETY: the slab is held throughout, and each block goes back once.
        unsafe {
            let blocks = take_all(slab);
            assert_eq!(blocks.len(), SLAB_BYTES / bytes);
            assert_eq!(blocks[0], slab.0.as_ref().pages.as_ptr());
            assert!(blocks.windows(2).all(|pair| pair[1].addr() - pair[0].addr() == bytes));
            let some: Vec<_> = blocks.iter().copied().step_by(3).collect();
            assert_eq!(give_back(&some), 0, "a held slab is not listed");
            assert_eq!(take_all(slab), some);
            assert_eq!(give_back(&blocks), 0);
            assert!(slab.release().is_none());
        }
    }
}

#[test]
fn blocks_in_any_order_go_back_to_their_own_words_of_their_own_slabs() {
    let mut rng = memweir_testing::seeded_rng();
    for class in Class::all().filter(|class| class.has_slabs()) {
        let slabs = [(); 3].map(|()| new_slab(class.bytes()));
        // SAFETY: the slabs are held throughout, and each block goes back once for each take.
        unsafe {
            let take = || slabs.into_iter().flat_map(|slab| take_all(slab)).collect::<Vec<_>>();
            let all = take();
            let some: Vec<_> = all.iter().copied().filter(|_| rng.bool()).collect();
            let mut mixed = some.clone();
            rng.shuffle(&mut mixed[some.len() / 2..]);
            free_all(&mixed, class);
            assert_eq!(take(), some);
            free_all(&all, class);
            assert!(slabs.into_iter().all(|slab| slab.release().is_none()));
        }
    }
}

#[test]
fn a_slab_is_listed_once_from_a_sixteenth_free_and_is_gone_with_its_last_block() {
    let (slab, list) = (new_slab(32), EMPTY_LIST);
    // SAFETY: the slab is held for each take, and each block goes back once.
    unsafe {
        let blocks = take_all(slab);
        assert!(slab.release().is_none());
        assert_eq!([give_back(&blocks[..7]), give_back(&blocks[7..8])], [0, 1]);
        list.push(slab);
        assert_eq!(give_back(&blocks[8..100]), 0);

        assert!(list.pop().unwrap().hold() == Some(slab));
        assert_eq!(take_all(slab), blocks[..100]);
        assert_eq!(give_back(&blocks[1..]), 0);
        list.push(slab.release().unwrap());
        assert_eq!(give_back(&blocks[..1]), 0);
        assert!(list.take_all().pop().unwrap().hold().is_none());
        assert!(list.pop().is_none());
    }
}

#[test]
fn blocks_that_nobody_counted_are_noticed_by_the_next_free_beside_them() {
    let slab = new_slab(64);
    // SAFETY: the slab is held for the take, and each block goes back once.
    unsafe {
        let blocks = take_all(slab);
        assert!(slab.release().is_none());
        // What is left of a free of 61 blocks that saw the slab held, and came after the count.
        slab.0.as_ref().free[0].store(!0b111, Relaxed);
        assert_eq!([give_back(&blocks[..1]), give_back(&blocks[1..3])], [1, 0]);
        assert!(slab.hold().is_none());
    }
}
