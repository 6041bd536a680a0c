//! Sizes the batches of file scans by bytes, and reserves for each before it is decoded.
//!
//! A scan stays DataFusion's, with its pruning and its filters. Only its `FileSource` is wrapped.
//! DataFusion fixes the batch size when it opens a file, so the wrapper watches what it reads. If a
//! batch would be too large, the wrapper stops the read and opens the rest with another size.
//! Arrow IPC has no batch size, and gets a reader of its own.

mod budget;
mod ipc;
mod json_array;
mod opaque;
#[cfg(feature = "parquet")]
mod parquet;
mod ranges;
mod source;
mod text;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use source::SizedSource;

use crate::Node;

pub(crate) fn bound(plan: Node, options: &ConfigOptions, ceiling_bytes: usize) -> Result<Node> {
    let bounded = plan.transform_up(|node| {
        if let Some(scan) = node.downcast_ref::<DataSourceExec>()
            && let Some(files) = scan.data_source().downcast_ref::<FileScanConfig>()
            && !files.file_source.is::<SizedSource>()
        {
            let mut files = files.clone();
            ranges::divide(&mut files, options);
            files.file_source = Arc::new(SizedSource::new(&files, ceiling_bytes));
            let sized = scan.clone().with_data_source(Arc::new(files));
            return Ok(Transformed::yes(Arc::new(sized) as Node));
        }
        Ok(Transformed::no(node))
    });
    Ok(bounded?.data)
}
