//! Why memory was refused.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::text::{Brief, Bytes, Printable};

/// A refused allocation or reservation. Nothing was changed.
///
/// It holds its own task's labels only. Any other task appears by its
/// [`id`](crate::Task::id), so a host can show the error to the task's user.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The size asked for cannot be represented.
    #[error("the size asked for is larger than any allocation can be")]
    CapacityOverflow,
    /// The heap or the kernel had no memory to give.
    #[error("the system refused to allocate {}", Bytes(*bytes))]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
    /// The request does not fit under a limit.
    #[error("{0}")]
    LimitExceeded(Arc<LimitReport>),
    /// The task was cancelled, and should unwind.
    #[error("{0}")]
    Cancelled(Arc<Cancellation>),
    /// The runtime was built before a `fork`, and its threads stayed with the parent.
    #[error(
        "this process was forked after its runtime was built; build a new runtime in the child"
    )]
    Forked,
}

impl MemoryError {
    /// The limit behind this error, if there is one.
    pub fn limit_report(&self) -> Option<&LimitReport> {
        match self {
            Self::LimitExceeded(report) => Some(report),
            Self::Cancelled(cancellation) => match &cancellation.reason {
                CancelReason::Memory(report) => Some(report),
                _ => None,
            },
            _ => None,
        }
    }
}

/// One of the limits that a request is checked against.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The task's own.
    Task,
    /// The task's share of the named workload group, by the group's slot policy.
    GroupShare(String),
    /// The named workload group's.
    Group(String),
    /// The one on the process's resident memory.
    Process,
    /// The one on all tasks of a runtime that does not watch the process.
    Budget,
    /// The memory that the machine or container has left.
    Available,
}

impl Limit {
    fn advice(&self) -> &'static str {
        match self {
            Self::Task => "raise the task's `limit`",
            Self::GroupShare(_) => "raise the task's `slots` or the group's `limit`",
            Self::Group(_) => "raise the group's `limit`",
            Self::Process => "raise `memory_limit`",
            Self::Budget => "raise `budget`",
            Self::Available => "free memory on this host, or lower `memory_limit`",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task => f.write_str("its own limit"),
            Self::GroupShare(group) => write!(f, "its share of group \"{}\"", Printable(group)),
            Self::Group(group) => write!(f, "the limit of group \"{}\"", Printable(group)),
            Self::Process => f.write_str("the process limit"),
            Self::Budget => f.write_str("the runtime's budget"),
            Self::Available => f.write_str("the available memory"),
        }
    }
}

/// A task, or a tracker in it, that holds memory under a full limit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The id of the task. Zero stands for the ended tasks that are too many to list.
    pub task_id: u64,
    /// For the error's own task, its label, then the tracker's after a slash. Any other task is
    /// one holder, named as in `task 7`.
    pub label: String,
    /// Used and reserved bytes together.
    pub held_bytes: usize,
}

/// Memory outside any task that has taken the room under the process limit since the runtime started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Growth {
    /// Allocated outside any scope, memweir's own bookkeeping included.
    pub unowned_bytes: usize,
    /// Stacks, mappings, fragmentation, and whatever else bypasses the allocator.
    pub other_bytes: usize,
    /// What the limit was lowered by, for other processes and tmpfs files in the container.
    pub container_bytes: usize,
    /// How many tasks are queued or running. Each has bookkeeping.
    pub live_tasks: usize,
}

impl Growth {
    pub(crate) fn bytes(&self) -> usize {
        self.unowned_bytes + self.other_bytes + self.container_bytes
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory outside any task has grown by {}, mostly ", Bytes(self.bytes()))?;
        if self.container_bytes > self.unowned_bytes.max(self.other_bytes) {
            f.write_str("held by other processes or tmpfs files in the container")
        } else if self.unowned_bytes >= self.other_bytes {
            write!(f, "allocated outside any scope (live tasks: {})", self.live_tasks)
        } else {
            f.write_str("in stacks, mappings or fragmentation")
        }
    }
}

/// The state of a limit at the moment it refused a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LimitReport {
    /// The id of the task that asked.
    pub task_id: u64,
    /// Its label, or a name such as `task 7` in the error of another task.
    pub task: String,
    pub(crate) is_labelled: bool,
    /// Zero if the limit was found already passed.
    pub requested_bytes: usize,
    /// Which limit it was.
    pub limit: Limit,
    /// Its size, as it was set.
    pub limit_bytes: usize,
    /// What tasks used under it.
    pub used_bytes: usize,
    /// What they had reserved besides.
    pub reserved_bytes: usize,
    /// The part of the process limit that is not for tasks: code, stacks, the heap's overhead,
    /// memory allocated outside any task, and a margin.
    pub overhead_bytes: usize,
    /// Set if the request would have fitted without this growth, and it is a large part of the limit.
    pub growth: Option<Growth>,
    /// The largest holders, largest first.
    pub top_holders: Vec<Holder>,
    /// Whether the task that asked was allowed to spill.
    pub spill_enabled: bool,
}

impl LimitReport {
    /// The report without its closing advice, for a host whose settings have other names.
    pub fn facts(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            if let Some(growth) = self.growth {
                write!(f, "{growth}, so ")?;
            }
            if self.is_labelled {
                write!(f, "task \"{}\" ", Brief(&self.task))?;
            } else {
                write!(f, "{} ", self.task)?;
            }
            match self.requested_bytes {
                0 if self.growth.is_some() => f.write_str("has no room in")?,
                0 => f.write_str("went past")?,
                bytes => write!(f, "asked for {}, which does not fit in", Bytes(bytes))?,
            }
            let (used, reserved) = (Bytes(self.used_bytes), Bytes(self.reserved_bytes));
            write!(f, " {} of {} ", self.limit, Bytes(self.limit_bytes))?;
            write!(f, "({used} used, {reserved} reserved")?;
            if self.overhead_bytes > 0 {
                write!(f, ", {} kept for the rest of the process", Bytes(self.overhead_bytes))?;
            }
            f.write_str(")")?;
            for (rank, holder) in self.top_holders.iter().enumerate() {
                let lead = if rank == 0 { "; top holders:" } else { "," };
                write!(f, "{lead} {} {}", Brief(&holder.label), Bytes(holder.held_bytes))?;
            }
            Ok(())
        })
    }
}

impl fmt::Display for LimitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_spill = if self.spill_enabled { "" } else { ", or turn `spill` on" };
        write!(f, "{}; {}{or_spill}", self.facts(), self.limit.advice())
    }
}

/// Why a task was cancelled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CancelReason {
    /// Its memory was needed, under the limit that the report describes.
    Memory(LimitReport),
    /// It ran, or was queued, for longer than its timeout.
    TimedOut(Duration),
    /// The host cancelled it, with this explanation.
    Requested(String),
}

/// A task's cancellation, which each of its safe points returns from then on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cancellation {
    /// The label of the cancelled task.
    pub task: String,
    /// Why it was cancelled.
    pub reason: CancelReason,
}

impl fmt::Display for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task \"{}\" was cancelled", Brief(&self.task))?;
        match &self.reason {
            CancelReason::Memory(report) => write!(f, " to free memory: {report}"),
            CancelReason::TimedOut(timeout) => write!(f, " after {timeout:?}; raise its `timeout`"),
            CancelReason::Requested(why) => write!(f, ": {}", Printable(why)),
        }
    }
}
