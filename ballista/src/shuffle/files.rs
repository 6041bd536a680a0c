//! Where a task's shuffle files go, and what it reports of them.

use std::sync::Arc;

use ballista_core::JobId;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;

/// A file's id is its task's, plus its run's number in the bits from here up.
pub(super) const RUN_SHIFT: u32 = 32;

/// The task that wrote `file`.
pub(crate) fn writer_of(file: &PartitionLocation) -> Option<u64> {
    file.file_id.map(|id| id % (1 << RUN_SHIFT))
}

/// Which files a task writes.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub(crate) job: JobId,
    pub(crate) stage: usize,
    pub(crate) task: usize,
    /// The stage's number for each of the task's output partitions.
    pub(crate) partitions: Vec<usize>,
    pub(crate) work_dir: String,
}

/// What a task reports to the scheduler.
#[derive(Debug, Default)]
pub(crate) struct Written {
    pub(crate) files: Vec<ShuffleWritePartition>,
    /// For each column, or empty.
    pub(crate) null_counts: Vec<u64>,
    pub(crate) metrics: MetricsSet,
}

impl Written {
    pub(super) fn add_metrics(&mut self, writer: &dyn ExecutionPlan) {
        let more = writer.metrics().unwrap_or_default();
        more.iter().for_each(|metric| self.metrics.push(Arc::clone(metric)));
        self.metrics = self.metrics.aggregate_by_name();
    }
}
