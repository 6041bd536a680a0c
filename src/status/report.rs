//! The body of `/snapshot.json`, which is all that the page knows.

use std::collections::BTreeMap;

use memweir_spill::{IoMode, OperatorProfile, SpillStore};
use memweir_tracker::{History, Snapshot};
use serde::Serialize;

use super::selection::Selection;
use crate::Runtime;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    snapshot: Snapshot,
    /// Tasks that passed the filter, listed or not.
    matching_tasks: usize,
    /// Ended tasks that still own bytes, listed or not.
    leftover_tasks: usize,
    leftover_bytes: usize,
    /// By task id.
    operators: BTreeMap<u64, Vec<OperatorProfile>>,
    spill_store: Option<StoreReport>,
    history: History,
}

#[derive(Serialize)]
struct StoreReport {
    used_bytes: u64,
    quota_bytes: u64,
    io_mode: IoMode,
    direct_io: bool,
    open_files: usize,
    created_files: u64,
    directories: Vec<String>,
}

impl Report {
    pub(super) fn read(runtime: &Runtime, selection: &Selection) -> Self {
        let mut matching_tasks = 0;
        let mut snapshot = runtime.snapshot_of(|tasks| matching_tasks = selection.apply(tasks));
        let mut operators = BTreeMap::new();
        for task in &mut snapshot.tasks {
            if selection.is_open(task) {
                operators.insert(task.id, runtime.operators(task.id));
            } else {
                task.trackers.iter_mut().for_each(|tracker| tracker.trackers.clear());
            }
        }
        let leftover_tasks = snapshot.leftovers.len();
        let leftover_bytes = snapshot.leftovers.iter().map(|leftover| leftover.used_bytes).sum();
        snapshot.leftovers.truncate(selection.limit());
        Self {
            snapshot,
            matching_tasks,
            leftover_tasks,
            leftover_bytes,
            operators,
            spill_store: runtime.spill_store().map(StoreReport::read),
            history: runtime.history(),
        }
    }
}

impl StoreReport {
    fn read(store: &SpillStore) -> Self {
        Self {
            used_bytes: store.used_bytes(),
            quota_bytes: store.quota_bytes(),
            io_mode: store.io_mode(),
            direct_io: store.is_direct(),
            open_files: store.open_files(),
            created_files: store.created_files(),
            // A path need not be UTF-8, and JSON must be.
            directories: store.directories().map(|path| path.display().to_string()).collect(),
        }
    }
}
