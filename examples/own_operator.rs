//! A host's own operator that finishes on disk: it counts words, in a fraction of their size.

use std::sync::Arc;

use memweir::containers::{BytesMap, KeyHasher};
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
    let spillable = Arc::clone(&partitioner);
    let operator = AsyncOperator::new(&context.clone(), async move |mut port: Port<Batch>| {
        while let Some(batch) = port.recv().await {
            let counts: Vec<_> = batch.iter().map(|(_, count)| count.to_le_bytes()).collect();
            let record = |row: usize| Record { key: batch[row].0.as_bytes(), value: &counts[row] };
            let records: Vec<_> = (0..batch.len()).map(record).collect();
            push(&partitioner, &records).await?;
        }
        let mut waiting = partitioner.finish()?;
        // Nobody can revoke them from here on, so they go to disk to leave room for the tables.
        waiting.iter_mut().try_for_each(|partition| partition.spill(&context).map(drop))?;
        context.drain(0).await?;
        while let Some(partition) = waiting.pop() {
            waiting.extend(count_or_split(partition, layout, &context, &mut port).await?);
        }
        Ok(())
    });
    operator
        .with_minimum(1 << 20)
        .with_workspace(layout.workspace_bytes() + layout.reader_bytes())
        .with_spillable(spillable)
}

async fn push(partitioner: &Partitioner, records: &[Record<'_>]) -> Result<(), Error> {
    let hashes: Vec<_> =
        records.iter().map(|record| KeyHasher::default().hash_bytes(record.key)).collect();
    partitioner.push(&hashes, |row| records[row]).await
}

/// Gives out the counts of one partition, or returns its parts if it may not fit.
async fn count_or_split(
    partition: Partition,
    layout: SpillLayout,
    context: &OperatorContext,
    port: &mut Port<Batch>,
) -> Result<Vec<Partition>, Error> {
    let mut counts = BytesMap::<u64>::new();
    let (rows, bytes, depth) =
        (partition.rows() as usize, partition.bytes_to_load(), partition.depth());
    // What stays large after two splits is a few frequent words, which need little memory.
    let room = context.reserve_or_spill(|| counts.bytes_to_add(rows, bytes)).await?;
    let parts =
        (room.is_none() && depth < 2).then(|| Partitioner::spilling(context, layout, depth + 1));

    let mut reader = partition.into_reader(context, layout.reader_bytes());
    while let Some(block) = reader.next_block().await? {
        let records: Vec<_> = block.records().collect();
        let count_at = |row: usize| records[row].value.try_into().map_or(0, u64::from_le_bytes);
        match &parts {
            Some(parts) => push(parts, &records).await?,
            None => counts.try_upsert_batch(
                records.len(),
                |row| records[row].key,
                |row, count| *count += count_at(row),
            )?,
        }
    }
    drop(room);
    let mut batch = Batch::new();
    for (word, &count) in counts.iter() {
        batch.push((String::from_utf8_lossy(word).into_owned(), count));
        if batch.len() == BATCH_ROWS {
            port.send(std::mem::take(&mut batch)).await;
        }
    }
    port.send(batch).await;
    parts.map_or(Ok(Vec::new()), |parts| parts.finish())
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
