//! Who holds what, at one moment.

mod display;
mod read;
mod resident;

use std::cmp::Reverse;
use std::time::Duration;

pub(crate) use read::read;
pub use resident::ResidentParts;
use serde::Serialize;

use crate::os::TotalSource;
use crate::task::{TaskKind, TaskState};
use crate::text::seconds;

/// The memory of one runtime. It displays as a table, and serialises.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The process limit, or the budget.
    pub limit_bytes: usize,
    /// Live bytes of all tasks, leftovers included.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Reserved by tasks and not allocated yet.
    pub reserved_bytes: usize,
    /// The part of `used_bytes` that tasks could spill.
    pub revocable_bytes: usize,
    /// What could be given back at once: registered caches and the allocator's free blocks.
    pub cached_bytes: usize,
    /// Bytes that all tasks, ended ones too, have written to disk.
    pub spill_written_bytes: u64,
    /// Bytes that they have read from disk.
    pub spill_read_bytes: u64,
    /// `None` for a runtime with a budget.
    pub process: Option<ProcessSnapshot>,
    /// One entry for each [`TaskKind`].
    pub totals: Vec<KindTotal>,
    /// The workload groups.
    pub groups: Vec<GroupSnapshot>,
    /// Queued and running tasks, oldest first.
    pub tasks: Vec<TaskSnapshot>,
    /// Ended tasks that still own bytes, largest first.
    pub leftovers: Vec<Leftover>,
}

/// The process as the kernel sees it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProcessSnapshot {
    /// Resident memory, without mapped data files.
    pub resident_bytes: usize,
    /// The most that `resident_bytes` has been in any of the runtime's samples.
    pub peak_resident_bytes: usize,
    /// A Minor GC starts above this.
    pub soft_limit_bytes: usize,
    /// Allocated outside any task.
    pub unowned_bytes: usize,
    /// Free chunks that are kept for reuse.
    pub chunk_cache_bytes: usize,
    /// The most that `chunk_cache_bytes` has been.
    pub peak_chunk_cache_bytes: usize,
    /// What `resident_bytes` is made of.
    pub resident_parts: ResidentParts,
    /// The tightest cgroup limit, else RAM.
    pub total_bytes: usize,
    /// Which of them it is.
    pub total_source: TotalSource,
}

/// The queued and running tasks of one kind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KindTotal {
    /// The kind.
    pub kind: TaskKind,
    /// How many there are.
    pub tasks: usize,
    /// How many of them are [`TaskState::Queued`].
    pub queued_tasks: usize,
    /// How many are [`TaskState::Paused`].
    pub paused_tasks: usize,
    /// How many are [`TaskState::Spilling`].
    pub spilling_tasks: usize,
    /// How many are [`TaskState::Cancelled`].
    pub cancelled_tasks: usize,
    /// Their live bytes.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been seen to be. The collector samples it, and it is
    /// never under the peak of any one task.
    pub peak_bytes: usize,
}

/// One workload group.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupSnapshot {
    /// Its name.
    pub name: String,
    /// Its limit.
    pub limit_bytes: usize,
    /// Live bytes of its tasks.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Slots that its running tasks take.
    pub running_slots: usize,
    /// The most slots that may run at once.
    pub max_concurrency: Option<usize>,
    /// Its tasks that wait to start.
    pub queued_tasks: usize,
}

/// One queued or running task.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// See [`Task::id`](crate::Task::id).
    pub id: u64,
    /// Its label.
    pub label: String,
    /// Its kind.
    pub kind: TaskKind,
    /// What it is doing about memory.
    pub state: TaskState,
    /// The name of its group.
    pub group: Option<String>,
    /// Its own limit.
    pub limit_bytes: Option<usize>,
    /// Its live bytes.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Reserved by it and not allocated yet.
    pub reserved_bytes: usize,
    /// The part of `used_bytes` that it could spill.
    pub revocable_bytes: usize,
    /// Bytes that it has written to disk.
    pub spill_written_bytes: u64,
    /// Bytes that it has read from disk.
    pub spill_read_bytes: u64,
    /// The time since it was submitted. It serialises as seconds.
    #[serde(serialize_with = "seconds")]
    pub elapsed_time: Duration,
    /// How long its reservations have waited, added up, with its time in the queue.
    #[serde(serialize_with = "seconds")]
    pub paused_time: Duration,
    /// Its outermost trackers, oldest first.
    pub trackers: Vec<TrackerSnapshot>,
}

/// One tracker.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrackerSnapshot {
    /// Its label.
    pub label: String,
    /// Its live bytes, those of the trackers under it included.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// The trackers that were created under it.
    pub trackers: Vec<TrackerSnapshot>,
}

/// Bytes that outlived their task. The 128 largest, at least, are listed one by one, and the rest as one
/// query with the id 0.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// The id that the task had.
    pub id: u64,
    /// Its label, cut to 1 KiB.
    pub label: String,
    /// Its kind.
    pub kind: TaskKind,
    /// What is still allocated.
    pub used_bytes: usize,
}

impl TaskSnapshot {
    /// How far it is past its own limit.
    pub fn overcommit_bytes(&self) -> usize {
        self.limit_bytes.map_or(0, |limit_bytes| self.used_bytes.saturating_sub(limit_bytes))
    }
}

impl Snapshot {
    /// The `count` tasks that use the most, largest first.
    pub fn top_by_use(&self, count: usize) -> Vec<&TaskSnapshot> {
        self.top_by(count, |task| task.used_bytes)
    }

    /// The `count` tasks that are furthest past their own limits, largest first.
    pub fn top_by_overcommit(&self, count: usize) -> Vec<&TaskSnapshot> {
        self.top_by(count, TaskSnapshot::overcommit_bytes)
    }

    fn top_by(&self, count: usize, bytes: fn(&TaskSnapshot) -> usize) -> Vec<&TaskSnapshot> {
        let mut tasks: Vec<_> = self.tasks.iter().filter(|task| bytes(task) > 0).collect();
        tasks.sort_by_key(|task| Reverse(bytes(task)));
        tasks.truncate(count);
        tasks
    }
}
