//! How much memory a write gets, and how its open files share that.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::config::ConfigNonZeroUsize;
use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::execution::TaskContext;
use memweir::limits::Reservation;

use crate::batches::Scope;
use crate::error::to_datafusion;

/// A write asks for 1/N of the ceiling.
const WRITE_SHARE: usize = 4;
const MOST_WRITE_BYTES: usize = 2 << 30;

/// The least that a file works in, and what each of its columns adds.
const LEAST_FILE_BYTES: usize = 2 << 20;
const LEAST_COLUMN_BYTES: usize = 32 << 10;

/// A further file is opened only if each has this many times the least.
const COMFORT: usize = 6;

/// S3 refuses smaller parts.
const LEAST_REMOTE_PART_BYTES: usize = 5 << 20;

/// `object_store` uploads eight parts at once, and fills one more.
const PARTS: usize = 9;

pub(super) struct Budget {
    /// How many files are open at once.
    files: usize,
    pub(super) file_bytes: usize,
    /// A nested column counts once for each of its leaves.
    pub(super) columns: usize,
    part_bytes: usize,
    _reservation: Option<Reservation>,
}

impl Budget {
    /// With `is_small`, the input is known to fill no buffer.
    pub(super) async fn reserve(
        config: &FileSinkConfig,
        context: &TaskContext,
        is_small: bool,
    ) -> Result<Self> {
        let (scope, options) = (Scope::of(context), &context.session_config().options().execution);
        let columns = config.output_schema.fields().iter().map(|field| leaves(field.data_type()));
        let columns = columns.sum::<usize>().max(1);
        let least_bytes = LEAST_FILE_BYTES + columns * LEAST_COLUMN_BYTES;
        let full_bytes = (scope.ceiling_bytes / WRITE_SHARE).min(MOST_WRITE_BYTES);
        let wanted_bytes = if is_small { full_bytes.min(3 * least_bytes) } else { full_bytes };
        let reservation = reserve_up_to(&scope, wanted_bytes, least_bytes).await?;
        let granted_bytes = reservation.as_ref().map(Reservation::bytes);
        let bytes = granted_bytes.filter(|&bytes| bytes < wanted_bytes).unwrap_or(full_bytes);

        let is_local = config.object_store_url.as_str().starts_with("file:");
        let least_part_bytes = if is_local { 64 << 10 } else { LEAST_REMOTE_PART_BYTES };
        let is_one_file = !config.table_partition_cols.is_empty()
            || (config.table_paths.first())
                .is_some_and(|path| config.file_output_mode.single_file_output(path));
        let most_files = if is_one_file { 1 } else { options.minimum_parallel_output_files.get() };
        let files =
            (bytes / (COMFORT * least_bytes + PARTS * least_part_bytes)).clamp(1, most_files);
        let part_bytes = (bytes / files / 4 / PARTS).max(least_part_bytes);
        Ok(Self {
            files,
            file_bytes: bytes / files,
            columns,
            part_bytes: part_bytes.min(options.objectstore_writer_buffer_size),
            _reservation: reservation,
        })
    }

    /// About a dozen batches of a file can be on their way, some of them as longer text.
    pub(super) fn batch_bytes(&self) -> usize {
        self.file_bytes / 64
    }

    /// `context` with this budget's files and buffers.
    pub(super) fn context(&self, context: &TaskContext) -> Result<Arc<TaskContext>> {
        let mut config = context.session_config().clone();
        let execution = &mut config.options_mut().execution;
        execution.minimum_parallel_output_files = ConfigNonZeroUsize::try_new(self.files)?;
        execution.objectstore_writer_buffer_size = self.part_bytes;
        // Writers call no functions.
        let (scalar, higher_order, aggregate, window) = Default::default();
        let (task, session) = (context.task_id(), context.session_id());
        let runtime = context.runtime_env();
        let context = TaskContext::new(
            task,
            session,
            config,
            scalar,
            higher_order,
            aggregate,
            window,
            runtime,
        );
        Ok(Arc::new(context))
    }
}

/// Halves `bytes` until others can spare it, and waits only for the least.
async fn reserve_up_to(
    scope: &Scope,
    mut bytes: usize,
    least_bytes: usize,
) -> Result<Option<Reservation>> {
    while let Some(tracker) = scope.tracker.as_ref().filter(|_| bytes > least_bytes) {
        match tracker.reserve_optional(bytes).await.map_err(to_datafusion)? {
            None => bytes = least_bytes.max(bytes / 2),
            granted => return Ok(granted),
        }
    }
    scope.reserve(bytes).await
}

fn leaves(data_type: &DataType) -> usize {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
            leaves(item.data_type())
        }
        FixedSizeList(item, _) | Map(item, _) => leaves(item.data_type()),
        Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        _ => 1,
    }
}
