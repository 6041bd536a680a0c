//! `PodArray` against `Vec`, and `Arena` against bumpalo.

use std::hint::black_box;

use memweir::{Arena, MemTracker, PodArray};

use crate::board::{Board, Target, looped};

const ITEMS: usize = 1 << 20;
const FITS: &str = "it is far under the limit";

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
    let peer = looped("Vec", || {
        let mut array = Vec::new();
        batches().for_each(|batch| array.extend_from_slice(batch));
        black_box(array);
    });
    board.compare("growing an array to 1 GiB", 1, Target::Faster(1.5), vec![ours, peer]);

    let ours = looped("memweir", || {
        let mut array = PodArray::new();
        (0..black_box(ITEMS) as u64).for_each(|item| array.try_push(item).expect(FITS));
        black_box(array);
    });
    let peer = looped("Vec", || {
        let mut array = Vec::new();
        (0..black_box(ITEMS) as u64).for_each(|item| array.push(item));
        black_box(array);
    });
    board.compare(
        "push, 1M numbers into a new array",
        ITEMS,
        Target::AtMost(1.0),
        vec![ours, peer],
    );

    let ours = looped("memweir", || {
        let arena = Arena::new();
        for item in 0..black_box(ITEMS) as u64 {
            black_box(arena.try_alloc([item; 3]).expect(FITS));
        }
    });
    let peer = looped("bumpalo", || {
        let arena = bumpalo::Bump::new();
        for item in 0..black_box(ITEMS) as u64 {
            black_box(arena.alloc([item; 3]));
        }
    });
    board.compare(
        "1M allocations of 24 bytes in a new arena",
        ITEMS,
        Target::AtMost(1.0),
        vec![ours, peer],
    );
}
