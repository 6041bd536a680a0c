//! The sorter of one's own structs, beside two external sorters and an in-memory sort.

use crate::board::Board;
use crate::programs::{compare, measure};

const SORT_VISITS: &str = env!("CARGO_BIN_EXE_sort_visits");
/// A round takes about 20 s.
const MOST_ROUNDS: usize = 3;
const LIMIT_BYTES: usize = 64 << 20;
/// Without its string.
const VISIT_BYTES: usize = 40;

fn peak_bytes(sorter: &str, count: usize, size: usize) -> usize {
    measure(&(sorter, SORT_VISITS, vec![sorter, &count.to_string(), &size.to_string()])).1
}

/// Each side is a sorter and its size.
fn compare_sorters(board: &mut Board, work: &str, count: usize, sides: &[(&str, usize)]) {
    let count = count.to_string();
    let sizes: Vec<_> = sides.iter().map(|(_, size)| size.to_string()).collect();
    let sides: Vec<_> = std::iter::zip(sides, &sizes)
        .map(|(&(sorter, _), size)| (sorter, SORT_VISITS, vec![sorter, &count, size]))
        .collect();
    compare(board, work, board.rounds().min(MOST_ROUNDS), &sides);
}

/// The longest run that keeps `peer` within `most_bytes`, by bisection. A peak is not linear in
/// the length, since buffers double.
fn run_items_for(peer: &str, most_bytes: usize) -> usize {
    let (mut within, mut above) = (0, most_bytes / VISIT_BYTES);
    while above - within > above / 50 {
        let items = within.midpoint(above);
        let fits = peak_bytes(peer, 3 * items, items) <= most_bytes;
        *(if fits { &mut within } else { &mut above }) = items;
    }
    within
}

pub fn run(board: &mut Board) {
    if !board.wants("sorters") {
        return;
    }
    let count = 10_000_000;
    let our_bytes = peak_bytes("memweir", count, LIMIT_BYTES);
    let [one, other] = ["extsort", "ext-sort"].map(|peer| (peer, run_items_for(peer, our_bytes)));
    let sides = [("memweir", LIMIT_BYTES), one, other];
    compare_sorters(board, "sorting 10M visits in 64 MiB", count, &sides);
    for (work, count, ours, peer) in [
        ("sorting 3M visits that fit", 3_000_000, "memweir", "sort_unstable"),
        ("sorting 10M u64 that fit", count, "memweir-u64", "sort_unstable-u64"),
    ] {
        compare_sorters(board, work, count, &[(ours, 1 << 30), (peer, 0)]);
    }
}
