//! The merge of a sort's runs, on all drivers.
//!
//! The output driver cuts the runs into ranges of keys, which takes little more than a copy. Any
//! driver then sorts a range, makes its batches, and reads ahead in the runs. Ranges take only memory
//! that is free. Without it, for nested columns and for a row that outgrows a range, the output
//! driver merges alone.

use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir::MemTracker;
use memweir::limits::Reservation;
use memweir::spill::{
    Block, KeyRange, Merger, OperatorContext, Partition, PartitionQueue, Phase, ReadAhead, Record,
    Spillable,
};

use super::queue::{Next, Owner, Queue, Ticket};
use crate::error::Outcome;
use crate::plan::{Operator, Port, Step};
use crate::resources::{Resources, huge_row_bytes};
use crate::rows::{SortCodec, pieces, send_records};

/// A range has this much for each run, if memory allows, so that it is cut in long chunks.
const RANGE_BYTES_PER_RUN: usize = 4 << 10;

/// A range, and the memory in which to sort and decode it.
struct Job {
    range: KeyRange,
    /// How many of its first rows are wanted.
    rows: usize,
    reads: ReadAhead,
    tracker: MemTracker,
    _room: Reservation,
}

/// What the drivers of one merge share.
pub(super) struct Merge {
    codec: Arc<SortCodec>,
    resources: Resources,
    jobs: Arc<Queue<Job, Vec<RecordBatch>>>,
}

impl Merge {
    pub(super) fn new(codec: Arc<SortCodec>, resources: Resources) -> Arc<Self> {
        Arc::new(Self { codec, resources, jobs: Arc::new(Queue::new()) })
    }

    /// The step of the one driver that gives the first `count` rows of `runs`.
    pub(super) fn output(self: Arc<Self>, runs: Arc<PartitionQueue>, count: usize) -> Arc<Step> {
        let layout = self.resources.sequence_layout();
        let minimum_bytes = 2 * self.resources.scratch_bytes();
        Step::new("sort output", minimum_bytes, Merger::workspace_bytes(layout), move |context| {
            let merger = Merger::new(&context, layout).with_shared_reads();
            let state = Arc::new(Runs { queued: Arc::clone(&runs), merger });
            let (merge, runs) = (Arc::clone(&self), Arc::clone(&state));
            let owner = Owner(Arc::clone(&self.jobs));
            Operator::new(&context.clone(), async move |port: Port| {
                merge.send_all(port, &context, &runs, &owner, count).await
            })
            .with_spillable(state)
        })
    }

    /// The step of the other drivers. It holds no memory, because each job brings its own.
    pub(super) fn helper(self: Arc<Self>) -> Arc<Step> {
        Step::new("merge", 0, 0, move |context| {
            let merge = Arc::clone(&self);
            Operator::new(&context.clone(), async move |_: Port| {
                while let Some((ticket, job)) = merge.jobs.next_job(&context).await {
                    context.count_output(job.rows);
                    merge.run(ticket, job, &context)?;
                }
                Ok(())
            })
        })
    }

