//! How much memory a write gets, and how its open files share that.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::config::ConfigNonZeroUsize;
use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::execution::TaskContext;
use memweir::limits::Reservation;
use memweir_operators::batches::live_bytes;

use crate::batches::Scope;
use crate::error::to_datafusion;

const MOST_WRITE_BYTES: usize = 2 << 30;

/// A further file is opened only if each has this many times the least.
const COMFORT: usize = 4;

/// A writer copies a value to its statistics, its page, the compressed page and the upload.
const ROW_COPIES: usize = 6;

/// S3 refuses smaller parts.
const LEAST_REMOTE_PART_BYTES: usize = 5 << 20;

/// `object_store` uploads eight parts at once, and fills one more.
const PARTS: usize = 9;

/// What a format asks for.
pub(super) struct Needs {
    /// It can use 1/N of the ceiling.
    pub(super) share: usize,
    /// The least that the buffers of one file work in.
    pub(super) least_bytes: usize,
    /// What a compressor for the whole file takes once its input is large.
    pub(super) compressor_bytes: usize,
}

pub(super) struct Budget {
    /// How many files are open at once.
    files: usize,
    pub(super) file_bytes: usize,
    part_bytes: usize,
    scope: Scope,
    _reservation: Option<Reservation>,
}

impl Budget {
    /// With `is_small`, the input is known to fill no buffer.
    pub(super) async fn reserve(
        config: &FileSinkConfig,
        needs: Needs,
        context: &TaskContext,
        is_small: bool,
    ) -> Result<Self> {
        let (scope, options) = (Scope::of(context), &context.session_config().options().execution);
        let is_local = config.object_store_url.as_str().starts_with("file:");
        let least_part_bytes = if is_local { 64 << 10 } else { LEAST_REMOTE_PART_BYTES };
        let least_part_bytes = least_part_bytes.min(options.objectstore_writer_buffer_size);
        // What each file takes however little memory there is.
        let fixed_bytes = PARTS * least_part_bytes + needs.compressor_bytes;

        let share_bytes = (scope.ceiling_bytes / needs.share).min(MOST_WRITE_BYTES);
        let (full_bytes, least_bytes) =
            (share_bytes + fixed_bytes, share_bytes.min(needs.least_bytes));
        let (wanted_bytes, least_bytes) = match is_small {
            true => (share_bytes.min(3 * least_bytes), least_bytes),
            false => (full_bytes, least_bytes + fixed_bytes),
        };
        let reservation = reserve_up_to(&scope, wanted_bytes, least_bytes).await?;
        let granted_bytes = reservation.as_ref().map(Reservation::bytes);
        let bytes = granted_bytes.filter(|&bytes| bytes < wanted_bytes).unwrap_or(full_bytes);

        let is_one_file = !config.table_partition_cols.is_empty()
            || (config.table_paths.first())
                .is_some_and(|path| config.file_output_mode.single_file_output(path));
        let most_files = if is_one_file { 1 } else { options.minimum_parallel_output_files.get() };
        let files = (bytes / (COMFORT * needs.least_bytes + fixed_bytes)).clamp(1, most_files);
        let file_bytes = (bytes / files).saturating_sub(fixed_bytes).max(needs.least_bytes / 2);
        let part_bytes = least_part_bytes + file_bytes / 8 / PARTS;
        Ok(Self {
            files,
            file_bytes,
            part_bytes: part_bytes.min(options.objectstore_writer_buffer_size),
            scope,
            _reservation: reservation,
        })
    }

    /// About a dozen batches of a file can be on their way, some of them as longer text.
    pub(super) fn batch_bytes(&self) -> usize {
        self.file_bytes / 64
    }

    /// Reserves for the copies of a row that is too long for the budget to cover them.
    pub(super) async fn reserve_for(&self, batch: &RecordBatch) -> Result<Option<Reservation>> {
        let bytes = if batch.num_rows() == 1 { live_bytes(batch.columns()) } else { 0 };
        match (ROW_COPIES * bytes).checked_sub(self.file_bytes / 2) {
            Some(more_bytes) => self.scope.reserve(more_bytes).await,
            None => Ok(None),
        }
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
