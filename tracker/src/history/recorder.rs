//! Collects events, samples and ended tasks into the [`History`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::actions::{ActionKind, Actions};
use super::ended::EndedTask;
use super::timeline::{Sample, Timeline};
use super::{Counts, EndedCount, History, KEPT_ENDED_TASKS, push_bounded};
use crate::arbiter::{Event, GcLevel, Observer};
use crate::lock::Lock;
use crate::task::{SpillTotals, TaskKind, TaskOutcome};

pub(crate) struct Recorder {
    started_at: Instant,
    pub(crate) spilled: Arc<SpillTotals>,
    /// It may be taken under the arbiter's lock, and nothing is locked under it.
    log: Lock<Log>,
}

#[derive(Default)]
struct Log {
    timeline: Timeline,
    actions: Actions,
    finished: VecDeque<EndedTask>,
    unfinished: VecDeque<EndedTask>,
    counts: Counts,
    gc_level: Option<GcLevel>,
    /// In the order of [`TaskKind::ALL`].
    kind_peak_bytes: [usize; TaskKind::ALL.len()],
}

impl Observer for Recorder {
    fn observe(&self, task_id: u64, label: &str, event: &Event) {
        let (time, task) = (self.uptime(Instant::now()), Some((task_id, label)));
        let Log { timeline, actions, counts, .. } = &mut *self.log.lock();
        match event {
            Event::Queued { reason } => {
                counts.queued_tasks += 1;
                actions.note(time, ActionKind::Queued, task, reason);
            }
            Event::Paused { reason, .. } => {
                counts.pauses += 1;
                actions.note(time, ActionKind::Paused, task, reason);
            }
            Event::Resumed { .. } => {}
            Event::AskedToSpill { reason, .. } => {
                counts.spill_requests += 1;
                timeline.at(time).spill_requests += 1;
                actions.note(time, ActionKind::AskedToSpill, task, reason);
            }
            Event::Cancelled(error) => {
                counts.cancellations += 1;
                timeline.at(time).cancellations += 1;
                actions.note(time, ActionKind::Cancelled, task, &error.to_string());
            }
        }
    }
}

impl Recorder {
    pub(crate) fn new() -> Self {
        Self { started_at: Instant::now(), spilled: Arc::default(), log: Lock::default() }
    }

    pub(crate) fn uptime(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.started_at)
    }

    pub(crate) fn note_end(&self, ended: &EndedTask) {
        let EndedTask { kind, outcome, peak_bytes, .. } = *ended;
        self.raise_kind_peak(kind, peak_bytes);
        let Log { counts: Counts { ended: counts, .. }, finished, unfinished, .. } =
            &mut *self.log.lock();
        match counts.iter_mut().find(|count| (count.kind, count.outcome) == (kind, outcome)) {
            Some(count) => count.tasks += 1,
            None => counts.push(EndedCount { kind, outcome, tasks: 1 }),
        }
        let list = if outcome == TaskOutcome::Finished { finished } else { unfinished };
        push_bounded(list, ended.clone(), KEPT_ENDED_TASKS);
    }

    /// Says whether `reading` is the highest yet in its span of the timeline.
    pub(crate) fn note_sample(&self, reading: &Sample, now: Instant) -> bool {
        self.log.lock().timeline.note(self.uptime(now), reading, self.spilled.written_bytes())
    }

    /// Called at each of the collector's samples, with the GC that it found due and why.
    pub(crate) fn note_gc(&self, gc: Option<(GcLevel, &'static str)>, now: Instant) {
        let Log { timeline, actions, counts, gc_level, .. } = &mut *self.log.lock();
        let previous = std::mem::replace(gc_level, gc.map(|(level, _)| level));
        let Some((level, reason)) = gc else { return };
        let time = self.uptime(now);
        let sample = timeline.at(time);
        let (kind, mark, count) = match level {
            GcLevel::Minor => (ActionKind::MinorGc, &mut sample.minor_gc, &mut counts.minor_gcs),
            GcLevel::Full => (ActionKind::FullGc, &mut sample.full_gc, &mut counts.full_gcs),
        };
        *mark = true;
        if previous != Some(level) {
            *count += 1;
            actions.note(time, kind, None, reason);
        }
    }

    /// Raises the kind's peak to at least `bytes`, and returns it.
    pub(crate) fn raise_kind_peak(&self, kind: TaskKind, bytes: usize) -> usize {
        let peak_bytes = &mut self.log.lock().kind_peak_bytes[kind as usize];
        *peak_bytes = bytes.max(*peak_bytes);
        *peak_bytes
    }

    pub(crate) fn read(&self) -> History {
        let log = self.log.lock();
        let mut history = History {
            uptime: self.uptime(Instant::now()),
            samples: log.timeline.samples(),
            actions: log.actions.iter().cloned().collect(),
            ended_tasks: log.finished.iter().chain(&log.unfinished).cloned().collect(),
            counts: log.counts.clone(),
        };
        drop(log);
        history.actions.sort_by_key(|action| action.time);
        history.actions.reverse();
        history.ended_tasks.sort_by_key(|ended| ended.end_time);
        history.ended_tasks.reverse();
        history
    }
}
