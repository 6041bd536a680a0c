//! Every record comes back once, in its partition and in its order.

use std::sync::Arc;

use futures::executor::block_on;
use memweir_spill::{
    Error, OperatorContext, PartitionQueue, Partitioner, Record, RowLayout, SpillLayout, Spillable,
    Task,
};
use memweir_testing::seeded_rng;

use crate::support::*;

struct Stages {
    partitioner: Partitioner,
    queue: PartitionQueue,
}

impl Spillable for Stages {
    fn revocable_bytes(&self) -> usize {
        self.partitioner.revocable_bytes() + self.queue.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        self.queue.spill(context, bytes).await?;
        self.partitioner.spill(context, bytes).await
    }
}

fn hash(key: &[u8]) -> u64 {
    u64::from_be_bytes(key.try_into().unwrap()).wrapping_mul(0x2545_f491_4f6c_dd1d)
}

/// Partitions `rows`, splits the first `splits` partitions again, and reads everything back.
pub fn partitioning(
    task: &Task,
    layout: SpillLayout,
    rows: &Arc<[Row]>,
    splits: usize,
    output: &Output,
) -> memweir_spill::Driver<Batch> {
    let (mut driver, rows, output) = (new_driver(task), Arc::clone(rows), output.clone());
    let held = (SCRATCH_BYTES, layout.workspace_bytes() + layout.reader_bytes());
    let make = |context: &_| Stages {
        partitioner: Partitioner::new(context, layout),
        queue: PartitionQueue::new(1),
    };
    add_body(&mut driver, task, held, make, async move |context, stages| {
        for batch in rows.chunks(300) {
            let hashes: Vec<_> = batch.iter().map(|row| hash(&row.0)).collect();
            stages.partitioner.push(&hashes, |row| record(&batch[row])).await?;
            pause().await;
        }
        stages.queue.merge(stages.partitioner.finish()?);
        pause().await;
        while let Some((number, mut partition)) = stages.queue.pop() {
            let (depth, expected_rows) = (partition.depth(), partition.rows());
            let splitter = (number < splits).then(|| Partitioner::spilling(&context, layout, 1));
            if splitter.is_some() {
                // Once it is taken, no revocation can reach it.
                partition.spill(&context)?;
            }
            let mut reader = partition.into_reader(&context, layout.reader_bytes());
            let (mut count, mut last) = (0, None);
            while let Some(block) = reader.next_block().await? {
                let records: Vec<_> = block.records().collect();
                let hashes: Vec<_> = records.iter().map(|record| hash(record.key)).collect();
                for (record, &hash) in records.iter().zip(&hashes) {
                    let of = layout.partitioning(depth).of(hash);
                    assert_eq!(of, number % layout.partitions());
                    let key = Some(<[u8; 8]>::try_from(record.key).unwrap());
                    assert!(std::mem::replace(&mut last, key) < key, "out of order");
                }
                count += records.len() as u64;
                match &splitter {
                    Some(splitter) => splitter.push(&hashes, |row| records[row]).await?,
                    None => output.add(&block),
                }
                if count % 5 == 0 {
                    reader.spill(&context)?;
                }
            }
            assert_eq!(count, expected_rows);
            if let Some(splitter) = splitter {
                stages.queue.append(splitter.finish()?);
            }
        }
        Ok(())
    });
    driver
}

#[track_caller]
pub fn assert_same_rows(output: &Output, rows: &[Row]) {
    let mut found = output.take();
    found.sort();
    assert!(found == rows, "{} rows of {}", found.len(), rows.len());
}

#[test]
fn partitions_keep_every_record_under_random_budgets_and_revocations() {
    let (mut rng, mut spills) = (seeded_rng(), 0);
    for _ in 0..25 {
        let layout = SpillLayout::new(rng.usize(..128 * KIB), rng.usize(1..=8));
        let least_bytes = layout.workspace_bytes() + layout.reader_bytes() + 160 * KIB;
        let rig = Rig::new(least_bytes + rng.usize(..400 * KIB));
        let (count, large_odds) = (rng.usize(..6000), rng.u32(..2) * 200);
        let (task, rows) = (rig.task(), numbered_rows(&mut rng, count, large_odds));
        let (splits, output) = (rng.usize(..=layout.partitions().min(2)), Output::default());
        rig.run_harassed(&task, partitioning(&task, layout, &rows, splits, &output), &mut rng);
        assert_same_rows(&output, &rows);

        let profile = task.profile().operators.remove(0);
        assert_eq!(profile.written_rows, profile.read_rows);
        assert_eq!(profile.spill.written_bytes, profile.spill.read_bytes);
        assert_eq!(profile.recursion_depth, u32::from(splits > 0));
        spills += profile.revocations;
        rig.assert_clean(task);
    }
    assert!(spills > 0);
}

