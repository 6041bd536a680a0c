//! How much tasks have spilled, as told by the layer that does the I/O.
//!
//! The counts guard nothing, so they are plain atomics that loom need not model.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A spill is over in milliseconds, so a task shows as spilling for this long after a write.
const SHOWN_AS_SPILLING: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct SpillTotals {
    written_bytes: AtomicU64,
    read_bytes: AtomicU64,
}

impl SpillTotals {
    pub(crate) fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    pub(crate) fn read_bytes(&self) -> u64 {
        self.read_bytes.load(Relaxed)
    }
}

/// Reports one task's spill I/O to snapshots, the history and its audit event.
///
/// memweir's spill storage does this itself. A host needs it only for spill files of its own. It
/// does not keep the task from ending.
#[derive(Clone, Debug)]
pub struct SpillCounter(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    task: SpillTotals,
    runtime: Arc<SpillTotals>,
    created_at: Instant,
    /// Counted from `created_at`.
    spilling_until_millis: AtomicU64,
}

impl SpillCounter {
    pub(crate) fn new(runtime: Arc<SpillTotals>) -> Self {
        let (task, spilling_until_millis) = Default::default();
        Self(Arc::new(Inner { task, runtime, created_at: Instant::now(), spilling_until_millis }))
    }

    /// Counts bytes that the task has written to disk and read back.
    pub fn add(&self, written_bytes: u64, read_bytes: u64) {
        for totals in [&self.0.task, &self.0.runtime] {
            totals.written_bytes.fetch_add(written_bytes, Relaxed);
            totals.read_bytes.fetch_add(read_bytes, Relaxed);
        }
        if written_bytes > 0 {
            let until = self.0.created_at.elapsed() + SHOWN_AS_SPILLING;
            self.0.spilling_until_millis.store(until.as_millis() as u64, Relaxed);
        }
    }

    pub(crate) fn totals(&self) -> &SpillTotals {
        &self.0.task
    }

    pub(crate) fn wrote_lately(&self, now: Instant) -> bool {
        let until = Duration::from_millis(self.0.spilling_until_millis.load(Relaxed));
        now.saturating_duration_since(self.0.created_at) < until
    }
}
