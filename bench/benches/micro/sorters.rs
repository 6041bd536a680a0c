//! The sorter of one's own structs, beside two external sorters and an in-memory sort.

use std::process::Command;

use memweir::Bytes;

use crate::board::{Board, Target, median, time_text};

const ROUNDS: usize = 3;
const LIMIT_BYTES: usize = 64 << 20;
/// Without its string.
const VISIT_BYTES: usize = 40;

/// Seconds and peak resident bytes, in a fresh process.
fn measure(sorter: &str, count: usize, size: usize) -> (f64, usize) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sort_visits"));
    let output = command.args([sorter, &count.to_string(), &size.to_string()]).output();
    let output = output.expect("it was built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    let (seconds, bytes) = text.trim().split_once(' ').expect("it prints two figures");
    (seconds.parse().expect("a time"), bytes.parse().expect("a size"))
}

/// Each side is a sorter and its size.
fn compare(board: &mut Board, work: &str, count: usize, sides: [(&str, usize); 2], target: Target) {
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| sides.map(|(sorter, size)| measure(sorter, count, size))).collect();
    let [ours, peer] = [0, 1].map(|side| {
        let seconds = median(rounds.iter().map(|round| round[side].0).collect());
        let bytes = rounds.iter().map(|round| round[side].1).fold(0, usize::max);
        format!("{} in {}", time_text(seconds), Bytes(bytes))
    });
    let ratio = median(rounds.iter().map(|[ours, peer]| ours.0 / peer.0).collect());
    board.add(work, ours, format!("{} {peer}", sides[1].0), ratio, target);
}

/// The longest run that keeps `peer` within `peak_bytes`, by bisection. A peak is not linear in
/// the length, since buffers double.
fn run_items_for(peer: &str, peak_bytes: usize) -> usize {
    let (mut within, mut above) = (0, peak_bytes / VISIT_BYTES);
    while above - within > above / 50 {
        let items = within.midpoint(above);
        let fits = measure(peer, 3 * items, items).1 <= peak_bytes;
        *(if fits { &mut within } else { &mut above }) = items;
    }
    within
}

pub fn run(board: &mut Board) {
    if !board.wants("sorters") {
        return;
    }
    let count = 10_000_000;
    let peak_bytes = measure("memweir", count, LIMIT_BYTES).1;
    for peer in ["extsort", "ext-sort"] {
        let sides = [("memweir", LIMIT_BYTES), (peer, run_items_for(peer, peak_bytes))];
        compare(board, "sorting 10M visits in 64 MiB", count, sides, Target::Faster(2.0));
    }
    for (work, count, ours, peer) in [
        ("sorting 3M visits that fit", 3_000_000, "memweir", "sort_unstable"),
        ("sorting 10M u64 that fit", count, "memweir-u64", "sort_unstable-u64"),
    ] {
        compare(board, work, count, [(ours, 1 << 30), (peer, 0)], Target::AtMost(1.3));
    }
}
