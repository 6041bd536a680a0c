//! The thread that watches the clock and the process, as the second line behind the safe points.
//!
//! Each tick ends overdue tasks, samples memory, collects if a mark is passed, and lets the
//! arbiter see what plain frees have made room for.

mod gc;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gc::Trigger;
pub(crate) use gc::{GcLevel, Marks};

use crate::account::Shortage;
use crate::arbiter::Victims;
use crate::error::{CancelReason, Limit};
use crate::manager::Shared;
use crate::process::Watch;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::task::{Task, TaskKind};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn spawn(manager: &Arc<Shared>) -> io::Result<()> {
    let weak = Arc::downgrade(manager);
    let thread = std::thread::Builder::new().name("memweir-gc".into()).spawn(move || {
        let mut collector = Collector::new(Instant::now());
        while let Some(manager) = weak.upgrade() {
            // A tick runs hosts' caches and wakers. One panic there must not end all timeouts.
            let tick = AssertUnwindSafe(|| collector.tick(&manager, Instant::now()));
            let pause = catch_unwind(tick).unwrap_or(gc::RELAXED);
            drop(manager);
            std::thread::park_timeout(pause);
        }
    })?;
    let _ = manager.collector.set(thread.thread().clone());
    Ok(())
}

pub(crate) struct Collector {
    level: Option<GcLevel>,
    upkeep_at: Instant,
    sample_at: Instant,
    interval: Duration,
}

impl Collector {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            level: None,
            upkeep_at: now + UPKEEP_INTERVAL,
            sample_at: now,
            interval: gc::RELAXED,
        }
    }

    /// Does what is due, and returns how long to sleep.
    pub(crate) fn tick(&mut self, manager: &Shared, now: Instant) -> Duration {
        let next_timeout = cancel_overdue(manager, now);
        // Every new wait wakes this thread, and the kernel's figures are too dear to read as often.
        if now >= self.sample_at {
            match &manager.watch {
                Some(watch) => self.interval = self.collect(manager, watch, now),
                None => manager.record_sample(now),
            }
            self.sample_at = now + gc::URGENT;
        }
        if now >= self.upkeep_at {
            self.upkeep_at = now + UPKEEP_INTERVAL;
            manager.decide(|state, _| state.registry.forget_ended(usize::MAX));
            if let Some(watch) = &manager.watch {
                watch.decay(manager);
            }
        }
        manager.arbitrate_at(now);
        let interval = if manager.contended.load(SeqCst) { gc::URGENT } else { self.interval };
        interval.min(next_timeout)
    }

    fn collect(&mut self, manager: &Shared, watch: &Watch, now: Instant) -> Duration {
        let marks = watch.marks(manager.limit_bytes());
        let sampled_bytes = manager.root.flushed_bytes();
        let measure = || (watch.sample(manager), watch.available_bytes());
        let (mut resident_bytes, mut available_bytes) = measure();
        // Before any remedy, so that the history shows the figure that set it off.
        manager.record_sample(now);
        let first_trigger = marks.trigger(resident_bytes, available_bytes);
        let gc = first_trigger.map(|trigger| (trigger.level, trigger.reason()));
        manager.state.lock().history.note_gc(gc, now);
        if let Some(Trigger { level, goal_bytes, .. }) = first_trigger {
            manager.relieve(if level == GcLevel::Full { usize::MAX } else { goal_bytes });
            let freed_bytes = resident_bytes.saturating_sub(watch.resident_bytes());
            tracing::debug!(
                ?level,
                resident_bytes,
                available_bytes,
                freed_bytes,
                "gc gave back caches"
            );
            (resident_bytes, available_bytes) = measure();
        }

        let trigger = marks.trigger(resident_bytes, available_bytes);
        let level = trigger.map(|trigger| trigger.level);
        if std::mem::replace(&mut self.level, level) != level {
            match trigger {
                Some(trigger) => {
                    let (level, reason) = (trigger.level, trigger.reason());
                    tracing::warn!(?level, resident_bytes, available_bytes, reason, "gc started");
                }
                None => tracing::info!(resident_bytes, available_bytes, "gc ended"),
            }
        }
        act(manager, trigger, available_bytes, sampled_bytes, now);
        marks.interval(resident_bytes, available_bytes)
    }
}

/// Pauses, revokes and cancels for `trigger`, or lets tasks resume if there is none.
fn act(
    manager: &Shared,
    trigger: Option<Trigger>,
    available_bytes: usize,
    sampled_bytes: usize,
    now: Instant,
) {
    manager.decide(|state, effects| {
        let (paused, victims): (&[_], _) = match trigger.map(|trigger| trigger.level) {
            None => (&[], Victims::Overcommitters),
            Some(GcLevel::Minor) => (&[TaskKind::Query], Victims::Overcommitters),
            Some(GcLevel::Full) => (&[TaskKind::Query, TaskKind::Load], Victims::QueriesAndLoads),
        };
        state.pause.renew(paused);
        manager.root.paused.store(trigger.is_some(), Relaxed);
        let Some(trigger) = trigger else { return };

        manager.revoke_ahead(
            state,
            &manager.root,
            trigger.goal_bytes,
            "the collector is running",
            effects,
        );
        let report = |victim: &Task, audience| {
            let mut report =
                manager.report(state, victim, 0, &Shortage::at(*manager.root), audience);
            if !trigger.is_own_use {
                (report.limit, report.limit_bytes, report.overhead_bytes) =
                    (Limit::Available, available_bytes, 0);
            }
            report
        };
        manager.shed(state, victims, (trigger.excess_bytes, sampled_bytes), now, report, effects);
    });
}

/// Cancels tasks that are past their timeout, and returns the time until the next one is.
fn cancel_overdue(manager: &Shared, now: Instant) -> Duration {
    manager.decide(|state, effects| {
        let mut next = Duration::MAX;
        for task in state.registry.tasks() {
            let Some(timeout) = task.timeout else { continue };
            match timeout.saturating_sub(now.saturating_duration_since(task.submitted_at)) {
                Duration::ZERO if task.is_cancelled() => {}
                Duration::ZERO => {
                    task.cancel_because(CancelReason::TimedOut(timeout), now, effects)
                }
                left => next = next.min(left),
            }
        }
        next
    })
}
