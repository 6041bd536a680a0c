//! A small server under pressure. Its work adds up to several times its limit, and all of it ends.
//!
//! Two groups of queries sort more than they may hold, a page cache gives way to them, a compaction
//! queues for its minimum, and a load flushes its memtable when it is asked to.

use std::sync::Arc;

use memweir::containers::IntMap;
use memweir::spill::{
    AsyncOperator, Merger, OperatorContext, Port, Record, Sorter, SpillLayout, Spillable,
};
use memweir::{
    Bytes, Cache, Driver, Error, GroupSettings, Lock, Runtime, Size, SlotPolicy, Task, TaskKind,
    TrackingAllocator,
};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

type Batch = Vec<u64>;

const BATCH_ROWS: u64 = 4096;
const PAGE_BYTES: usize = 64 << 10;

#[derive(Default)]
struct PageCache(Lock<Vec<Vec<u8>>>);

impl Cache for PageCache {
    fn cached_bytes(&self) -> usize {
        self.0.lock().len() * PAGE_BYTES
    }

    fn release(&self, bytes: usize) {
        let mut pages = self.0.lock();
        let kept = pages.len().saturating_sub(bytes.div_ceil(PAGE_BYTES));
        pages.truncate(kept);
    }
}

/// Counts rows by key before they are stored. To spill it is to flush it.
#[derive(Default)]
struct Memtable {
    counts: Lock<IntMap<u64, u64>>,
    /// Stands for the segments on disk: the rows in each.
    segments: Lock<Vec<u64>>,
}

impl Memtable {
    fn flush(&self) {
        let counts = std::mem::take(&mut *self.counts.lock());
        self.segments.lock().push(counts.iter().map(|(_, count)| count).sum());
    }
}

impl Spillable for Memtable {
    fn revocable_bytes(&self) -> usize {
        self.counts.lock().allocated_bytes()
    }

    async fn spill(&self, _: &OperatorContext, _: usize) -> Result<(), Error> {
        self.flush();
        Ok(())
    }
}

/// A driver that starts with `batches` batches of scattered numbers.
fn driver_over_numbers(task: &Task, batches: u64) -> Driver<Batch> {
    let numbers = async move |mut port: Port<Batch>| {
        for first in (0..batches).map(|batch| batch * BATCH_ROWS) {
            port.send(
                (first..first + BATCH_ROWS)
                    .map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15))
                    .collect(),
            )
            .await;
        }
        Ok(())
    };
    let mut driver = Driver::new(task, Batch::len);
    driver.add(&task.stage("numbers"), |context| {
        AsyncOperator::new(&context, numbers).with_minimum(128 << 10)
    });
    driver
}

fn sort(context: OperatorContext) -> AsyncOperator<Batch> {
    let layout = SpillLayout::new(64 << 10, 1);
    let sorter = Arc::new(Sorter::new(&context, layout, 4 << 20));
    let spillable = Arc::clone(&sorter);
    let operator = AsyncOperator::new(&context.clone(), async move |mut port: Port<Batch>| {
        while let Some(batch) = port.recv().await {
            let keys: Vec<_> = batch.iter().map(|number| number.to_be_bytes()).collect();
            sorter.push(keys.len(), |row| Record { key: &keys[row], value: &[0; 100] }).await?;
        }
        sorter.spill(&context, usize::MAX).await?;
        let merger = Merger::new(&context, layout);
        merger.add(sorter.finish().await?);
        while let Some(block) = merger.next_block().await? {
            port.send(
                block
                    .records()
                    .map(|record| record.key.try_into().map_or(0, u64::from_be_bytes))
                    .collect(),
            )
            .await;
        }
        Ok(())
    });
    let minimum_bytes = Sorter::minimum_bytes(layout) + (128 << 10);
    operator
        .with_minimum(minimum_bytes)
        .with_workspace(Merger::workspace_bytes(layout))
        .with_spillable(spillable)
}

