//! Streams a partition's shuffle files, where Ballista's reader would hold each remote one whole.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use ballista_core::config::BALLISTA_ADAPTIVE_PLANNER_ENABLED;
use ballista_core::error::BallistaError;
use ballista_core::execution_plans::sort_shuffle::{get_index_path, stream_sort_shuffle_partition};
use ballista_core::execution_plans::stats_for_partitions;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::{TaskContext, async_try_stream};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use memweir::untracked;
use memweir_operators::batches::Coalescer;

use super::Peers;
use crate::budget::{CHUNK_BYTES, MOST_BATCH_BYTES, shuffle_bytes};
use crate::streams::{Batches, own_tracker, refused};

/// The next files are requested while one is read, which hides the round trips.
const MOST_OPEN_FILES: usize = 4;

/// From HTTP/2's default window to what fills 25 Gb/s with a round trip of over a millisecond.
const WINDOW_BYTES: (usize, usize) = (64 << 10, 4 << 20);

type Opening = BoxFuture<'static, Result<Batches, BallistaError>>;

#[derive(Clone)]
pub(crate) struct Reader {
    pub(crate) peers: Arc<Peers>,
    pub(crate) executor_id: String,
    pub(crate) work_dir: String,
    /// The scheduler may have joined partitions, down to one.
    pub(crate) is_coalescing: bool,
    /// The adaptive planner cannot run a finished stage again.
    pub(crate) is_adaptive: bool,
}

impl Reader {
    /// The rows of all `files`, each file's in its own order. `partitions` are read at once.
    pub(crate) fn read(
        self,
        mut files: Vec<PartitionLocation>,
        partitions: usize,
        context: Arc<TaskContext>,
    ) -> Batches {
        // Otherwise all readers would turn to the same executor at the same time.
        let first = RandomState::new().hash_one(()) as usize % files.len().max(1);
        files.rotate_left(first);
        let budget_bytes = shuffle_bytes(&context, partitions);
        let most_open = (budget_bytes / (4 * CHUNK_BYTES)).clamp(1, MOST_OPEN_FILES);
        let window_bytes = (budget_bytes / most_open / 2).clamp(WINDOW_BYTES.0, WINDOW_BYTES.1);
        // Each size takes its own connection.
        let window_bytes = 1 << window_bytes.ilog2();
        let batch_bytes = (budget_bytes / 8).min(MOST_BATCH_BYTES);
        let mut coalescer = Coalescer::new(context.session_config().batch_size(), batch_bytes);

        let batches = async_try_stream(move |mut emitter| async move {
            let is_remote = |file: &_| !self.is_local(file, &context);
            let remote_count = files.iter().filter(|file| is_remote(file)).take(most_open).count();
            // The connections' own tasks allocate these, outside any query.
            let network = own_tracker()?.tracker("network");
            let network_bytes = remote_count * (window_bytes + 2 * CHUNK_BYTES);
            let _room = network.reserve(network_bytes).await.map_err(refused)?;

            let mut unopened = files.iter().map(|file| match is_remote(file) {
                true => self.open_remote(file.clone(), window_bytes as u32, Arc::clone(&context)),
                false => self.open_local(file.clone()),
            });
            let mut open = VecDeque::new();
            for file in &files {
                open.extend(unopened.by_ref().take(most_open - open.len()));
                let Some(opening) = open.pop_front() else { break };
                let mut batches = opening.await.map_err(|error| self.lost(file, error))?;
                let mut rows = 0;
                while let Some(batch) =
                    batches.try_next().await.map_err(|it| self.lost(file, it))?
                {
                    rows += batch.num_rows();
                    for batch in coalescer.push(batch)? {
                        emitter.emit(batch).await;
                    }
                }
                self.check_complete(file, rows)?;
            }
            if let Some(rest) = coalescer.flush()? {
                emitter.emit(rest).await;
            }
            Ok(())
        });
        batches.boxed()
    }

    /// A file that is cut off between two batches decodes without an error.
    fn check_complete(&self, file: &PartitionLocation, rows: usize) -> Result<()> {
        match stats_for_partitions(0, [file.partition_stats].into_iter()).num_rows.get_value() {
            Some(&written) if written != rows => {
                Err(self.lost(file, format!("it gave {rows} rows, and {written} were written")))
            }
            _ => Ok(()),
        }
    }

    /// The error that makes the scheduler run the file's stage again. Where that would hang the job, it
    /// is one that ends it.
    fn lost(&self, file: &PartitionLocation, cause: impl Display) -> DataFusionError {
        let (executor, stage) = (file.executor_meta.id.clone(), file.partition_id.stage_id);
        if self.is_adaptive {
            return exec_datafusion_err!(
                "a shuffle file of stage {stage} is lost on executor {executor}: {cause}; submit the \
                 job again, or turn `{BALLISTA_ADAPTIVE_PLANNER_ENABLED}` off so that Ballista can \
                 run lost stages again"
            );
        }
        let partition = file.partition_id.partition_id;
        BallistaError::FetchFailed(executor, stage, partition, cause.to_string()).into_datafusion()
    }

    /// An earlier attempt of the stage may have left a file of the same name here.
    fn is_local(&self, file: &PartitionLocation, context: &TaskContext) -> bool {
        !context.session_config().ballista_shuffle_reader_force_remote_read()
            && file.executor_meta.id == self.executor_id
    }

    fn open_local(&self, file: PartitionLocation) -> Opening {
        let path = file.path(&self.work_dir);
        async move { open_file(&path?, &file) }.boxed()
    }

    /// The request is sent at once.
    fn open_remote(
        &self,
        file: PartitionLocation,
        window_bytes: u32,
        context: Arc<TaskContext>,
    ) -> Opening {
        let peers = Arc::clone(&self.peers);
        let open = async move { peers.open(&file, window_bytes, context.session_config()).await };
        // A new connection outlives the task.
        let opening = untracked(|| SpawnedTask::spawn(open));
        async { Ok(opening.await??.boxed()) }.boxed()
    }
}

fn open_file(path: &Path, file: &PartitionLocation) -> Result<Batches, BallistaError> {
    if file.is_sort_shuffle {
        let partition = file.partition_id.partition_id;
        return Ok(stream_sort_shuffle_partition(path, &get_index_path(path), partition)?.boxed());
    }
    let batches = StreamReader::try_new_buffered(File::open(path)?, None)?;
    Ok(stream::iter(batches).err_into().boxed())
}
