//! `PodArray` against `Vec`, and `Arena` against bumpalo.

use std::hint::black_box;

use memweir::{Arena, MemTracker, PodArray};

use crate::board::{Board, Contender, FITS, looped};

const ITEMS: u64 = 1 << 20;

/// Runs `work` until the memory that it keeps between rounds holds a whole round.
fn warmed<'a>(name: &'static str, mut work: impl FnMut() + 'a) -> Contender<'a> {
    (0..4).for_each(|_| work());
    looped(name, work)
}

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("containers") {
        return;
    }
    let _entered = scope.enter();

    let batch = vec![7u64; 8192];
    let batches = || std::iter::repeat_n(&batch[..], (1 << 30) / size_of_val(&batch[..]));
    let ours = looped("memweir", || {
        let mut array = PodArray::new();
        batches().for_each(|batch| array.try_extend_from_slice(batch).expect(FITS));
        black_box(array);
    });
    let peer = looped("Vec on small pages", || {
        let mut array = Vec::new();
        batches().for_each(|batch| array.extend_from_slice(batch));
        black_box(array);
    });
    board.compare_slow("growing an array to 1 GiB, with its page faults", 1, vec![ours, peer]);

    let (mut array, mut vector) = (PodArray::new(), Vec::new());
    let ours = warmed("memweir", || {
        array.clear();
        (0..black_box(ITEMS)).for_each(|item| array.try_push(item).expect(FITS));
        black_box(array.as_ptr());
    });
    let peer = warmed("Vec", || {
        vector.clear();
        (0..black_box(ITEMS)).for_each(|item| vector.push(item));
        black_box(vector.as_ptr());
    });
    board.compare("push, 1M numbers into a cleared array", ITEMS as usize, vec![ours, peer]);

    let (mut arena, mut bump) = (Arena::new(), bumpalo::Bump::new());
    let ours = warmed("memweir", || {
        arena.reset();
        for item in 0..black_box(ITEMS) {
            black_box(arena.try_alloc([item; 3]).expect(FITS));
        }
    });
    let peer = warmed("bumpalo", || {
        bump.reset();
        for item in 0..black_box(ITEMS) {
            black_box(bump.alloc([item; 3]));
        }
    });
    let work = "1M allocations of 24 bytes in an arena that was reset";
    board.compare(work, ITEMS as usize, vec![ours, peer]);
}