async fn query(
    runtime: Runtime,
    group: &str,
    number: usize,
    batches: u64,
) -> Result<String, Error> {
    let group = runtime.group(group).ok_or_else(|| Error::operator("no such group"))?;
    let query = runtime
        .query(format!("{} {number}", group.name()))
        .group(group)
        .minimum(2 << 20)
        .start_async()
        .await?;
    let mut driver = driver_over_numbers(&query, batches);
    driver.add(&query.stage("sort"), sort);
    driver.await?;
    let profile = query.profile();
    assert_eq!(profile.operators[1].output_rows, batches * BATCH_ROWS);
    let (peak, spilled) = (Bytes(profile.peak_bytes), Bytes(profile.spill_written_bytes as usize));
    Ok(format!(
        "{}: peak {peak}, spilled {spilled}, waited {:.0?}",
        profile.label, profile.paused_time
    ))
}

async fn load(runtime: Runtime, batches: u64) -> Result<String, Error> {
    let load =
        runtime.task(TaskKind::Load, "load").limit(12 << 20).minimum(2 << 20).start_async().await?;
    let memtable = Arc::new(Memtable::default());
    let mut driver = driver_over_numbers(&load, batches);
    driver.add(&load.stage("memtable"), |context| {
        let table = Arc::clone(&memtable);
        let operator = AsyncOperator::new(&context.clone(), async move |mut port: Port<Batch>| {
            while let Some(batch) = port.recv().await {
                let keys: Vec<u64> = batch.iter().map(|number| number >> 44).collect();
                let _room =
                    context.reserve(|| table.counts.lock().bytes_to_add(keys.len())).await?;
                table.counts.lock().try_upsert_batch(&keys, |_, count| *count += 1)?;
            }
            table.flush();
            Ok(())
        });
        operator.with_minimum(1 << 20).with_spillable(Arc::clone(&memtable))
    });
    driver.await?;
    let segments = memtable.segments.lock();
    assert_eq!(segments.iter().sum::<u64>(), batches * BATCH_ROWS);
    Ok(format!("load: {} segments flushed", segments.len()))
}

async fn compaction(runtime: Runtime) -> Result<String, Error> {
    let task =
        runtime.task(TaskKind::Compaction, "compaction").minimum(8 << 20).start_async().await?;
    let merged = task.in_scope(|| vec![1u8; 8 << 20]);
    Ok(format!(
        "compaction: merged {}, after {:.0?} in the queue",
        Bytes(merged.len()),
        task.paused_time()
    ))
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let group = |percent, cap, slot_policy| GroupSettings {
        limit: Size::Percent(percent),
        max_concurrency: Some(cap),
        slot_policy,
        ..GroupSettings::default()
    };
    let runtime = Runtime::builder()
        .memory_limit(64 << 20)
        .group("dashboards", group(30.0, 4, SlotPolicy::Fixed))
        .group("reports", group(60.0, 2, SlotPolicy::Dynamic))
        .build()?;

    let (cache, cache_owner) =
        (Arc::new(PageCache::default()), runtime.task(TaskKind::Global, "page cache").start()?);
    let _registration = runtime.register_cache(0, cache.clone());
    *cache.0.lock() = cache_owner.in_scope(|| vec![vec![1; PAGE_BYTES]; 400]);
    println!("page cache: {} at the start", Bytes(cache_owner.used_bytes()));

    let mut work = tokio::task::JoinSet::new();
    for number in 1..=3 {
        work.spawn(query(runtime.clone(), "reports", number, 80));
    }
    for number in 1..=6 {
        work.spawn(query(runtime.clone(), "dashboards", number, 15));
    }
    work.spawn(load(runtime.clone(), 200));
    work.spawn(compaction(runtime.clone()));
    while let Some(outcome) = work.join_next().await {
        println!("{}", outcome??);
    }
    println!(
        "page cache: {} at the end\n\n{}",
        Bytes(cache_owner.used_bytes()),
        runtime.snapshot()
    );
    Ok(())
}
