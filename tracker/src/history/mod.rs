//! What happened lately: memory over time, what the runtime did about it, and how tasks ended.
//!
//! The collector feeds it samples, and each decision feeds it its events, both under the lock that
//! they hold anyway. Every list is bounded and grows only as it fills. Nothing here keeps a task,
//! an account or a long label alive.

mod actions;
mod ended;
mod spill_counter;
mod timeline;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use actions::Actions;
pub use actions::{Action, ActionKind};
pub(crate) use ended::TaskRecord;
pub use ended::{EndedTask, TaskOutcome};
use serde::{Serialize, Serializer};
pub use spill_counter::SpillCounter;
pub(crate) use spill_counter::SpillTotals;
pub use timeline::Sample;
use timeline::Timeline;

use crate::collector::GcLevel;
use crate::effects::Event;
use crate::manager::{MemoryManager, Shared};
use crate::scope::untracked;
use crate::task::TaskKind;

/// Kept of tasks that finished, and as many again of the others, which a busy host's successes
/// would otherwise push out within a second.
const KEPT_ENDED_TASKS: usize = 100;

/// Labels and reasons are cut to this, since a label can be a whole SQL statement.
const LONGEST_TEXT_BYTES: usize = 1024;

/// The recent past of one runtime. Times count from its start, and serialise as seconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct History {
    /// When this was read.
    #[serde(serialize_with = "seconds")]
    pub uptime: Duration,
    /// Oldest first: four a second for the last minute, and one in ten seconds for an hour.
    pub samples: Vec<Sample>,
    /// Newest first: the last 100 cancellations, and the last 100 other actions.
    pub actions: Vec<Action>,
    /// Newest first: the last 100 tasks that finished, and the last 100 that did not.
    pub ended_tasks: Vec<EndedTask>,
    /// Counts since the runtime started.
    pub counts: Counts,
}

/// How often things have happened since a runtime started.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Tasks that had to wait before they started.
    pub queued_tasks: u64,
    /// Reservations that had to wait.
    pub pauses: u64,
    /// Requests to spill.
    pub spill_requests: u64,
    /// Minor GCs started.
    pub minor_gcs: u64,
    /// Full GCs started.
    pub full_gcs: u64,
    /// Tasks cancelled, for any reason.
    pub cancellations: u64,
    /// Ended tasks, for each kind and outcome that there has been.
    pub ended: Vec<EndedCount>,
}

/// How many tasks of one kind ended in one way.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct EndedCount {
    /// Their kind.
    pub kind: TaskKind,
    /// How they ended.
    pub outcome: TaskOutcome,
    /// How many they are.
    pub tasks: u64,
}

pub(crate) struct Recorder {
    started_at: Instant,
    timeline: Timeline,
    actions: Actions,
    finished: VecDeque<EndedTask>,
    unfinished: VecDeque<EndedTask>,
    counts: Counts,
    gc_level: Option<GcLevel>,
    /// In the order of [`TaskKind::ALL`].
    kind_peak_bytes: [usize; TaskKind::ALL.len()],
}

impl Default for Recorder {
    fn default() -> Self {
        let (timeline, actions, finished, unfinished, counts, gc_level, kind_peak_bytes) =
            Default::default();
        let started_at = Instant::now();
        Self {
            started_at,
            timeline,
            actions,
            finished,
            unfinished,
            counts,
            gc_level,
            kind_peak_bytes,
        }
    }
}

