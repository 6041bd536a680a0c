//! A snapshot as text.

use std::fmt::{self, Display, Formatter};

use super::{Snapshot, TaskSnapshot, TrackerSnapshot};
use crate::task::TaskState;
use crate::text::{Bytes, Printable};

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "limit {}", Bytes(self.limit_bytes))?;
        if let Some(process) = &self.process {
            write!(f, ", resident {}", Bytes(process.resident_bytes))?;
        }
        write!(f, ", used {}, reserved {}", Bytes(self.used_bytes), Bytes(self.reserved_bytes))?;
        writeln!(
            f,
            ", revocable {}, cached {}",
            Bytes(self.revocable_bytes),
            Bytes(self.cached_bytes)
        )?;
        for group in &self.groups {
            let (used, limit) = (Bytes(group.used_bytes), Bytes(group.limit_bytes));
            writeln!(f, "group {}: {used} of {limit}", Printable(&group.name))?;
        }
        write!(f, "{:>10} {:>10}", "used", "peak")?;
        for total in self.totals.iter().filter(|total| total.tasks > 0) {
            write_row(f, total.used_bytes, total.peak_bytes, 0, &total.kind.to_string())?;
            self.tasks
                .iter()
                .filter(|task| task.kind == total.kind)
                .try_for_each(|task| write_task(f, task))?;
        }
        self.leftovers.iter().try_for_each(|leftover| {
            let (used, label) = (Bytes(leftover.used_bytes), Printable(&leftover.label));
            write!(f, "\n{used:>10} {:>10}  left over by {label}", "")
        })
    }
}

fn write_row(
    f: &mut Formatter<'_>,
    used_bytes: usize,
    peak_bytes: usize,
    depth: usize,
    label: &str,
) -> fmt::Result {
    let (used, peak) = (Bytes(used_bytes), Bytes(peak_bytes));
    write!(f, "\n{used:>10} {peak:>10}  {}{}", "  ".repeat(depth), Printable(label))
}

fn write_task(f: &mut Formatter<'_>, task: &TaskSnapshot) -> fmt::Result {
    write_row(f, task.used_bytes, task.peak_bytes, 1, &task.label)?;
    if let Some(limit_bytes) = task.limit_bytes {
        write!(f, ", limit {}", Bytes(limit_bytes))?;
    }
    if task.reserved_bytes > 0 {
        write!(f, ", reserved {}", Bytes(task.reserved_bytes))?;
    }
    if task.spill_written_bytes > 0 {
        write!(f, ", spilled {}", Bytes(task.spill_written_bytes as usize))?;
    }
    if task.state != TaskState::Running {
        write!(f, " [{:?}]", task.state)?;
    }
    write_trackers(f, &task.trackers, 2)
}

fn write_trackers(
    f: &mut Formatter<'_>,
    trackers: &[TrackerSnapshot],
    depth: usize,
) -> fmt::Result {
    trackers.iter().try_for_each(|tracker| {
        write_row(f, tracker.used_bytes, tracker.peak_bytes, depth, &tracker.label)?;
        write_trackers(f, &tracker.trackers, depth + 1)
    })
}
