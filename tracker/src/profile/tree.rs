//! A profile as text: a line for each operator, and under one that spilled, where the time went.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::{OperatorProfile, TaskProfile};
use crate::text::{Bytes, Printable};

fn size(bytes: u64) -> Bytes {
    Bytes(bytes as usize)
}

fn time(time: Duration) -> String {
    if time.is_zero() { "0".to_owned() } else { format!("{time:.1?}") }
}

fn transfer(rows: u64, blocks: u64, raw_bytes: u64, disk_bytes: u64) -> String {
    format!("{rows} rows in {blocks} blocks, {} ({} on disk)", size(raw_bytes), size(disk_bytes))
}

impl OperatorProfile {
    fn details(&self) -> Vec<(&'static str, String)> {
        let mut details = Vec::new();
        let spill = &self.spill;
        let times = |parts: &[(&str, Duration)]| {
            let spent = parts.iter().filter(|(_, spent)| !spent.is_zero());
            let spent: Vec<_> =
                spent.map(|&(name, spent)| format!("{name} {}", time(spent))).collect();
            spent.join(", ")
        };
        if self.spilled() {
            let (rows, blocks) = (self.written_rows, spill.written_blocks);
            details.push((
                "written",
                transfer(rows, blocks, spill.written_raw_bytes, spill.written_bytes),
            ));
            let (rows, blocks) = (self.read_rows, spill.read_blocks);
            details.push(("read", transfer(rows, blocks, spill.read_raw_bytes, spill.read_bytes)));
            let (now, held, total) = (spill.files, size(spill.disk_bytes), spill.total_files);
            details.push(("files", format!("{now} now, with {held} in them; {total} in total")));
        }
        let work = [
            ("partition", self.partition_time),
            ("serialise", self.serialise_time),
            ("sort", self.sort_time),
            ("recover", self.recover_time),
            ("encode", spill.encode_time),
            ("decode", spill.decode_time),
        ];
        details.push(("work", times(&work)));
        let io =
            [("write", spill.write_time), ("read", spill.read_time), ("queue", spill.queue_time)];
        details.push(("I/O", times(&io)));
        if let Some((least, most)) = self.smallest_partition_rows.zip(self.largest_partition_rows) {
            let depth = self.recursion_depth;
            details
                .push(("partitions", format!("{least} to {most} rows, recursion depth {depth}")));
        }
        details.retain(|(_, text)| !text.is_empty());
        details
    }

    fn write_tree(&self, f: &mut Formatter<'_>, indent: &str) -> fmt::Result {
        let (label, input, output) = (Printable(&self.label), self.input_rows, self.output_rows);
        write!(f, "{label}: {input} rows in, {output} out, ")?;
        write!(f, "busy {}, peak {}", time(self.busy_time), Bytes(self.peak_bytes))?;
        if self.drivers > 1 {
            write!(f, ", {} drivers", self.drivers)?;
        }
        if self.revocations > 0 {
            write!(f, ", revoked {}x", self.revocations)?;
        }
        let details = self.details();
        details.iter().enumerate().try_for_each(|(place, (name, text))| {
            let (branch, _) = branch(place, details.len());
            write!(f, "\n{indent}{branch}{name:<11}{text}")
        })
    }
}

/// What leads a child's own line, and what leads the lines under it.
fn branch(place: usize, count: usize) -> (&'static str, &'static str) {
    if place + 1 == count { ("└─ ", "   ") } else { ("├─ ", "│  ") }
}

impl Display for OperatorProfile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_tree(f, "")
    }
}

impl Display for TaskProfile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (label, peak) = (Printable(&self.label), Bytes(self.peak_bytes));
        let (written, read) = (size(self.spill_written_bytes), size(self.spill_read_bytes));
        write!(f, "{label}: peak {peak}, paused {}, ", time(self.paused_time))?;
        write!(f, "spill {written} written, {read} read")?;
        self.operators.iter().enumerate().try_for_each(|(place, operator)| {
            let (branch, indent) = branch(place, self.operators.len());
            write!(f, "\n{branch}")?;
            operator.write_tree(f, indent)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SpillStats;

    #[test]
    fn a_profile_reads_as_a_tree_and_its_labels_stay_text() {
        let sort = OperatorProfile {
            label: "sort".to_owned(),
            drivers: 2,
            input_rows: 900,
            peak_bytes: 1 << 20,
            busy_time: Duration::from_millis(30),
            revocations: 3,
            written_rows: 900,
            sort_time: Duration::from_millis(12),
            spill: SpillStats {
                written_blocks: 4,
                written_raw_bytes: 64 << 10,
                written_bytes: 16 << 10,
                disk_bytes: 16 << 10,
                files: 1,
                total_files: 2,
                queue_time: Duration::from_micros(70),
                ..SpillStats::default()
            },
            smallest_partition_rows: Some(100),
            largest_partition_rows: Some(500),
            ..OperatorProfile::default()
        };
        let sink = OperatorProfile { label: "\x1b[2J".to_owned(), ..OperatorProfile::default() };
        let profile = TaskProfile {
            label: "two\nlines".to_owned(),
            peak_bytes: 2 << 20,
            paused_time: Duration::from_millis(1500),
            spill_written_bytes: 16 << 10,
            spill_read_bytes: 0,
            operators: vec![sort, sink],
        };
        let expected = r"two\nlines: peak 2.0 MiB, paused 1.5s, spill 16.0 KiB written, 0 B read
├─ sort: 900 rows in, 0 out, busy 30.0ms, peak 1.0 MiB, 2 drivers, revoked 3x
│  ├─ written    900 rows in 4 blocks, 64.0 KiB (16.0 KiB on disk)
│  ├─ read       0 rows in 0 blocks, 0 B (0 B on disk)
│  ├─ files      1 now, with 16.0 KiB in them; 2 in total
│  ├─ work       sort 12.0ms
│  ├─ I/O        queue 70.0µs
│  └─ partitions 100 to 500 rows, recursion depth 0
└─ \u{1b}[2J: 0 rows in, 0 out, busy 0, peak 0 B";
        assert_eq!(profile.to_string(), expected);
    }
}
