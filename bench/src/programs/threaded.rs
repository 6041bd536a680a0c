//! The programs whose blocks pass between threads. Two threads run at a time.
//!
//! `larson`, `mstress` and `xmalloc` have the shapes of mimalloc-bench's programs of those names.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::mpsc::sync_channel;
use std::thread;

use fastrand::Rng;

use super::{Queries, block, log_uniform};

/// One thread makes a batch in each turn, and another consumes it for the same query.
fn pipeline<B: Send>(
    queries: &Queries,
    turns: usize,
    mut produce: impl FnMut() -> B + Send,
    consume: impl Fn(B),
) {
    let (sender, receiver) = sync_channel(64);
    thread::scope(|threads| {
        threads.spawn(move || {
            (0..turns).try_for_each(|turn| sender.send(queries.in_turn(turn, &mut produce))).is_ok()
        });
        for (turn, batch) in receiver.into_iter().enumerate() {
            queries.in_turn(turn, || consume(batch));
        }
    });
}

/// Two lines of threads. In each, a thread steps through the states, ends, and leaves them to the next.
fn generations<S: Send>(
    queries: &Queries,
    (threads_in_line, turns): (usize, usize),
    new: impl Fn() -> S + Sync,
    step: impl Fn(&mut S, &mut Rng) + Sync,
) {
    let line = |seed| {
        let (mut states, mut rng) = (queries.states(&new), Rng::with_seed(seed));
        for _ in 0..threads_in_line {
            let work = || queries.take_turns(&mut states, turns, |state| step(state, &mut rng));
            thread::scope(|threads| _ = threads.spawn(work));
        }
        queries.finish(states);
    };
    thread::scope(|threads| {
        threads.spawn(|| line(1));
        line(2);
    });
}

/// A producer formats strings, and a consumer reads and drops them.
pub(super) fn strings(queries: &Queries) {
    let (mut rng, padding) = (Rng::with_seed(1), "p".repeat(256));
    let mut line = move || format!("{},{}", rng.u32(..), &padding[..log_uniform(&mut rng, 2, 8)]);
    let produce = || (0..512).map(|_| line()).collect::<Vec<_>>();
    pipeline(queries, 3000, produce, |lines| {
        lines.into_iter().for_each(|line| _ = black_box(line.find(',')));
    });
}

/// Each short thread replaces random ones of 65,536 blocks of 16 to 512 bytes, which are mostly cold.
pub(super) fn handoff(queries: &Queries) {
    let count = 65_536 / queries.count();
    generations(
        queries,
        (100, 32),
        || vec![Vec::new(); count],
        |blocks, rng| {
            for _ in 0..512 {
                blocks[rng.usize(..count)] = block(log_uniform(rng, 4, 9));
            }
        },
    );
}

/// Each thread replaces random ones of 5,000 blocks of 8 to 1,000 bytes, a hundred times over.
pub(super) fn larson(queries: &Queries) {
    let count = 5000 / queries.count();
    generations(
        queries,
        (10, 500),
        || vec![Vec::new(); count],
        |blocks, rng| {
            for _ in 0..1000 {
                blocks[rng.usize(..count)] = block(rng.usize(8..1000));
            }
        },
    );
}

/// Threads fill blocks, check and free them, keep some for long, and swap some through shared slots.
/// Most blocks have up to 128 bytes. One in a hundred is 100 times as large, and one in 5,000 is 1,000.
pub(super) fn mstress(queries: &Queries) {
    type Blocks = Vec<Vec<u64>>;
    let slots: Vec<_> = (0..1000).map(|_| Mutex::new(Vec::new())).collect();
    let filled = |rng: &mut Rng| {
        let scale = match rng.u32(..5000) {
            0 => 1000,
            1..=50 => 100,
            _ => 1,
        };
        vec![7u64; scale << rng.u32(..5)]
    };
    let check = |block: Vec<u64>| assert!(block.iter().all(|&word| word == 7));
    let (most_live, most_kept) = (20_000 / queries.count(), 50_000 / queries.count());
    let step = |(live, kept): &mut (Blocks, Blocks), rng: &mut Rng| {
        for _ in 0..512 {
            if rng.u8(..8) == 0 { &mut *kept } else { &mut *live }.push(filled(rng));
            if rng.usize(..most_live) < live.len() {
                check(live.swap_remove(rng.usize(..live.len())));
            }
            if rng.u8(..4) == 0 && !live.is_empty() {
                let (place, slot) = (rng.usize(..live.len()), &slots[rng.usize(..slots.len())]);
                std::mem::swap(&mut live[place], &mut slot.lock().expect("nothing panics"));
            }
        }
        if kept.len() > most_kept {
            kept.drain(..).for_each(check);
        }
    };
    generations(queries, (10, 200), Default::default, step);
}

/// One thread allocates batches of 4,096 blocks of 64 bytes, and another frees them unread.
pub(super) fn xmalloc(queries: &Queries) {
    pipeline(queries, 2000, || (0..4096).map(|_| block(64)).collect::<Vec<_>>(), drop);
}
