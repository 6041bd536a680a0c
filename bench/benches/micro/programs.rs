//! Whole programs, each run in a fresh process, in turn. `bench/src/programs` describes them.

use std::process::{Command, Stdio};

use memweir::Bytes;
use memweir_bench::programs::PROGRAMS;

use crate::board::{Board, median, time_text, timed};

const ON_MEMWEIR: &str = env!("CARGO_BIN_EXE_on_memweir");
const INTERLEAVED_QUERIES: &str = "8";

/// A name, a binary, and its arguments.
pub type Side<'a> = (&'a str, &'a str, Vec<&'a str>);

pub fn run(board: &mut Board) {
    suite(board);
    if board.wants("sampling") {
        sampled(board);
    }
    if board.wants("query") {
        query(board);
    }
}

/// The seconds and the peak resident bytes that one of this package's binaries prints.
pub fn measure((_, binary, arguments): &Side<'_>) -> (f64, usize) {
    let output = Command::new(binary).args(arguments).output().expect("it was built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    let (seconds, bytes) = text.trim().split_once(' ').expect("it prints two figures");
    (seconds.parse().expect("a time"), bytes.parse().expect("a size"))
}

/// Runs the sides in turn, of which the first is ours. Returns its ratio to each of the others.
pub fn compare(board: &mut Board, work: &str, rounds: usize, sides: &[Side<'_>]) -> Vec<f64> {
    let rounds: Vec<Vec<_>> = (0..rounds).map(|_| sides.iter().map(measure).collect()).collect();
    let figures = |side: usize| {
        let seconds = median(rounds.iter().map(|round| round[side].0).collect());
        let bytes = rounds.iter().map(|round| round[side].1).fold(0, usize::max);
        format!("{} in {}", time_text(seconds), Bytes(bytes))
    };
    let add = |side: usize| {
        let ratio = median(rounds.iter().map(|round| round[0].0 / round[side].0).collect());
        let (work, ours) = if side == 1 { (work, figures(0)) } else { ("", String::new()) };
        board.add(work, ours, format!("{} {}", sides[side].0, figures(side)), ratio);
        ratio
    };
    (1..sides.len()).map(add).collect()
}

fn add_mean(board: &mut Board, work: &str, peer: &str, ratios: &[f64]) {
    let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    board.add(work, String::new(), peer.into(), mean);
}

fn suite(board: &mut Board) {
    let heaps = [
        ("memweir", ON_MEMWEIR),
        ("jemalloc", env!("CARGO_BIN_EXE_on_jemalloc")),
        ("mimalloc", env!("CARGO_BIN_EXE_on_mimalloc")),
    ];
    let (mut ratios, rounds) = (Vec::new(), board.rounds());
    for (program, _) in PROGRAMS {
        if board.wants(&format!("programs/{program}")) {
            let interleaved = format!("{program}, {INTERLEAVED_QUERIES} queries interleaved");
            for (work, queries) in [(program, "1"), (&interleaved, INTERLEAVED_QUERIES)] {
                let sides = heaps.map(|(name, binary)| (name, binary, vec![program, queries]));
                ratios.push(compare(board, work, rounds, &sides));
            }
        }
    }
    if !ratios.is_empty() {
        for (peer, work) in ["geometric mean of those programs", ""].into_iter().enumerate() {
            let ratios: Vec<_> = ratios.iter().map(|ratios| ratios[peer]).collect();
            add_mean(board, work, heaps[1 + peer].0, &ratios);
        }
    }
}

fn sampled(board: &mut Board) {
    let ratios = PROGRAMS.map(|(program, _)| {
        let arguments = [program, "1", "sample"];
        let time = |is_on| measure(&("", ON_MEMWEIR, arguments[..2 + usize::from(is_on)].into())).0;
        board.alternate(&format!("sampled {program}"), "sampling off", time)
    });
    add_mean(board, "geometric mean of those programs", "sampling off", &ratios);
}

pub fn build_weir() -> std::path::PathBuf {
    let build = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "memweir-cli"])
        .status();
    assert!(build.is_ok_and(|status| status.success()));
    std::path::Path::new(ON_MEMWEIR).with_file_name("weir")
}

fn query(board: &mut Board) {
    let weir = build_weir();
    let time = |is_on: bool| {
        let mut command = Command::new(&weir);
        command.args(["tpch", "--query", "agg", "--memory-limit", "64MiB", "--chunk-cache"]);
        command.arg(if is_on { "5%" } else { "0" }).stdout(Stdio::null()).stderr(Stdio::null());
        timed(|| assert!(command.status().is_ok_and(|status| status.success()))).as_secs_f64()
    };
    // The first run generates the data.
    time(false);
    board.alternate("`weir tpch --query agg` in 64 MiB, chunk cache on", "cache off", time);
}