    async fn send_all(
        &self,
        mut port: Port,
        context: &OperatorContext,
        Runs { queued, merger }: &Runs,
        owner: &Owner<Job, Vec<RecordBatch>>,
        mut wanted: usize,
    ) -> Outcome {
        let (resources, mut total_bytes, mut huge_bytes) = (&self.resources, 0, 0);
        let runs = std::iter::from_fn(|| queued.pop()).map(|(_, run)| run);
        // The list of runs grows with the input, so it must not use up the minimum.
        let tracker = context.side_tracker("merge");
        let measure = |run: &Partition| {
            total_bytes += run.bytes();
            huge_bytes = huge_row_bytes(run, resources.sequence_layout()).max(huge_bytes);
        };
        tracker.in_scope(|| merger.add(runs.inspect(measure)));

        let range_bytes = RANGE_BYTES_PER_RUN * merger.prepare().await?;
        let range_bytes = range_bytes.min(resources.driver_bytes() / 16);
        let range_bytes: usize = 1 << range_bytes.max(resources.batch_bytes()).ilog2();
        // The range, its entries, its batches, and the lists from which each batch is made.
        let decoded_bytes = self.codec.most_decoded_bytes(range_bytes);
        let job_bytes = 2 * range_bytes + decoded_bytes.unwrap_or(0) + resources.batch_bytes();
        let most_jobs = match resources.drivers() {
            _ if decoded_bytes.is_none() => 0,
            1 => 1,
            drivers => 2 * drivers + 2,
        };
        if context.may_spill_early() {
            // Runs in memory make way for the jobs once. Later jobs take only what is free.
            let jobs = (total_bytes / range_bytes).min(wanted.div_ceil(resources.batch_rows()));
            let bytes = job_bytes * most_jobs.min(jobs);
            drop(context.reserve_or_spill_in(&tracker, || bytes).await?);
        }

        loop {
            while wanted > 0
                && owner.outstanding() < most_jobs
                // Nothing revokes a job's result, so it leaves room for the consumer's huge rows.
                && let Some(margin) = tracker.try_reserve_optional(4 * huge_bytes)?
                && let Some(_room) = tracker.try_reserve_optional(job_bytes)?
            {
                drop(margin);
                let block = tracker.in_scope(|| Block::try_with_capacity(range_bytes))?;
                let range = merger.next_range(block).await?;
                let rows = range.rows().min(wanted);
                if rows == 0 {
                    break;
                }
                wanted -= rows;
                let reads = if wanted > 0 { merger.read_ahead() } else { ReadAhead::default() };
                owner.add(Job { range, rows, reads, tracker: tracker.clone(), _room }).await;
            }
            if owner.outstanding() > 0 {
                match owner.next(context).await {
                    Next::Job(ticket, job) => self.run(ticket, job, context)?,
                    Next::Result(batches) => {
                        for batch in batches {
                            port.send(batch).await;
                        }
                    }
                }
            } else if wanted > 0
                && let Some(block) = merger.next_block().await?
            {
                let decode = |records: &[Record<'_>]| self.codec.decode(records);
                let records = block.records().take(wanted).inspect(|_| wanted -= 1);
                send_records(&mut port, context, resources, records, decode).await?;
            } else {
                return Ok(());
            }
        }
    }

    fn run(&self, ticket: Ticket, mut job: Job, context: &OperatorContext) -> Outcome {
        let reads = std::mem::take(&mut job.reads);
        self.jobs.finish(ticket, self.decode(job, context)?);
        // The output does not wait for these, so they come last.
        reads.run();
        Ok(())
    }

    fn decode(&self, job: Job, context: &OperatorContext) -> Outcome<Vec<RecordBatch>> {
        let _entered = job.tracker.enter();
        let mut records = context.timed(Phase::Sort, || job.range.sorted())?.take(job.rows);
        let batch_rows = job.rows.div_ceil(job.rows.div_ceil(self.resources.batch_rows()));
        context.timed(Phase::Recover, || {
            let mut batches = Vec::new();
            while records.len() > 0 {
                let mut chunk = Vec::with_capacity(batch_rows);
                chunk.extend(records.by_ref().take(batch_rows));
                batches.extend(pieces(&self.codec.decode(&chunk)?, &self.resources));
            }
            Ok(batches)
        })
    }
}

/// The merge's revocable state: the runs that are still queued, and those that the merger has.
struct Runs {
    queued: Arc<PartitionQueue>,
    merger: Merger,
}

impl Spillable for Runs {
    fn revocable_bytes(&self) -> usize {
        self.queued.revocable_bytes() + self.merger.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let freed_bytes = self.queued.spill_last(context, bytes)?;
        self.merger.spill(context, bytes.saturating_sub(freed_bytes)).await
    }
}
