//! Fits a plan's buffers to the memory that its query can get.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_plan::ExecutionPlanProperties;
use memweir_operators::Resources;

use crate::exec::MemweirExec;
use crate::{Node, spill_file};

/// A partition with less than this would spend it all on scanning and on its buffers.
const LEAST_PARTITION_BYTES: usize = 48 << 20;

/// What is held for DataFusion's own operators on each partition: mostly a scan's row group, its
/// decoded pages and a few batches.
const PARTITION_ALLOWANCE_BYTES: usize = 16 << 20;

pub(crate) fn most_partitions(ceiling_bytes: usize) -> usize {
    (ceiling_bytes / LEAST_PARTITION_BYTES).max(1)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing {
    pub(crate) ceiling_bytes: usize,
    pub(crate) resources: Resources,
    /// How many the plan gives its host.
    pub(crate) partitions: usize,
    /// The minimum of memweir's operators.
    pub(crate) operator_bytes: usize,
    allowance_bytes: usize,
}

impl Sizing {
    /// The operators' buffers shrink until they take at most a third of the ceiling. The rest is for
    /// scans, and for the data that need not be spilled.
    pub(crate) fn choose(
        plan: &Node,
        options: &ConfigOptions,
        ceiling_bytes: usize,
    ) -> Result<Self> {
        let target_partitions = options.execution.target_partitions;
        let partitions = plan.output_partitioning().partition_count();
        let mut planned_bytes = ceiling_bytes;
        loop {
            let resources = Resources::new(target_partitions, planned_bytes)
                .with_batch_rows(options.execution.batch_size.get());
            let operator_bytes = minimum_bytes(plan, resources, false)?;
            if operator_bytes <= ceiling_bytes / 3 || planned_bytes < 1 << 20 {
                let scans = most_leaf_partitions(plan).min(target_partitions);
                let allowance_bytes = (scans * PARTITION_ALLOWANCE_BYTES).min(ceiling_bytes / 4);
                return Ok(Self {
                    ceiling_bytes,
                    resources,
                    partitions,
                    operator_bytes,
                    allowance_bytes,
                });
            }
            planned_bytes /= 2;
        }
    }

    /// What the query waits for before it starts.
    pub(crate) fn minimum_bytes(&self) -> usize {
        self.operator_bytes + self.allowance_bytes + spill_file::WORKSPACE_BYTES
    }
}

/// Each group of memweir's nodes counts in full, as DataFusion may run any of them at the same time.
fn minimum_bytes(node: &Node, resources: Resources, is_in_group: bool) -> Result<usize> {
    let ours = node.downcast_ref::<MemweirExec>();
    let mut bytes = match ours {
        Some(top) if !is_in_group => top.minimum_bytes(resources)?,
        _ => 0,
    };
    for child in node.children() {
        bytes += minimum_bytes(child, resources, ours.is_some())?;
    }
    Ok(bytes)
}

fn most_leaf_partitions(node: &Node) -> usize {
    let children = node.children().into_iter().map(most_leaf_partitions);
    children.max().unwrap_or_else(|| node.output_partitioning().partition_count())
}
