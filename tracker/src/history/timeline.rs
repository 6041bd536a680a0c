//! Memory over time: fine for the last minute, coarse for the hour before.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::push_bounded;
use crate::text::seconds;

const FINE_STEP: Duration = Duration::from_millis(250);
const FINE_SAMPLES: usize = 240;
const COARSE_STEP: Duration = Duration::from_secs(10);
const COARSE_SAMPLES: usize = 360;

/// One span of time, which lasts until the next sample's. Sizes are the highest seen in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// When it began.
    #[serde(serialize_with = "seconds")]
    pub time: Duration,
    /// The process's resident memory. `None` for a runtime with a budget.
    pub resident_bytes: Option<usize>,
    /// Live bytes of all tasks.
    pub used_bytes: usize,
    /// The process limit, or the budget, at its end.
    pub limit_bytes: usize,
    /// The soft limit at its end. `None` for a runtime with a budget.
    pub soft_limit_bytes: Option<usize>,
    /// What tasks wrote to disk in it.
    pub spill_written_bytes: u64,
    /// Requests to spill that were made in it.
    pub spill_requests: u32,
    /// Tasks that were cancelled in it.
    pub cancellations: u32,
    /// Whether a Minor GC ran in it.
    pub minor_gc: bool,
    /// Whether a Full GC did.
    pub full_gc: bool,
}

impl Sample {
    fn absorb(&mut self, later: &Self) {
        self.resident_bytes = self.resident_bytes.max(later.resident_bytes);
        self.used_bytes = self.used_bytes.max(later.used_bytes);
        (self.limit_bytes, self.soft_limit_bytes) = (later.limit_bytes, later.soft_limit_bytes);
        self.spill_written_bytes += later.spill_written_bytes;
        self.spill_requests += later.spill_requests;
        self.cancellations += later.cancellations;
        self.minor_gc |= later.minor_gc;
        self.full_gc |= later.full_gc;
    }
}

#[derive(Default)]
pub(super) struct Timeline {
    coarse: VecDeque<Sample>,
    fine: VecDeque<Sample>,
    current: Sample,
    /// Whether `current` has had a reading. Events can come before the first.
    is_measured: bool,
    /// The last reading, which is used until `current` has its own.
    reading: Sample,
    written_bytes: u64,
}

impl Timeline {
    /// The sample that an event at `time` belongs to.
    pub(super) fn at(&mut self, time: Duration) -> &mut Sample {
        if time >= self.current.time + FINE_STEP {
            let ended = self.latest();
            if let Some(oldest) = push_bounded(&mut self.fine, ended, FINE_SAMPLES) {
                self.coarsen(oldest);
            }
            let steps = time.div_duration_f64(FINE_STEP).floor();
            self.current = Sample { time: FINE_STEP.mul_f64(steps), ..Sample::default() };
            self.is_measured = false;
        }
        &mut self.current
    }

    /// Takes a reading and the total written so far, and says if it is its sample's highest yet.
    pub(super) fn note(&mut self, time: Duration, reading: &Sample, written_bytes: u64) -> bool {
        let spill_written_bytes = written_bytes.saturating_sub(self.written_bytes);
        let sample = self.at(time);
        let is_higher = reading.used_bytes > sample.used_bytes;
        sample.absorb(&Sample { spill_written_bytes, ..*reading });
        self.written_bytes += spill_written_bytes;
        self.reading = *reading;
        !std::mem::replace(&mut self.is_measured, true) || is_higher
    }

    fn latest(&self) -> Sample {
        let mut latest = self.current;
        if !self.is_measured {
            latest.absorb(&self.reading);
        }
        latest
    }

    fn coarsen(&mut self, sample: Sample) {
        match self.coarse.back_mut().filter(|last| sample.time < last.time + COARSE_STEP) {
            Some(last) => last.absorb(&sample),
            None => _ = push_bounded(&mut self.coarse, sample, COARSE_SAMPLES),
        }
    }

    pub(super) fn samples(&self) -> Vec<Sample> {
        let samples = self.coarse.iter().chain(&self.fine).copied().chain([self.latest()]);
        // No limit is zero, so such a sample ended before the first reading.
        samples.filter(|sample| sample.limit_bytes > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(used_bytes: usize) -> Sample {
        Sample { used_bytes, limit_bytes: 1000, ..Sample::default() }
    }

    #[test]
    fn old_samples_merge_and_keep_their_peaks_and_marks() {
        let mut timeline = Timeline::default();
        for tick in 0..72_000 {
            let time = Duration::from_millis(100 * tick);
            timeline.note(time, &reading(if tick == 50_000 { 900 } else { 10 }), tick);
            timeline.at(time).cancellations += u32::from(tick == 50_001);
        }
        let samples = timeline.samples();
        assert_eq!(samples.len(), COARSE_SAMPLES + FINE_SAMPLES + 1);
        assert!(samples.is_sorted_by_key(|sample| sample.time));
        let peaks: Vec<_> = samples.iter().filter(|sample| sample.used_bytes == 900).collect();
        let [peak] = peaks[..] else { panic!("{peaks:?}") };
        assert_eq!(
            (peak.time.as_secs(), peak.cancellations, peak.spill_written_bytes),
            (5000, 1, 100)
        );
    }

    #[test]
    fn an_event_between_readings_leaves_no_dip() {
        let mut timeline = Timeline::default();
        assert!(timeline.note(Duration::ZERO, &reading(70), 0));
        assert!(!timeline.note(Duration::from_millis(100), &reading(50), 0));
        timeline.at(Duration::from_millis(300)).spill_requests += 1;
        let used = |timeline: &Timeline| -> Vec<_> {
            timeline.samples().iter().map(|sample| sample.used_bytes).collect()
        };
        assert_eq!(used(&timeline), [70, 50]);
        assert!(timeline.note(Duration::from_millis(310), &reading(20), 0));
        assert_eq!(used(&timeline), [70, 20]);
    }
}
