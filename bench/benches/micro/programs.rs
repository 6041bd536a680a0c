//! Whole programs, each run in a fresh process, in turn.

use std::process::{Command, Stdio};

use crate::board::{Board, Target, median, time_text, timed};

const RUNS: usize = 11;
const LINES_TRACKED: &str = env!("CARGO_BIN_EXE_on_memweir");

/// Runs both in turn, and returns each one's median and the median of their ratios.
pub fn alternate(mut measure: impl FnMut(bool) -> f64) -> (f64, f64, f64) {
    let runs: Vec<_> = (0..RUNS).map(|_| (measure(true), measure(false))).collect();
    let of = |pick: fn(&(f64, f64)) -> f64| median(runs.iter().map(pick).collect());
    (of(|run| run.0), of(|run| run.1), of(|run| run.0 / run.1))
}

pub fn run(board: &mut Board) {
    if board.wants("lines") {
        lines(board);
    }
    if board.wants("sampling") {
        sampled_lines(board);
    }
    if board.wants("query") {
        query(board);
    }
}

/// The seconds and the peak resident bytes that one of the programs that group lines prints.
fn group_lines(program: &str, arguments: &[&str]) -> (f64, usize) {
    let output = Command::new(program).args(arguments).output().expect("it was built");
    let output = String::from_utf8(output.stdout).expect("it prints text");
    let (seconds, bytes) = output.trim().split_once(' ').expect("it prints two figures");
    (seconds.parse().expect("a time"), bytes.parse().expect("a size"))
}

fn sampled_lines(board: &mut Board) {
    let (on, off, ratio) =
        alternate(|is_on| group_lines(LINES_TRACKED, if is_on { &["sample"] } else { &[] }).0);
    let peer = format!("sampling off {}", time_text(off));
    board.add("sampled grouping of 1M lines", time_text(on), peer, ratio, Target::AtMost(1.03));
}

fn lines(board: &mut Board) {
    let mut peak_bytes = [0; 2];
    let (ours, peer, ratio) = alternate(|is_ours| {
        let program = if is_ours { LINES_TRACKED } else { env!("CARGO_BIN_EXE_on_jemalloc") };
        let (seconds, bytes) = group_lines(program, &[]);
        peak_bytes[usize::from(is_ours)] = bytes;
        seconds
    });
    let work = "splitting and grouping 1M lines";
    board.add(
        work,
        time_text(ours),
        format!("jemalloc {}", time_text(peer)),
        ratio,
        Target::AtMost(1.03),
    );
    board.add_memory(
        "  its peak resident size",
        peak_bytes[1],
        "jemalloc",
        peak_bytes[0],
        Target::AtMost(1.2),
    );
}

pub fn build_weir() -> std::path::PathBuf {
    let build = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "memweir-cli"])
        .status();
    assert!(build.is_ok_and(|status| status.success()));
    std::path::Path::new(env!("CARGO_BIN_EXE_on_jemalloc")).with_file_name("weir")
}

fn query(board: &mut Board) {
    let weir = build_weir();
    let time = |cache: &str| {
        let mut command = Command::new(&weir);
        command.args(["tpch", "--query", "agg", "--memory-limit", "64MiB", "--chunk-cache", cache]);
        timed(|| {
            assert!(
                command
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .status()
                    .is_ok_and(|status| status.success())
            )
        })
    };
    // The first run generates the data.
    time("0");
    let (on, off, ratio) = alternate(|is_on| time(if is_on { "5%" } else { "0" }).as_secs_f64());
    let work = "`weir tpch --query agg` in 64 MiB, chunk cache on";
    board.add(work, time_text(on), format!("cache off {}", time_text(off)), ratio, Target::None);
}
