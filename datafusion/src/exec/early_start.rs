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
    if resources.drivers() == 1 || resources.memory_bytes() < LEAST_MEMORY_BYTES {
        return None;
    }
    let most_bytes = MOST_STORED_BYTES.min(resources.memory_bytes() / STORED_SHARE);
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::datatypes::Schema;
    use datafusion::datasource::listing::PartitionedFile;
    use datafusion::datasource::physical_plan::{CsvSource, FileScanConfigBuilder};
    use datafusion::execution::object_store::ObjectStoreUrl;

    use super::*;

    /// What is set aside for two files of `file_mib` each, in MiB.
    fn scan_mib(file_mib: u64, memory_mib: usize, drivers: usize) -> Option<usize> {
        let source = Arc::new(CsvSource::new(Arc::new(Schema::empty())));
        let [first, second] = ["a", "b"].map(|name| PartitionedFile::new(name, file_mib << 20));
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source);
        let config = config.with_file(first).with_file(second).build();
        let scan: Node = DataSourceExec::from_data_source(config);
        scan_bytes(&scan, Resources::new(drivers, memory_mib << 20)).map(|bytes| bytes >> 20)
    }

    #[test]
    fn only_files_that_are_small_beside_the_plans_memory_start_early() {
        assert_eq!([4, 5].map(|file_mib| scan_mib(file_mib, 1024, 2)), [Some(32), None]);
        assert_eq!([16, 17].map(|file_mib| scan_mib(file_mib, 65_536, 2)), [Some(128), None]);
        assert_eq!([scan_mib(1, 512, 2), scan_mib(1, 1024, 1)], [None, None]);
    }
}
