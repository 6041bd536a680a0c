//! Allocation-heavy programs. One binary for each global allocator runs this same code.
//!
//! A program divides its work and its live data among its queries, and each of its threads serves
//! them in turns of some tens of microseconds, as an executor would.

mod one_thread;
mod threaded;

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use fastrand::Rng;
use memweir::Task;

/// A name, and what to run.
pub type Program = (&'static str, fn(&Queries));

/// The whole suite.
pub const PROGRAMS: [Program; 9] = [
    ("json", one_thread::json),
    ("btree", one_thread::btree),
    ("vectors", one_thread::vectors),
    ("buffers", one_thread::buffers),
    ("strings", threaded::strings),
    ("handoff", threaded::handoff),
    ("larson", threaded::larson),
    ("mstress", threaded::mstress),
    ("xmalloc", threaded::xmalloc),
];

/// Each query's task, where the allocator tracks them.
#[derive(Debug)]
pub struct Queries(Vec<Option<Task>>);

impl Queries {
    fn count(&self) -> usize {
        self.0.len()
    }

    /// Runs `work` for the query whose turn has this number.
    fn in_turn<R>(&self, turn: usize, work: impl FnOnce() -> R) -> R {
        let _entered = self.0[turn % self.count()].as_ref().map(|task| task.enter());
        work()
    }

    /// One state for each query.
    fn states<S>(&self, mut new: impl FnMut() -> S) -> Vec<S> {
        (0..self.count()).map(|query| self.in_turn(query, &mut new)).collect()
    }

    fn take_turns<S>(&self, states: &mut [S], turns: usize, mut step: impl FnMut(&mut S)) {
        (0..turns).for_each(|turn| self.in_turn(turn, || step(&mut states[turn % self.count()])));
    }

    fn finish<S>(&self, states: Vec<S>) {
        for (query, state) in states.into_iter().enumerate() {
            self.in_turn(query, || drop(black_box(state)));
        }
    }

    /// Makes the states, steps through them and drops them.
    fn interleave<S>(&self, new: impl FnMut() -> S, turns: usize, step: impl FnMut(&mut S)) {
        let mut states = self.states(new);
        self.take_turns(&mut states, turns, step);
        self.finish(states);
    }
}

/// A number from `2^least_bits` to under `2^most_bits`, with each doubling as likely as the next.
fn log_uniform(rng: &mut Rng, least_bits: u32, most_bits: u32) -> usize {
    let bits = rng.u32(least_bits..most_bits);
    rng.usize(1 << bits..2 << bits)
}

/// A block of which only the first byte is written.
fn block(bytes: usize) -> Vec<u8> {
    let mut block = Vec::with_capacity(bytes);
    block.push(1);
    black_box(block.as_ptr());
    block
}

/// Runs the program that the first argument names, with as many queries as the second says. Prints
/// the seconds that it took and the process's peak resident bytes.
pub fn main(start_query: impl FnMut() -> Option<Task>) -> Result<(), Box<dyn Error>> {
    let [_, name, queries, ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected a program and a number of queries".into());
    };
    let (_, program) = PROGRAMS.iter().find(|known| known.0 == name).ok_or("no such program")?;
    let count = queries.parse::<std::num::NonZeroUsize>()?.get();
    let queries = Queries(std::iter::repeat_with(start_query).take(count).collect());
    let start = Instant::now();
    program(&queries);
    let seconds = start.elapsed().as_secs_f64();
    assert!(queries.0.iter().flatten().all(|task| task.used_bytes() == 0 && task.peak_bytes() > 0));
    println!("{seconds} {}", crate::os::peak_resident_bytes()?);
    Ok(())
}
