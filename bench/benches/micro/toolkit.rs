//! The spill toolkit with memory to spare, against the plainest code that gives the same result.
//!
//! A row is a key and a value of 8 bytes each. The peers keep rows in `PodArray`s, so that both sides
//! have the same pages. Every side reads its whole result.

use std::hint::black_box;

use futures::executor::block_on;
use memweir::containers::KeyHasher;
use memweir::spill::{
    Backlog, Block, Merger, OperatorContext, Partition, Partitioner, Record, RowLayout, Sorter,
    SpillLayout,
};
use memweir::{Error, PodArray, Task};

use crate::board::{Board, FITS, looped};
use crate::keys::{ORDERS, keys};

const BATCH_ROWS: usize = 4096;
const RUN_BYTES: usize = 8 << 20;
const READERS: usize = 2;

type Row = [[u8; 8]; 2];

/// A name, and two ways to the sum of the values that were read.
type Work = (
    &'static str,
    fn(&OperatorContext, &[Row], &[u64]) -> Result<u64, Error>,
    (&'static str, fn(&[Row], &[u64]) -> u64),
);

const WORKS: [Work; 3] = [
    ("Partitioner, 64 ways", partitioner, ("an array each", arrays)),
    ("Sorter and Merger", sorter, ("sort_unstable", sorted_array)),
    ("Backlog, two readers", backlog, ("one array", shared_array)),
];

pub fn run(board: &mut Board, task: &Task) {
    if !board.wants("toolkit") {
        return;
    }
    let (context, hasher) = (OperatorContext::new(&task.stage("toolkit")), KeyHasher::default());
    let _entered = context.tracker().enter();
    for (name, ours, (peer_name, peer)) in WORKS {
        for (size, count, times) in [("1,000", 1000, 1000), ("2M", 2_000_000, 1)] {
            for order in ORDERS {
                let rows: Vec<Row> = (keys(count, count, order).into_iter().zip(0u64..))
                    .map(|(key, value)| [key.to_be_bytes(), value.to_le_bytes()])
                    .collect();
                let hashes: Vec<_> = rows.iter().map(|[key, _]| hasher.hash_bytes(key)).collect();
                let ours = || ours(&context, black_box(&rows), &hashes).expect(FITS);
                let peer = || peer(black_box(&rows), &hashes);
                assert_eq!(ours(), peer());
                let sides = vec![
                    looped("memweir", || (0..times).for_each(|_| _ = black_box(ours()))),
                    looped(peer_name, || (0..times).for_each(|_| _ = black_box(peer()))),
                ];
                board.compare_slow(&format!("{name}, {size} rows, {order}"), count * times, sides);
            }
        }
    }
}

fn layout(partitions: usize) -> SpillLayout {
    SpillLayout::new(8 << 20, partitions)
}

fn record([key, value]: &Row) -> Record<'_> {
    Record { key, value }
}

fn sum_of_block(block: &Block) -> u64 {
    let value = |record: Record<'_>| record.value.try_into().expect("it has 8 bytes");
    block.records().map(value).map(u64::from_le_bytes).sum()
}

fn sum_of_rows(rows: &[Row]) -> u64 {
    black_box(rows).iter().map(|&[_, value]| u64::from_le_bytes(value)).sum()
}

async fn partition(
    context: &OperatorContext,
    ways: usize,
    rows: &[Row],
    hashes: &[u64],
) -> Result<Vec<Partition>, Error> {
    let (partitioner, widths) =
        (Partitioner::new(context, layout(ways)), RowLayout::new(Some(8), Some(8)));
    for (rows, hashes) in rows.chunks(BATCH_ROWS).zip(hashes.chunks(BATCH_ROWS)) {
        partitioner.push_as(widths, hashes, |row| record(&rows[row])).await?;
    }
    partitioner.finish()
}

fn partitioner(context: &OperatorContext, rows: &[Row], hashes: &[u64]) -> Result<u64, Error> {
    block_on(async {
        let mut sum = 0;
        for partition in partition(context, 64, rows, hashes).await? {
            let mut reader = partition.into_reader(context, 0);
            while let Some(block) = reader.next_block().await? {
                sum += sum_of_block(&block);
            }
        }
        Ok(sum)
    })
}

fn arrays(rows: &[Row], hashes: &[u64]) -> u64 {
    let mut arrays: [PodArray<Row>; 64] = std::array::from_fn(|_| PodArray::new());
    for (&row, &hash) in rows.iter().zip(hashes) {
        arrays[hash as usize % 64].try_push(row).expect(FITS);
    }
    arrays.iter().map(|array| sum_of_rows(array)).sum()
}

fn sorter(context: &OperatorContext, rows: &[Row], _: &[u64]) -> Result<u64, Error> {
    block_on(async {
        let sorter = Sorter::new(context, layout(1), RUN_BYTES);
        for rows in rows.chunks(BATCH_ROWS) {
            sorter.push(rows.len(), |row| record(&rows[row])).await?;
        }
        let (merger, mut sum) = (Merger::new(context, layout(1)), 0);
        merger.add(sorter.finish().await?);
        while let Some(block) = merger.next_block().await? {
            sum += sum_of_block(&block);
        }
        Ok(sum)
    })
}

fn gather(rows: &[Row]) -> PodArray<Row> {
    let mut array = PodArray::new();
    rows.chunks(BATCH_ROWS).for_each(|rows| array.try_extend_from_slice(rows).expect(FITS));
    array
}

fn sorted_array(rows: &[Row], _: &[u64]) -> u64 {
    let mut array = gather(rows);
    array.sort_unstable_by_key(|&[key, _]| u64::from_be_bytes(key));
    sum_of_rows(&array)
}

fn backlog(context: &OperatorContext, rows: &[Row], hashes: &[u64]) -> Result<u64, Error> {
    block_on(async {
        let (backlog, mut sum) = (Backlog::default(), 0);
        backlog.append(partition(context, 1, rows, hashes).await?);
        for _ in 0..READERS {
            let mut reader = backlog.reader(0, context, 0).expect("it has one segment");
            while let Some(block) = reader.next_block().await? {
                sum += sum_of_block(&block);
            }
        }
        Ok(sum)
    })
}

fn shared_array(rows: &[Row], _: &[u64]) -> u64 {
    let array = gather(rows);
    (0..READERS).map(|_| sum_of_rows(&array)).sum()
}
