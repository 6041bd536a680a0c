//! One spill stream of 1 GiB in 256 KiB blocks, against `fio` with direct I/O in the same folder.

use std::path::Path;
use std::process::Command;

use futures::executor::block_on;
use memweir::spill::{
    Block, Compression, IoChoice, SpillConfig, SpillError, SpillStore, SpillStream,
};

use crate::board::{Board, median, timed};

const BLOCK_BYTES: usize = 256 << 10;
const BLOCKS: usize = 4096;
const IN_FLIGHT_BLOCKS: usize = 16;
const RUNS: usize = 5;

/// Seconds to write, seconds to read, and processor seconds for both.
type Times = [f64; 3];

fn processor_seconds() -> f64 {
    memweir_bench::os::processor_seconds().expect("Linux reports it")
}

fn stream(store: &SpillStore, data: &[u8]) -> Result<Times, SpillError> {
    let (space, mut stream, mut outcome) =
        (store.quota(None).space(), SpillStream::default(), Ok(()));
    let before = processor_seconds();
    let write = async {
        for _ in 0..BLOCKS {
            let mut block = Block::try_with_capacity(BLOCK_BYTES)?;
            assert!(block.append([data]));
            stream.append(&space, block)?;
            space.drain(IN_FLIGHT_BLOCKS * BLOCK_BYTES).await?;
        }
        space.drain(0).await
    };
    let writing = timed(|| outcome = block_on(write));
    outcome.clone()?;
    let mut reader = stream.into_reader(&space, IN_FLIGHT_BLOCKS);
    let read = async {
        while reader.next_block().await?.is_some() {}
        Ok(())
    };
    let reading = timed(|| outcome = block_on(read));
    let times = [writing.as_secs_f64(), reading.as_secs_f64(), processor_seconds() - before];
    drop(reader);
    store.wait_idle();
    outcome.map(|()| times)
}

fn fio(folder: &Path) -> Times {
    let file = folder.join("memweir-bench-fio");
    let run = |mode: &str| {
        let mut command = Command::new("fio");
        command.args([
            "--name=peer",
            "--size=1G",
            "--bs=256k",
            "--direct=1",
            "--ioengine=io_uring",
            "--output-format=json",
        ]);
        command.args([
            format!("--iodepth={IN_FLIGHT_BLOCKS}"),
            format!("--rw={mode}"),
            format!("--filename={}", file.display()),
        ]);
        let output = command.output().expect("this comparison needs fio on the PATH");
        let report: serde_json::Value =
            serde_json::from_slice(&output.stdout).expect("fio prints JSON");
        let number = |value: &serde_json::Value| value.as_f64().expect("fio reports it");
        let job = &report["jobs"][0];
        let seconds = number(&job[mode]["runtime"]) / 1000.0;
        (seconds, seconds * (number(&job["usr_cpu"]) + number(&job["sys_cpu"])) / 100.0)
    };
    let (write, read) = (run("write"), run("read"));
    std::fs::remove_file(&file).expect("fio made it");
    [write.0, read.0, write.1 + read.1]
}

pub fn run(board: &mut Board) {
    if !board.wants("streams") {
        return;
    }
    // Words from a small vocabulary, which compress about as rows do.
    let mut rng = fastrand::Rng::with_seed(1);
    let words: Vec<[u8; 8]> = (0..4096).map(|_| rng.u64(..).to_le_bytes()).collect();
    let data: Vec<u8> =
        (0..BLOCK_BYTES / 8).flat_map(|_| words[rng.usize(..words.len())]).collect();
    let kinds = [
        ("io_uring", IoChoice::Direct, Compression::None),
        ("plain I/O", IoChoice::Threads, Compression::None),
        ("io_uring and LZ4", IoChoice::Direct, Compression::Lz4),
    ];
    let open = |io, compression| {
        SpillStore::open(SpillConfig { io, compression, ..SpillConfig::default() })
            .expect("a disk to spill to")
    };
    let stores = kinds.map(|(_, io, compression)| open(io, compression));
    let folder = stores[0].directories().next().expect("a store has one");
    let rounds: Vec<_> = (0..RUNS)
        .map(|_| {
            (
                fio(folder),
                stores.each_ref().map(|store| stream(store, &data).expect("the disk works")),
            )
        })
        .collect();

    for (kind, (name, ..)) in kinds.into_iter().enumerate() {
        for (figure, work) in
            ["writing 1 GiB", "reading it", "processor time for both"].into_iter().enumerate()
        {
            let of = |pick: &dyn Fn(f64, f64) -> f64| {
                median(
                    rounds
                        .iter()
                        .map(|(peer, ours)| pick(ours[kind][figure], peer[figure]))
                        .collect(),
                )
            };
            let (ours, peer) = (
                format!("{:.2} s", of(&|ours, _| ours)),
                format!("fio {:.2} s", of(&|_, peer| peer)),
            );
            board.add(&format!("{name}: {work}"), ours, peer, of(&|ours, peer| ours / peer));
        }
    }
}
