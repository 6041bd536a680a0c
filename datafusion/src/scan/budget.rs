//! What one partition of a scan may take at a time, and what it needs to open a file.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileSource, FileStream, FileStreamBuilder,
};
use datafusion::execution::TryEmitter;
use datafusion::object_store::ObjectStore;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use memweir::MemTracker;
use memweir::limits::Reservation;

use crate::error::to_datafusion;

/// A partition fetches up to 1/N of its share of the ceiling at once.
const FETCH_SHARE: usize = 8;
const LEAST_FETCH_BYTES: usize = 256 << 10;

/// A batch takes up to 1/N of that.
const BATCH_SHARE: usize = 4;
const MOST_BATCH_BYTES: usize = 16 << 20;

pub(super) type Emitter = TryEmitter<RecordBatch, DataFusionError>;

/// These are targets. A row or a page that is larger is reserved for at its own size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub(super) fetch_bytes: usize,
}

impl Budget {
    pub(super) fn new(ceiling_bytes: usize, partitions: usize) -> Self {
        Self {
            fetch_bytes: (ceiling_bytes / FETCH_SHARE / partitions.max(2)).max(LEAST_FETCH_BYTES),
        }
    }

    pub(super) fn batch_bytes(self) -> usize {
        (self.fetch_bytes / BATCH_SHARE).min(MOST_BATCH_BYTES)
    }
}

/// Reserves in the scan's tracker. It has none if a host executes it outside any query.
pub(super) async fn reserve(bytes: usize) -> Result<Option<Reservation>> {
    let Some(tracker) = MemTracker::current() else { return Ok(None) };
    tracker.reserve(bytes).await.map(Some).map_err(to_datafusion)
}

/// One partition of a scan.
pub(super) struct Partition {
    pub(super) number: usize,
    /// The scan's settings, with the host's own source and without files.
    pub(super) config: FileScanConfig,
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) budget: Budget,
    /// The session's batch size.
    pub(super) batch_rows: usize,
}

impl Partition {
    /// DataFusion's own stream of one file.
    pub(super) fn open(
        &self,
        source: &dyn FileSource,
        store: Arc<dyn ObjectStore>,
        file: PartitionedFile,
        batch_rows: usize,
    ) -> Result<FileStream> {
        let mut config = self.config.clone();
        config.file_groups = vec![FileGroup::new(vec![file])];
        let files =
            source.with_batch_size(batch_rows).create_morselizer(store, &config, self.number)?;
        // The stream around this one counts the files and rows.
        let uncounted = ExecutionPlanMetricsSet::new();
        let stream = FileStreamBuilder::new(&config).with_partition(0).with_morselizer(files);
        stream.with_metrics(&uncounted).build()
    }
}
