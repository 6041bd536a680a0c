//! Each setting of `spill_compression` against `none`, on disks that are throttled to several speeds.
//!
//! One thread writes a stream of 128 MiB and reads it back. It is here since it needs the fault hooks.

use std::time::Instant;

use futures::executor::block_on;
use memweir_spill::{
    Block, Compression, IoChoice, RowLayout, SpillConfig, SpillError, SpillFaults, SpillStore,
    SpillStream,
};

const BLOCK_BYTES: usize = 128 << 10;
const BLOCKS: usize = 1024;
const IN_FLIGHT_BLOCKS: usize = 8;

/// The seconds that it took, and the share of the bytes that reached the disk.
async fn run(store: &SpillStore, data: &[u8], layout: RowLayout) -> Result<(f64, f64), SpillError> {
    let (space, mut stream) = (store.quota(None).space(), SpillStream::default());
    let started = Instant::now();
    for _ in 0..BLOCKS {
        let mut block = Block::try_with_capacity(BLOCK_BYTES)?.with_layout(layout);
        assert!(block.append([data]));
        stream.append(&space, block)?;
        space.drain(IN_FLIGHT_BLOCKS * BLOCK_BYTES).await?;
    }
    let mut reader = stream.into_reader(&space, IN_FLIGHT_BLOCKS);
    while reader.next_block().await?.is_some() {}
    let (seconds, stats) = (started.elapsed().as_secs_f64(), space.stats());
    store.wait_idle();
    Ok((seconds, stats.written_bytes as f64 / stats.written_raw_bytes as f64))
}

fn main() -> Result<(), SpillError> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut words = |bits: [u32; 4]| -> Vec<u8> {
        let bits = bits.into_iter().cycle().take(BLOCK_BYTES / 8);
        bits.flat_map(|bits| (rng.u64(..) >> (64 - bits)).to_le_bytes()).collect()
    };
    let (rows, noise) = (words([25, 23, 12, 6]), words([64; 4]));
    let inputs = [
        ("integers, fixed width", &rows, RowLayout::new(Some(8), Some(24))),
        ("integers, no layout", &rows, RowLayout::VARIABLE),
        ("noise", &noise, RowLayout::VARIABLE),
    ];
    let disks = [
        ("page cache", IoChoice::Auto, None),
        ("direct", IoChoice::Direct, None),
        ("200 MB/s", IoChoice::Direct, Some(200_000_000)),
    ];
    for (disk, io, rate) in disks {
        for (input, data, layout) in inputs {
            let measure = |compression| {
                let faults = SpillFaults::new();
                rate.inspect(|&rate| faults.throttle(rate));
                let config = SpillConfig { io, compression, ..SpillConfig::default() };
                block_on(run(&SpillStore::open_with_faults(config, &faults)?, data, layout))
            };
            let (peer, _) = measure(Compression::None)?;
            print!("{disk:<11}{input:<22} none {peer:.2} s");
            for compression in [Compression::Auto, Compression::Lz4] {
                let (seconds, share) = measure(compression)?;
                print!("  {compression:?} {:.2}x in {:3.0}%", seconds / peer, share * 100.0);
            }
            println!();
        }
    }
    Ok(())
}
