//! One slab's life, on one thread.

use std::sync::atomic::Ordering::Relaxed;

use super::*;

const OWNER: Owner = Owner(7);

fn class_of(block_bytes: usize) -> Class {
    Class::all().find(|class| class.bytes() == block_bytes).unwrap()
}

fn new_slab(block_bytes: usize) -> Slab {
    Slab::create(class_of(block_bytes), OWNER).unwrap()
}

/// # Safety
///
/// The caller holds the slab.
unsafe fn take_all(slab: Slab, owner: Owner) -> Vec<*mut u8> {
    // SAFETY: as for this function.
    std::iter::from_fn(|| unsafe { slab.take(owner) }).flatten().collect()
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
    unsafe { Freed::of(block, class_of(Slab::of(block).0.as_ref().block_bytes.into())) }
}

#[test]
fn a_slab_gives_each_of_its_blocks_once_and_again_after_it_came_back() {
    for class in Class::all().filter(|class| class.has_slabs()) {
        let (slab, bytes) = (Slab::create(class, OWNER).unwrap(), class.bytes());
        // SAFETY: the slab is held throughout, and each block goes back once.
        unsafe {
            let blocks = take_all(slab, OWNER);
            assert_eq!(blocks.len(), SLAB_BYTES / bytes);
            assert_eq!(blocks[0], slab.0.as_ref().pages.as_ptr());
            assert!(blocks.windows(2).all(|pair| pair[1].addr() - pair[0].addr() == bytes));
            let some: Vec<_> = blocks.iter().copied().step_by(3).collect();
            assert_eq!(give_back(&some), 0, "a held slab is not listed");
            assert_eq!(take_all(slab, OWNER), some);
            assert_eq!(give_back(&blocks), 0);
            assert!(slab.release().is_none());
        }
    }
}

#[test]
fn the_rest_of_a_batch_goes_back_to_its_own_word() {
    let (slab, class) = (new_slab(12), class_of(12));
    // SAFETY: the slab is held throughout, and each block goes back once.
    unsafe {
        let mut blocks: Vec<_> = slab.take(OWNER).unwrap().collect();
        let mut batch = slab.take(OWNER).unwrap();
        let kept = batch.next().unwrap();
        assert!(Freed::of_all(batch, class).unwrap().mark_free().is_none());
        let rest: Vec<_> = slab.take(OWNER).unwrap().collect();
        assert_eq!(rest, (1..64).map(|index| kept.add(12 * index)).collect::<Vec<_>>());
        blocks.extend(rest.into_iter().chain([kept]));
        give_back(&blocks);
        assert!(slab.release().is_none());
    }
}

#[test]
fn a_slab_is_listed_once_from_a_sixteenth_free_and_is_gone_with_its_last_block() {
    let (slab, list) = (new_slab(32), EMPTY_LIST);
    // SAFETY: the slab is held for each take, and each block goes back once.
    unsafe {
        let blocks = take_all(slab, OWNER);
        assert!(slab.release().is_none());
        assert_eq!([give_back(&blocks[..7]), give_back(&blocks[7..8])], [0, 1]);
        list.push(slab);
        assert_eq!(give_back(&blocks[8..100]), 0);

        assert!(list.pop().unwrap().hold() == Some(slab));
        assert_eq!(take_all(slab, OWNER), blocks[..100]);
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
        let blocks = take_all(slab, OWNER);
        assert!(slab.release().is_none());
        // What is left of a free of 61 blocks that saw the slab held, and came after the count.
        slab.0.as_ref().free[0].store(!0b111, Relaxed);
        assert_eq!([give_back(&blocks[..1]), give_back(&blocks[1..3])], [1, 0]);
        assert!(slab.hold().is_none());
    }
}

#[test]
fn a_slab_knows_the_owner_only_until_there_is_a_second() {
    for by_taking in [false, true] {
        let slab = new_slab(16);
        // SAFETY: the slab is held throughout, and each block goes back once.
        unsafe {
            let mut blocks: Vec<_> = slab.take(OWNER).unwrap().collect();
            blocks.extend(slab.take(OWNER).unwrap());
            assert_eq!(freed(blocks[0]).sole_owner(), Some(OWNER));
            match by_taking {
                true => blocks.extend(slab.take(Owner(8)).unwrap()),
                false => forget_owner(blocks[1]),
            }
            blocks.extend(slab.take(OWNER).unwrap());
            assert_eq!(freed(blocks[0]).sole_owner(), None);
            give_back(&blocks);
            assert!(slab.release().is_none());
        }
    }
}