#[test]
fn a_queue_merges_by_number_and_spills_from_the_last() {
    let (rig, rows) = (Rig::new(8 * MIB), numbered_rows(&mut seeded_rng(), 600, 0));
    let task = rig.task();
    let (context, queue) = (OperatorContext::new(&task.stage("queue")), PartitionQueue::new(2));
    let partitions = || task.in_scope(|| rows.chunks(200).map(partition_of).collect::<Vec<_>>());
    let bytes: usize = partitions().iter().map(|partition| partition.resident_bytes()).sum();
    queue.merge(partitions());
    queue.merge(partitions());
    assert_eq!(queue.revocable_bytes(), bytes);

    let freed_bytes = queue.spill_last(&context, 1).unwrap();
    assert_eq!(queue.revocable_bytes(), bytes - freed_bytes / 2);
    let popped = std::iter::from_fn(|| queue.pop());
    let popped: Vec<_> = popped.map(|(at, part)| (at, part.rows(), part.is_spilled())).collect();
    assert_eq!(popped, [(0, 400, false), (1, 400, false), (2, 400, true)]);
    assert_eq!(queue.revocable_bytes(), 0);
    drop((queue, context));
    rig.assert_clean(task);
}

#[test]
fn a_spilled_partition_leaves_nothing_in_the_workspace() {
    let rig = Rig::new(64 * MIB);
    let task = rig.task();
    let context = OperatorContext::new(&task.stage("partition"));
    let partitioner = Partitioner::new(&context, SpillLayout::new(0, 1));
    block_on(partitioner.push(&[0; 1000], |_| Record { key: b"", value: &[0; 4000] })).unwrap();
    block_on(partitioner.spill(&context, usize::MAX)).unwrap();
    block_on(context.drain(0)).unwrap();
    // One open block, and the lists.
    assert!(context.workspace().used_bytes() < 8 * KIB);
}

#[test]
fn without_a_quota_a_refused_spill_loses_nothing() {
    let (rig, rows) = (Rig::new(MIB), numbered_rows(&mut seeded_rng(), 100, 0));
    let context = OperatorContext::new(&rig.task_without_store("query").stage("partition"));
    let mut partition = partition_of(&rows);
    assert!(matches!(partition.spill(&context), Err(Error::SpillDisabled)));
    let blocks = partition.into_resident().unwrap();
    assert!(blocks.iter().flat_map(|block| block.records()).eq(rows.iter().map(record)));
}

#[test]
fn rows_of_fixed_width_lose_their_lengths_and_others_are_kept_too() {
    let (rig, mut rng) = (Rig::new(64 * MIB), seeded_rng());
    let context = OperatorContext::new(&rig.task().stage("partition"));
    let widths = [None, Some(0), Some(3), Some(200), Some(300)];
    for (key, value) in widths.into_iter().flat_map(|key| widths.map(|value| (key, value))) {
        let layout = RowLayout::new(key, value);
        let mut bytes = |width: Option<usize>| vec![rng.u8(..); width.unwrap_or(rng.usize(..200))];
        let mut rows: Vec<_> = (0..100).map(|_| (bytes(key), bytes(value))).collect();
        rows.extend([(vec![1; 5], vec![]), (vec![], vec![2; 5])]);

        let partitioner = Partitioner::spilling(&context, SpillLayout::new(0, 1), 0);
        block_on(partitioner.push_as(layout, &[0; 102], |row| record(&rows[row]))).unwrap();
        let mut reader = partitioner.finish().unwrap().remove(0).into_reader(&context, 0);
        let blocks: Vec<_> =
            std::iter::from_fn(|| block_on(reader.next_block()).unwrap()).collect();
        assert!(blocks.iter().flat_map(|block| block.records()).eq(rows.iter().map(record)));
        assert_eq!(blocks[0].layout(), layout);
        if let Some(row_bytes) = layout.row_bytes() {
            assert_eq!(blocks[0].len(), row_bytes * blocks[0].records().map(|_| 1).sum::<usize>());
        }
    }
}
