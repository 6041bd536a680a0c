//! Which of a join's inputs may be built beside the pipeline before it.
//!
//! A scan of a small table is mostly waiting, and has too few row groups for all drivers.

use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use memweir_operators::Resources;

use super::reads_dynamic_filter;
use crate::Node;

/// With less, two pipelines at once would shrink the buffers of all.
const LEAST_MEMORY_BYTES: usize = 768 << 20;

/// The files take at most 1/N of the plan's memory, and at most so many bytes.
const STORED_SHARE: usize = 128;
const MOST_STORED_BYTES: usize = 32 << 20;

/// A scan holds what it has fetched, its pages once they are decompressed, and a few batches.
const SCAN_RATIO: usize = 4;

/// About what scanning `input` takes, if it may start early.
pub(super) fn scan_bytes(input: &Node, resources: Resources) -> Option<usize> {
    let memory_bytes = Some(resources.memory_bytes()).filter(|&it| it >= LEAST_MEMORY_BYTES)?;
    let most_bytes = MOST_STORED_BYTES.min(memory_bytes / STORED_SHARE);
    stored_bytes(input).filter(|&bytes| bytes <= most_bytes).map(|bytes| SCAN_RATIO * bytes)
}

/// The size of the files that `node` reads, unless it keeps state or waits for a dynamic filter.
fn stored_bytes(node: &Node) -> Option<usize> {
    if reads_dynamic_filter(node).ok()? {
        return None;
    }
    if let Some(scan) = node.downcast_ref::<DataSourceExec>() {
        let config = scan.data_source().downcast_ref::<FileScanConfig>()?;
        let files = config.file_groups.iter().flat_map(|group| group.iter());
        return Some(files.map(|file| file.effective_size() as usize).sum());
    }
    let is_stateless =
        node.is::<FilterExec>() || node.is::<ProjectionExec>() || node.is::<RepartitionExec>();
    stored_bytes(node.children().first().filter(|_| is_stateless)?)
}
