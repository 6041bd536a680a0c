//! The body of `/snapshot.json`, which is all that the page knows.

use std::collections::BTreeMap;

use memweir_tracker::{History, OperatorProfile, Snapshot};
use serde::Serialize;

use super::selection::Selection;
use super::spill::StoreReport;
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
            spill_store: StoreReport::read(runtime),
            history: runtime.history(),
        }
    }
}
