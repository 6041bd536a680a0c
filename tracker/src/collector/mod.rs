//! The thread that watches the clock and the process, as the second line behind the safe points.
//!
//! Each tick ends overdue tasks, samples memory, starts a GC if a mark is passed, and runs an arbiter
//! round for the memory that plain frees have released.

mod marks;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use marks::Marks;

use crate::account;
use crate::arbiter::{Arbiter, GcLevel, Trigger};
use crate::history::{Recorder, Sample};
use crate::root::ProcessMonitor;
use crate::task::TaskKind;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// In a crowd, the pause after a full round is this many times its length.
const ROUND_SPACING: u32 = 8;

/// The thread ends with the arbiter.
pub(crate) fn spawn(arbiter: &Arc<Arbiter>, history: &Arc<Recorder>) -> io::Result<()> {
    let (weak, mut collector) = (Arc::downgrade(arbiter), Collector::new(history, arbiter.now()));
    // The process may be stopped before the thread has run.
    arbiter.clock.beat(Instant::now());
    let thread = std::thread::Builder::new().name("memweir-gc".into()).spawn(move || {
        while let Some(arbiter) = weak.upgrade() {
            // A tick runs hosts' caches and wakers. One panic there must not end all timeouts.
            arbiter.clock.beat(Instant::now());
            let tick = AssertUnwindSafe(|| collector.tick(&arbiter, arbiter.now()));
            let pause = catch_unwind(tick).unwrap_or(marks::RELAXED);
            drop(arbiter);
            std::thread::park_timeout(pause);
        }
    })?;
    let _ = arbiter.timer.set(thread.thread().clone());
    Ok(())
}

pub(crate) struct Collector {
    history: Arc<Recorder>,
    level: Option<GcLevel>,
    upkeep_at: Instant,
    sample_at: Instant,
    round_at: Instant,
    interval: Duration,
}

impl Collector {
    pub(crate) fn new(history: &Arc<Recorder>, now: Instant) -> Self {
        Self {
            history: Arc::clone(history),
            level: None,
            upkeep_at: now + UPKEEP_INTERVAL,
            sample_at: now,
            round_at: now,
            interval: marks::RELAXED,
        }
    }

    /// Does what is due, and returns how long to sleep.
    pub(crate) fn tick(&mut self, arbiter: &Arbiter, now: Instant) -> Duration {
        let next_timeout = arbiter.cancel_overdue(now);
        // Every new wait wakes this thread, and the kernel's figures cost too much to read as often.
        if now >= self.sample_at {
            match &arbiter.root.monitor {
                Some(monitor) => self.interval = self.collect(arbiter, monitor, now),
                None => self.record_sample(arbiter, now),
            }
            self.sample_at = now + marks::URGENT;
        }
        if now >= self.upkeep_at {
            self.upkeep_at = now + UPKEEP_INTERVAL;
            arbiter.update_registry(|registry| {
                registry.forget_ended(usize::MAX);
                registry.forget_unlisted();
            });
            account::trim();
            if let Some(monitor) = &arbiter.root.monitor {
                monitor.decay(&arbiter.root);
            }
        }
        if now >= self.round_at || !arbiter.is_crowded() {
            let started_at = Instant::now();
            arbiter.arbitrate_at(now);
            self.round_at = now + started_at.elapsed() * (ROUND_SPACING + 1);
        }
        let interval = if arbiter.is_contended() { marks::URGENT } else { self.interval };
        let until_round =
            arbiter.is_full_round_due().then(|| self.round_at.saturating_duration_since(now));
        interval.min(next_timeout).min(until_round.unwrap_or(Duration::MAX))
    }

    fn collect(&mut self, arbiter: &Arbiter, monitor: &ProcessMonitor, now: Instant) -> Duration {
        let root = &arbiter.root;
        let mut available_bytes = monitor.read_container();
        if root.fit_limit() {
            tracing::info!(limit_bytes = root.limit_bytes(), "the limit followed its container");
            arbiter.limits_changed();
        }
        let marks = Marks::new(root.limit_bytes(), monitor.system().total_bytes);
        let sampled_bytes = root.account.flushed_bytes();
        let mut resident_bytes = monitor.sample(root);
        // Before anything is reclaimed, so that the history shows the figure that started the GC.
        self.record_sample(arbiter, now);
        let first_trigger = marks.trigger(resident_bytes, available_bytes);
        self.history.note_gc(
            first_trigger.map(|trigger| (trigger.level, trigger.reason())),
            arbiter.clock.to_real(now),
        );
        if let Some(Trigger { level, goal_bytes, .. }) = first_trigger {
            root.reclaim_idle(if level == GcLevel::Full { usize::MAX } else { goal_bytes });
            let freed_bytes = resident_bytes.saturating_sub(monitor.resident_bytes());
            tracing::debug!(
                ?level,
                resident_bytes,
                available_bytes,
                freed_bytes,
                "gc gave back caches"
            );
            (resident_bytes, available_bytes) = (monitor.sample(root), monitor.read_container());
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
        arbiter.collect(trigger, sampled_bytes, now);
        marks.interval(resident_bytes, available_bytes)
    }

    /// Adds the present to the history, from the figures of the last sample.
    pub(crate) fn record_sample(&self, arbiter: &Arbiter, now: Instant) {
        let (monitor, limit_bytes) = (arbiter.root.monitor.as_ref(), arbiter.root.limit_bytes());
        let reading = Sample {
            resident_bytes: monitor.map(ProcessMonitor::resident_bytes),
            used_bytes: arbiter.root.account.flushed_bytes(),
            limit_bytes,
            soft_limit_bytes: monitor.map(|_| Marks::soft_limit_bytes(limit_bytes)),
            ..Sample::default()
        };
        // The sum walks every task, so it is only taken where a peak is likely.
        if self.history.note_sample(&reading, arbiter.clock.to_real(now)) {
            let mut kind_bytes = [0; TaskKind::ALL.len()];
            arbiter.inspect(now, |view| {
                for task in view.registry().running.values() {
                    kind_bytes[task.kind as usize] += task.account.flushed_bytes();
                }
            });
            for (kind, bytes) in TaskKind::ALL.into_iter().zip(kind_bytes) {
                self.history.raise_kind_peak(kind, bytes);
            }
        }
    }
}
