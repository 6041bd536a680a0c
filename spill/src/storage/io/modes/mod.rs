//! The I/O modes, one file each, and the choice between them.
//!
//! A mode is a thread body that asks [`Queue::next`] for requests and drives a `Transfer` for them.
//! To add one, give it a file here, a variant of [`IoMode`], a case in [`IoMode::preferred`] and an
//! arm in [`Pool::start`]. Its system calls go in `os`.

mod threads;
mod uring;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::queue::Queue;
use crate::storage::disk::{Cleaner, Device};
use crate::storage::faults::SpillFaults;
use crate::storage::{IoChoice, SpillError};

const THREAD_NAME: &str = "memweir-io";

/// How a store does the I/O that the page cache does not serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IoMode {
    /// Direct I/O through io_uring, on one thread.
    IoUring,
    /// Blocking positioned I/O on a few threads, direct where the file system allows it.
    Threads,
}

impl IoMode {
    /// The mode to try first, for files that do or do not take direct I/O.
    pub(crate) fn preferred(choice: IoChoice, is_direct: bool) -> Self {
        if choice != IoChoice::Threads && is_direct { Self::IoUring } else { Self::Threads }
    }
}

impl fmt::Display for IoMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The threads for one disk, and their queue. Dropping it ends them.
pub(crate) struct Pool {
    pub queue: Arc<Queue>,
    pub mode: IoMode,
    pub device: Arc<Device>,
}

impl Pool {
    /// Starts `mode`, or [`IoMode::Threads`] if the system refuses that one.
    pub fn start(
        mode: IoMode,
        cleaner: &Cleaner,
        faults: &SpillFaults,
    ) -> Result<Self, SpillError> {
        let queue = Arc::new(Queue::new(faults.clone()));
        let pace = Arc::clone(&queue.pace);
        let device =
            Arc::new(Device { pace, stalls: Default::default(), cleaner: cleaner.clone() });
        // Made first, so that a thread that fails to start ends those before it.
        let pool = Self { queue, mode, device };
        let is_available = match mode {
            IoMode::IoUring => uring::start(&pool.queue)?,
            IoMode::Threads => threads::start(&pool.queue).map(|()| true)?,
        };
        if is_available { Ok(pool) } else { Self::start(IoMode::Threads, cleaner, faults) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.queue.close();
    }
}
