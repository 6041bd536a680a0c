//! Divides the byte ranges of a Parquet scan, so that its partitions end together.
//!
//! DataFusion gives each partition an equal range of a file. Pruning tends to leave neighbouring row
//! groups, such as those of one year, and so all of the work to one partition. Partitions take their
//! next range from a common queue, so shorter ranges even that out.

use datafusion::common::config::ConfigOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};

/// More cost as much as they gain, since each range is opened and pruned by itself.
const RANGES_PER_PARTITION: u64 = 4;

pub(super) fn divide(scan: &mut FileScanConfig, options: &ConfigOptions) {
    let shares_work = options.execution.enable_file_stream_work_stealing
        && scan.file_groups.len() > 1
        && !scan.preserve_order
        && scan.output_ordering.is_empty();
    if !shares_work || scan.file_source.file_type() != "parquet" {
        return;
    }
    let least_bytes = (options.optimizer.repartition_file_min_size as u64).saturating_mul(2);
    for group in &mut scan.file_groups {
        let group_bytes: u64 = group.iter().map(PartitionedFile::effective_size).sum();
        let range_bytes = group_bytes.div_ceil(RANGES_PER_PARTITION).max(least_bytes).max(1);
        let divided = FileGroup::new(group.iter().flat_map(|it| ranges(it, range_bytes)).collect());
        *group = match group.file_statistics(None) {
            Some(statistics) => divided.with_statistics(statistics.clone().into()),
            None => divided,
        };
    }
}

/// A file that DataFusion has left whole stays so.
fn ranges(file: &PartitionedFile, most_bytes: u64) -> Vec<PartitionedFile> {
    let (start, end) = file.range();
    if file.range.is_none() || end.saturating_sub(start) <= most_bytes {
        return vec![file.clone()];
    }
    let bytes = (end - start).div_ceil((end - start).div_ceil(most_bytes));
    let range = |from: u64| file.clone().with_range(from as i64, end.min(from + bytes) as i64);
    (start..end).step_by(bytes as usize).map(range).collect()
}
