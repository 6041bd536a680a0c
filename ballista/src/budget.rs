//! How much of an executor's memory the shuffles of one partition take.

use datafusion::arrow::datatypes::Schema;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;

/// A vcore with less would spend it all on scanning, shuffling and its operators' buffers.
const LEAST_VCORE_BYTES: usize = 48 << 20;

/// About what DataFusion's code takes once it has run.
const CODE_BYTES: usize = 48 << 20;

/// The code and one vcore.
pub(crate) const LEAST_LIMIT_BYTES: usize = CODE_BYTES + LEAST_VCORE_BYTES;

/// A writer's run, its encoded copy and a reader's windows each take up to 1/N of their partition's
/// share of the task's ceiling.
const SHUFFLE_SHARE: usize = 8;

/// The size of a message on the wire, and of a batch that a reader may have to hold for each of many
/// files at once. For a larger buffer, LZ4's decoder would clear 8 MiB.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;

/// Each buffer of a batch is compressed alone, which costs as much as for several KiB more.
const COLUMN_BYTES: usize = 16 << 10;

pub(crate) const MOST_BATCH_BYTES: usize = 4 << 20;

pub(crate) fn most_vcores(capacity_bytes: usize) -> usize {
    (capacity_bytes.saturating_sub(CODE_BYTES) / LEAST_VCORE_BYTES).max(1)
}

/// For one of `partitions` that run at once, in a query's `context`.
pub(crate) fn shuffle_bytes(context: &TaskContext, partitions: usize) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(ceiling_bytes) => ceiling_bytes / SHUFFLE_SHARE / partitions.max(1),
        MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
    }
}

/// The size of a batch in a shuffle file, for a writer with `shuffle_bytes`.
pub(crate) fn batch_bytes(schema: &Schema, shuffle_bytes: usize) -> usize {
    let wide_bytes = (schema.fields().len() * COLUMN_BYTES).min(shuffle_bytes / 8);
    wide_bytes.clamp(CHUNK_BYTES, MOST_BATCH_BYTES)
}
