//! Fits a plan's buffers to the memory that its query can get.

use std::ops::RangeInclusive;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_plan::ExecutionPlanProperties;
use memweir::Task;
use memweir_operators::Resources;
use memweir_operators::sizing::ResourceSearch;

use crate::Node;
use crate::storage::SpillFiles;

/// A partition with less than this would spend it all on scanning and on its buffers.
const LEAST_PARTITION_BYTES: usize = 32 << 20;

/// Held for DataFusion's own operators on each partition: mostly a scan's row group, its decoded
/// pages and a few batches.
const SCAN_BYTES: usize = 16 << 20;

/// A query does not start with less, unless it needs less.
const LEAST_MINIMUM_BYTES: usize = SpillFiles::WORKSPACE_BYTES + (1 << 20);

pub(crate) fn most_partitions(ceiling_bytes: usize) -> usize {
    (ceiling_bytes / LEAST_PARTITION_BYTES).max(1)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing {
    /// The most that the query could hold if it ran alone.
    pub(crate) ceiling_bytes: usize,
    pub(crate) resources: Resources,
    /// The plan's output partitions.
    pub(crate) partitions: usize,
    /// The minimum of memweir's operators.
    pub(crate) operator_bytes: usize,
    scan_bytes: usize,
}

impl Sizing {
    /// Halves the operators' buffers until their minimum, which `minimum_of` gives, is at most a third
    /// of the ceiling. The rest is for scans, and for data that need not be spilled.
    pub(crate) fn choose(
        plan: &Node,
        options: &ConfigOptions,
        ceiling_bytes: usize,
        minimum_of: impl Fn(&Node, Resources) -> Result<usize>,
    ) -> Result<Self> {
        let (drivers, batch_rows) =
            (options.execution.target_partitions, options.execution.batch_size.get());
        let search = ResourceSearch {
            drivers,
            may_drop_drivers: false,
            memory_bytes: ceiling_bytes,
            shrink: |bytes| bytes / 2,
            floor_bytes: 256 << 10,
            target_bytes: ceiling_bytes / 3,
        };
        let batched =
            |resources: Resources| resources.with_large_batches().with_batch_rows(batch_rows);
        let (resources, operator_bytes) =
            search.run(|resources| minimum_of(plan, batched(resources)))?;
        let scans = most_leaf_partitions(plan).min(drivers);
        Ok(Self {
            ceiling_bytes,
            resources: batched(resources),
            partitions: plan.output_partitioning().partition_count(),
            operator_bytes,
            scan_bytes: (scans * SCAN_BYTES).min(ceiling_bytes / 4),
        })
    }

    /// What the query needs if all that may run at once does.
    pub(crate) fn minimum_bytes(&self) -> usize {
        self.operator_bytes + self.scan_bytes + SpillFiles::WORKSPACE_BYTES
    }

    /// The task's minimum, for which the query queues. A plan whose fragments add up to more than
    /// the ceiling may still run, since they seldom all hold their minimums together.
    pub(crate) fn task_minimum(&self) -> RangeInclusive<usize> {
        let least_bytes = self.minimum_bytes().min(LEAST_MINIMUM_BYTES);
        least_bytes..=self.minimum_bytes().min(self.most_of_ceiling()).max(least_bytes)
    }

    /// Sizes the buffers again with `choose`, if idle queries and kept batches leave `task` much
    /// less than its ceiling.
    pub(crate) fn fit_to(
        self,
        task: &Task,
        choose: impl FnOnce(usize) -> Result<Self>,
    ) -> Result<Self> {
        let room_bytes = match task.minimum_bytes() {
            cut if cut < *self.task_minimum().end() => task.room_bytes().min(2 * cut),
            _ => task.room_bytes(),
        };
        if room_bytes >= self.most_of_ceiling() {
            return Ok(self);
        }
        Ok(Self { ceiling_bytes: self.ceiling_bytes, ..choose(room_bytes)? })
    }

    fn most_of_ceiling(&self) -> usize {
        self.ceiling_bytes / 4 * 3
    }
}

fn most_leaf_partitions(node: &Node) -> usize {
    let children = node.children().into_iter().map(most_leaf_partitions);
    children.max().unwrap_or_else(|| node.output_partitioning().partition_count())
}
