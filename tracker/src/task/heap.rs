//! What a task keeps for its heap profiles, while it runs and after it has ended.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::account::sampling::SiteRef;
use crate::heap_profile::{HeapProfile, ProfileMoment, RawSite};
use crate::text::Printable;

const KEPT_TASKS: usize = 128;
/// Ended tasks together keep at most this many sites from running ones.
const KEPT_SITES: usize = 4096;
/// An event names this many lines, from among that many sites.
const TOP_LINES: usize = 3;
const TOP_SITES: usize = 256;
const LABEL_BYTES: usize = 1 << 10;

/// The sites that held something at one moment, with their bytes.
pub(crate) type Holdings = Arc<[(SiteRef, usize)]>;

pub(super) fn holdings(sites: &[SiteRef], bytes_of: impl Fn(&SiteRef) -> usize) -> Holdings {
    let held = sites.iter().map(|site| (site, bytes_of(site))).filter(|&(_, bytes)| bytes > 0);
    held.map(|(site, bytes)| (site.clone(), bytes)).collect()
}

pub(super) fn cut(label: &str) -> Arc<str> {
    label[..label.floor_char_boundary(LABEL_BYTES)].into()
}

/// What a running task cannot read from its sites.
#[derive(Clone, Default)]
pub(crate) struct HeapNotes {
    /// The labels of sampled trackers that have been dropped, by their keys.
    pub(super) operators: BTreeMap<u64, Arc<str>>,
    pub(super) failure: Option<Holdings>,
}

/// All of a task's profiles. It keeps neither the task nor its account.
pub(crate) struct TaskHeap {
    pub(super) task_id: u64,
    pub(super) label: Arc<str>,
    pub(super) sites: Vec<SiteRef>,
    pub(super) peak: Holdings,
    pub(super) notes: HeapNotes,
}

impl TaskHeap {
    /// Reads the program's symbols, so no lock may be held.
    pub(crate) fn profile(&self, moment: ProfileMoment) -> Option<HeapProfile> {
        let held = match moment {
            ProfileMoment::Live => holdings(&self.sites, SiteRef::live_bytes),
            ProfileMoment::Peak => Arc::clone(&self.peak),
            ProfileMoment::Failure => self.notes.failure.clone()?,
        };
        Some(self.resolve(&held))
    }

    /// Logs the lines that held the most at the failure. It reads symbols only if a subscriber listens.
    pub(crate) fn report_top_sites(&self) {
        let Some(failure) = &self.notes.failure else { return };
        let top_sites = || {
            let mut held = failure.to_vec();
            held.sort_by_key(|&(_, bytes)| Reverse(bytes));
            held.truncate(TOP_SITES);
            self.resolve(&held).top_lines(TOP_LINES).to_string()
        };
        let (task, id) = (Printable(&self.label), self.task_id);
        tracing::warn!(%task, id, top_sites = top_sites(), "ran out of memory");
    }

    /// How many entries of the table of sites it may keep.
    fn kept_sites(&self) -> usize {
        self.sites.len()
            + self.peak.len()
            + self.notes.failure.as_ref().map_or(0, |held| held.len())
    }

    fn resolve(&self, held: &[(SiteRef, usize)]) -> HeapProfile {
        let raw = held.iter().map(|(site, bytes)| RawSite {
            bytes: *bytes,
            operator: self.notes.operators.get(&site.operator_key()).cloned(),
            return_addresses: site.return_addresses(),
        });
        HeapProfile::resolve(self.task_id, Arc::clone(&self.label), raw.collect())
    }
}

/// The profiles of ended tasks, oldest first.
#[derive(Default)]
pub(crate) struct EndedHeaps(VecDeque<Arc<TaskHeap>>);

impl EndedHeaps {
    pub(crate) fn get(&self, task_id: u64) -> Option<Arc<TaskHeap>> {
        self.0.iter().find(|heap| heap.task_id == task_id).cloned()
    }

    /// Makes room in the older half, where tasks with leftovers or a failure go last.
    pub(super) fn push(&mut self, mut heap: TaskHeap) {
        // Nothing is sampled after a task's end, so an empty site stays empty.
        heap.sites.retain(|site| site.live_bytes() > 0);
        self.0.push_back(Arc::new(heap));
        while self.0.len() > KEPT_TASKS
            || self.0.iter().map(|heap| heap.kept_sites()).sum::<usize>() > KEPT_SITES
        {
            let is_of_interest = |heap: &Arc<TaskHeap>| {
                heap.notes.failure.is_some() || heap.sites.iter().any(|site| site.live_bytes() > 0)
            };
            let older = self.0.iter().take(self.0.len() / 2).enumerate();
            let Some((at, _)) = older.min_by_key(|(_, heap)| is_of_interest(heap)) else { break };
            self.0.remove(at);
        }
    }
}