impl Recorder {
    pub(crate) fn uptime(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.started_at)
    }

    pub(crate) fn note_event(&mut self, id: u64, label: &str, event: &Event, now: Instant) {
        let (time, task) = (self.uptime(now), Some((id, label)));
        match event {
            Event::Queued { reason } => {
                self.counts.queued_tasks += 1;
                self.actions.note(time, ActionKind::Queued, task, reason);
            }
            Event::Paused { reason, .. } => {
                self.counts.pauses += 1;
                self.actions.note(time, ActionKind::Paused, task, reason);
            }
            Event::Resumed { .. } => {}
            Event::AskedToSpill { reason, .. } => {
                self.counts.spill_requests += 1;
                self.timeline.at(time).spill_requests += 1;
                self.actions.note(time, ActionKind::AskedToSpill, task, reason);
            }
            Event::Cancelled(error) => {
                self.counts.cancellations += 1;
                self.timeline.at(time).cancellations += 1;
                self.actions.note(time, ActionKind::Cancelled, task, &error.to_string());
            }
            Event::Ended(ended) => self.note_end(ended),
        }
    }

    fn note_end(&mut self, ended: &EndedTask) {
        let EndedTask { kind, outcome, peak_bytes, .. } = *ended;
        self.raise_kind_peak(kind, peak_bytes);
        let counts = &mut self.counts.ended;
        match counts.iter_mut().find(|count| (count.kind, count.outcome) == (kind, outcome)) {
            Some(count) => count.tasks += 1,
            None => counts.push(EndedCount { kind, outcome, tasks: 1 }),
        }
        let is_finished = outcome == TaskOutcome::Finished;
        let list = if is_finished { &mut self.finished } else { &mut self.unfinished };
        push_bounded(list, ended.clone(), KEPT_ENDED_TASKS);
    }

    /// Called at each of the collector's samples, with the GC that it found due and why.
    pub(crate) fn note_gc(&mut self, gc: Option<(GcLevel, &'static str)>, now: Instant) {
        let previous = std::mem::replace(&mut self.gc_level, gc.map(|(level, _)| level));
        let Some((level, reason)) = gc else { return };
        let time = self.uptime(now);
        let sample = self.timeline.at(time);
        let (kind, mark, count) = match level {
            GcLevel::Minor => {
                (ActionKind::MinorGc, &mut sample.minor_gc, &mut self.counts.minor_gcs)
            }
            GcLevel::Full => (ActionKind::FullGc, &mut sample.full_gc, &mut self.counts.full_gcs),
        };
        *mark = true;
        if previous != Some(level) {
            *count += 1;
            self.actions.note(time, kind, None, reason);
        }
    }

    /// Returns the kind's peak, once `bytes` have been taken into account.
    pub(crate) fn raise_kind_peak(&mut self, kind: TaskKind, bytes: usize) -> usize {
        let peak_bytes = &mut self.kind_peak_bytes[kind as usize];
        *peak_bytes = bytes.max(*peak_bytes);
        *peak_bytes
    }
}

impl Shared {
    /// Adds the present to the timeline. It reads figures that are there already, not the kernel's.
    pub(crate) fn record_sample(&self, now: Instant) {
        let (watch, limit_bytes) = (self.watch.as_ref(), self.limit_bytes());
        let reading = Sample {
            resident_bytes: watch.map(|watch| watch.resident_bytes()),
            used_bytes: self.root.flushed_bytes(),
            limit_bytes,
            soft_limit_bytes: watch.map(|watch| watch.marks(limit_bytes).soft_limit_bytes),
            ..Sample::default()
        };
        let mut kind_bytes = [0; TaskKind::ALL.len()];
        kind_bytes[TaskKind::Global as usize] = self.heap().map_or(0, |heap| heap.cached_bytes());

        let state = &mut *self.state.lock();
        let time = state.history.uptime(now);
        // The sum walks every task, so it is only taken where a peak is likely.
        if state.history.timeline.note(time, &reading, self.spilled.written_bytes()) {
            for task in state.registry.running.values() {
                kind_bytes[task.kind as usize] += task.account.flushed_bytes();
            }
            for (kind, bytes) in TaskKind::ALL.into_iter().zip(kind_bytes) {
                state.history.raise_kind_peak(kind, bytes);
            }
        }
    }
}

impl MemoryManager {
    /// Memory over the last hour, the last things done about it, and the last tasks that ended.
    pub fn history(&self) -> History {
        untracked(|| {
            let state = self.shared.state.lock();
            let recorder = &state.history;
            let mut history = History {
                uptime: recorder.uptime(Instant::now()),
                samples: recorder.timeline.samples(),
                actions: recorder.actions.iter().cloned().collect(),
                ended_tasks: recorder
                    .finished
                    .iter()
                    .chain(&recorder.unfinished)
                    .cloned()
                    .collect(),
                counts: recorder.counts.clone(),
            };
            drop(state);
            history.actions.sort_by_key(|action| action.time);
            history.actions.reverse();
            history.ended_tasks.sort_by_key(|ended| ended.end_time);
            history.ended_tasks.reverse();
            history
        })
    }
}

/// Appends `item`, and returns the oldest one if it had to go.
fn push_bounded<T>(list: &mut VecDeque<T>, item: T, most: usize) -> Option<T> {
    let oldest = if list.len() >= most { list.pop_front() } else { None };
    list.push_back(item);
    oldest
}

fn shortened(text: &str) -> String {
    match text.floor_char_boundary(LONGEST_TEXT_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

pub(crate) fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
