//! A host's own operator that finishes on disk: it counts words, in a fraction of their size.

use std::sync::Arc;

use memweir::containers::BytesMap;
use memweir::spill::{
    AsyncOperator, OperatorContext, Partition, Partitioner, Port, Record, SpillLayout,
};
use memweir::{Bytes, Driver, Error, Runtime, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

/// The toolkit is generic in the batch. Here it is words, each with a count.
type Batch = Vec<(String, u64)>;

const BATCH_ROWS: usize = 1000;

fn count_words(context: OperatorContext) -> AsyncOperator<Batch> {
    let layout = SpillLayout::new(256 << 10, 16);
    let partitioner = Arc::new(Partitioner::new(&context, layout));
    AsyncOperator::new(&context, |port| count(port, Arc::clone(&partitioner)))
        .with_minimum(1 << 20)
        .with_workspace(layout.workspace_bytes() + layout.reader_bytes())
        .with_spillable(partitioner)
}

async fn count(mut port: Port<Batch>, partitioner: Arc<Partitioner>) -> Result<(), Error> {
    while let Some(batch) = port.recv().await {
        let counts: Vec<_> = batch.iter().map(|(_, count)| count.to_le_bytes()).collect();
        let record = |row: usize| Record { key: batch[row].0.as_bytes(), value: &counts[row] };
        partitioner.push_by_key((0..batch.len()).map(record)).await?;
    }
    let table_bytes =
        |part: &Partition| BytesMap::<u64>::new().bytes_to_add(part.rows() as usize, part.bytes());
    let mut parts = partitioner.restore()?;
    while let Some(mut part) = parts.next(table_bytes).await? {
        let mut counts = BytesMap::<u64>::new();
        while let Some(block) = part.next_block().await? {
            for Record { key, value } in block.records() {
                *counts.try_upsert(key)?.0 += value.try_into().map_or(0, u64::from_le_bytes);
            }
        }
        let mut batch = Batch::new();
        for (word, &count) in counts.iter() {
            batch.push((String::from_utf8_lossy(word).into_owned(), count));
            if batch.len() == BATCH_ROWS {
                port.send(std::mem::take(&mut batch)).await;
            }
        }
        port.send(batch).await;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;
    let query = runtime.query("word count").limit(4 << 20).start()?;
    let words = async |mut port: Port<Batch>| {
        for first in (0..600_000).step_by(BATCH_ROWS) {
            port.send(
                (first..first + BATCH_ROWS).map(|n| (format!("word {}", n % 200_000), 1)).collect(),
            )
            .await;
        }
        Ok(())
    };
    let check = async |mut port: Port<Batch>| {
        while let Some(batch) = port.recv().await {
            assert!(batch.iter().all(|&(_, count)| count == 3));
        }
        Ok(())
    };

    let mut driver = Driver::new(&query, Batch::len);
    driver.add(&query.stage("words"), |context| {
        AsyncOperator::new(&context, words).with_minimum(128 << 10)
    });
    driver.add(&query.stage("count"), count_words);
    driver.add(&query.stage("check"), |context| AsyncOperator::new(&context, check));
    futures::executor::block_on(driver)?;

    let count = &query.profile().operators[1];
    assert_eq!(count.output_rows, 200_000);
    let (peak, spilled) = (Bytes(query.peak_bytes()), Bytes(count.spill.written_bytes as usize));
    println!("{} words counted in {peak}, with {spilled} spilled", count.output_rows);
    Ok(())
}
