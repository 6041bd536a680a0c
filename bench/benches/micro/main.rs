//! Every microbenchmark, and a table of each one's ratio to its peer from the same run.
//!
//! `cargo bench -p memweir-bench` runs them all. Words after `--`, joined by commas, pick groups or
//! single programs by name. `--rounds=N` sets how often slow work is run.

mod board;
mod chunks;
mod containers;
mod hook;
mod keys;
mod limits;
mod programs;
mod sorters;
mod status;
mod streams;
mod tables;
mod toolkit;

use board::Board;

/// The peers run on plain jemalloc. The hook is called directly, and containers do their own counting.
#[global_allocator]
static ALLOC: memweir::heap::Jemalloc = memweir::heap::Jemalloc;

fn main() {
    hook::attach();
    let runtime =
        memweir::Runtime::builder().manual_counting(true).build().expect("default settings work");
    let query =
        runtime.query("bench").limit(runtime.limit_bytes() / 2).start().expect("nothing queues");
    let operator = query.tracker("operator");

    let mut board = Board::new();
    hook::run(&mut board, &operator);
    hook::run_sampled(&mut board, &runtime);
    chunks::run(&mut board, &operator);
    containers::run(&mut board, &operator);
    tables::run(&mut board, &operator);
    toolkit::run(&mut board, &query);
    streams::run(&mut board);
    limits::run(&mut board, &operator);
    programs::run(&mut board);
    sorters::run(&mut board);
    status::run(&mut board);
    board.print();
}
