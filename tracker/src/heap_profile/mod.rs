//! [`HeapProfile`]: which lines of code hold a task's memory, estimated from samples.

#[cfg(feature = "heap-profile")]
mod pprof;
#[cfg(feature = "heap-profile")]
mod symbols;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::text::{Bytes, Printable};

/// Which of a task's heap profiles to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileMoment {
    /// What it holds now. For an ended task, that is its leftovers.
    Live,
    /// What it held when it used the most, since sampling began.
    Peak,
    /// What it held when it was cancelled, or else when it was last refused memory.
    Failure,
}

/// One function of a call stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// Its name, or its address if the program has no symbol for it.
    pub function: Arc<str>,
    /// The source file, if the program has debug information for it.
    pub file: Option<Arc<str>>,
    /// The line of the call in that file.
    pub line: Option<u32>,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.function).fmt(f)?;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, " at {}:{line}", Printable(file)),
            _ => Ok(()),
        }
    }
}

/// The memory that one call stack allocated in one scope.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallSite {
    /// An estimate of the bytes that it holds.
    pub bytes: usize,
    /// The tracker's label, after those of the trackers above it and a slash each. `None` in the
    /// task's own scope.
    pub operator: Option<Arc<str>>,
    /// Innermost first, from the caller of the allocator or the standard library. Empty if the stack
    /// could not be recorded.
    pub frames: Vec<Frame>,
}

/// A [`CallSite`] whose symbols are not resolved yet.
pub(crate) struct RawSite {
    pub(crate) bytes: usize,
    pub(crate) operator: Option<Arc<str>>,
    pub(crate) return_addresses: Vec<usize>,
}

/// One task's memory at one moment, by call stack and operator.
#[derive(Clone, Debug, Default)]
pub struct HeapProfile {
    task_id: u64,
    task: Arc<str>,
    sites: Vec<CallSite>,
}

impl HeapProfile {
    /// Reads the program's symbols, so no lock may be held.
    pub(crate) fn resolve(task_id: u64, task: Arc<str>, raw: Vec<RawSite>) -> Self {
        #[cfg(feature = "heap-profile")]
        let mut symbols = symbols::Symbols::open();
        #[cfg(feature = "heap-profile")]
        let mut frames_at = |addresses: &[usize]| symbols.frames(addresses);
        #[cfg(not(feature = "heap-profile"))]
        let frames_at = |_: &[usize]| Vec::new();

        // Stacks that differ only inside the allocator become one.
        let mut merged = BTreeMap::<_, usize>::new();
        for site in raw {
            *merged.entry((site.operator, frames_at(&site.return_addresses))).or_default() +=
                site.bytes;
        }
        let site = |((operator, frames), bytes)| CallSite { bytes, operator, frames };
        let mut sites: Vec<_> = merged.into_iter().map(site).collect();
        sites.sort_by_key(|site| Reverse(site.bytes));
        Self { task_id, task, sites }
    }

    /// The id of its task.
    pub fn task_id(&self) -> u64 {
        self.task_id
    }

    /// The label of its task, cut to 1 KiB.
    pub fn task(&self) -> &str {
        &self.task
    }

    /// The sum of all sites' estimates.
    pub fn total_bytes(&self) -> usize {
        self.sites.iter().map(|site| site.bytes).sum()
    }

    /// Largest first.
    pub fn sites(&self) -> &[CallSite] {
        &self.sites
    }

    /// One line of text that names the `count` lines of code that hold the most, with their bytes.
    pub fn top_lines(&self, count: usize) -> impl fmt::Display {
        let mut by_line = BTreeMap::<_, usize>::new();
        for site in &self.sites {
            *by_line.entry(site.frames.first()).or_default() += site.bytes;
        }
        let mut lines = Vec::from_iter(by_line);
        lines.sort_by_key(|&(_, bytes)| Reverse(bytes));
        fmt::from_fn(move |f| {
            lines.iter().take(count).enumerate().try_for_each(|(rank, &(frame, bytes))| {
                write!(f, "{}{} in ", if rank == 0 { "" } else { "; " }, Bytes(bytes))?;
                match frame {
                    Some(frame) => write!(f, "{frame}"),
                    None => f.write_str("unknown code"),
                }
            })
        })
    }

    /// The contents of a `.pb.gz` file, with symbols, and the labels `task`, `task_id` and `operator`.
    #[cfg(feature = "heap-profile")]
    pub fn to_pprof(&self) -> Vec<u8> {
        pprof::encode(self)
    }
}
