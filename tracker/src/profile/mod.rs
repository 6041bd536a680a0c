//! What each operator of a task did, as plain figures. The driver and the spill toolkit count them.

mod spill;
mod tree;

use std::ops::AddAssign;
use std::time::Duration;

use serde::Serialize;
pub use spill::SpillStats;

use crate::text::seconds;

/// One instance of a [`Stage`](crate::Stage), which keeps its own counters.
pub trait Profiled: Send + Sync + 'static {
    /// Adds what it has done so far to its operator's profile. It runs under its stage's lock, so it
    /// must not add an instance or read a profile.
    fn add_to(&self, profile: &mut OperatorProfile);

    /// Whether it will count no more. Its stage may then keep its figures, and drop it.
    fn has_ended(&self) -> bool {
        false
    }
}

/// One operator, summed over the drivers that run it. It displays as a tree, and its times
/// serialise as seconds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct OperatorProfile {
    /// The label of its [`Stage`](crate::Stage).
    pub label: String,
    /// How many drivers run it.
    pub drivers: usize,
    /// Rows pushed into it.
    pub input_rows: u64,
    /// Rows that it gave out.
    pub output_rows: u64,
    /// Bytes that it uses now.
    pub used_bytes: usize,
    /// The most bytes that it used at once.
    pub peak_bytes: usize,
    /// Time spent in its calls, and in the driver's reservations for them.
    #[serde(serialize_with = "seconds")]
    pub busy_time: Duration,
    /// A copy of [`spilled`](Self::spilled), for the JSON.
    pub(crate) spilled: bool,
    /// How often it was revoked.
    pub revocations: u64,
    /// Rows that it wrote to disk.
    pub written_rows: u64,
    /// Rows that it read back.
    pub read_rows: u64,
    /// Its spill I/O.
    pub spill: SpillStats,
    /// The part of `busy_time` spent copying records to their partitions.
    #[serde(serialize_with = "seconds")]
    pub partition_time: Duration,
    /// The part spent turning batches into records.
    #[serde(serialize_with = "seconds")]
    pub serialise_time: Duration,
    /// The part spent sorting and merging runs.
    #[serde(serialize_with = "seconds")]
    pub sort_time: Duration,
    /// The part spent rebuilding state, or batches, from records.
    #[serde(serialize_with = "seconds")]
    pub recover_time: Duration,
    /// Rows in the largest partition or run that it read.
    pub largest_partition_rows: Option<u64>,
    /// Rows in the smallest.
    pub smallest_partition_rows: Option<u64>,
    /// How many times over it had to split a partition, or merge its runs, before the last pass.
    pub recursion_depth: u32,
}

impl OperatorProfile {
    /// Whether it wrote anything to disk.
    pub fn spilled(&self) -> bool {
        self.spill.written_blocks > 0
    }

    /// Counts a partition or run of `rows` towards the largest and the smallest.
    pub fn note_partition(&mut self, rows: u64) {
        self.largest_partition_rows = self.largest_partition_rows.max(Some(rows));
        self.smallest_partition_rows =
            Some(self.smallest_partition_rows.map_or(rows, |least| least.min(rows)));
    }
}

/// Adds the counts and times. The label, the drivers and the bytes in use stay as they are.
impl AddAssign<&Self> for OperatorProfile {
    fn add_assign(&mut self, other: &Self) {
        self.input_rows += other.input_rows;
        self.output_rows += other.output_rows;
        self.busy_time += other.busy_time;
        self.revocations += other.revocations;
        self.written_rows += other.written_rows;
        self.read_rows += other.read_rows;
        self.spill += other.spill;
        self.partition_time += other.partition_time;
        self.serialise_time += other.serialise_time;
        self.sort_time += other.sort_time;
        self.recover_time += other.recover_time;
        let extremes = [other.largest_partition_rows, other.smallest_partition_rows];
        extremes.into_iter().flatten().for_each(|rows| self.note_partition(rows));
        self.recursion_depth = self.recursion_depth.max(other.recursion_depth);
    }
}

/// One task, while it runs or after. It displays as a tree, and its times serialise as seconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskProfile {
    /// Its label.
    pub label: String,
    /// The most bytes that it used at once.
    pub peak_bytes: usize,
    /// How long its reservations waited, added up.
    #[serde(serialize_with = "seconds")]
    pub paused_time: Duration,
    /// Bytes that it wrote to disk.
    pub spill_written_bytes: u64,
    /// Bytes that it read from disk.
    pub spill_read_bytes: u64,
    /// Its operators, in the order that their stages were made.
    pub operators: Vec<OperatorProfile>,
}
