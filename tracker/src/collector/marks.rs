//! When the collector acts, and how often it looks.

use std::time::Duration;

use crate::arbiter::{GcLevel, Trigger};

/// The thresholds of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    pub(crate) limit_bytes: usize,
    pub(crate) soft_limit_bytes: usize,
    pub(crate) warning_available_bytes: usize,
    pub(crate) low_available_bytes: usize,
}

impl Marks {
    pub(crate) fn soft_limit_bytes(limit_bytes: usize) -> usize {
        limit_bytes - limit_bytes / 10
    }

    pub(crate) fn new(limit_bytes: usize, total_bytes: usize) -> Self {
        Self {
            limit_bytes,
            soft_limit_bytes: Self::soft_limit_bytes(limit_bytes),
            warning_available_bytes: (total_bytes / 10).min(3_200_000_000),
            low_available_bytes: (total_bytes / 20).min(1_600_000_000),
        }
    }

    pub(crate) fn trigger(&self, resident_bytes: usize, available_bytes: usize) -> Option<Trigger> {
        // A neighbour can push available memory just under a mark. A task is only worth
        // cancelling if that lifts it above both marks.
        let shortfall = self.warning_available_bytes.saturating_sub(available_bytes);
        let (level, is_own_use, excess_bytes) = if resident_bytes > self.limit_bytes {
            (GcLevel::Full, true, resident_bytes - self.limit_bytes)
        } else if available_bytes < self.low_available_bytes {
            (GcLevel::Full, false, shortfall)
        } else if resident_bytes > self.soft_limit_bytes {
            (GcLevel::Minor, true, resident_bytes - self.soft_limit_bytes)
        } else if shortfall > 0 {
            (GcLevel::Minor, false, shortfall)
        } else {
            return None;
        };
        let goal_bytes = resident_bytes / if level == GcLevel::Full { 5 } else { 10 };
        let available_bytes = (!is_own_use).then_some(available_bytes);
        Some(Trigger { level, available_bytes, goal_bytes, excess_bytes })
    }

    /// How long the collector may sleep after a sample.
    pub(crate) fn interval(&self, resident_bytes: usize, available_bytes: usize) -> Duration {
        if self.trigger(resident_bytes, available_bytes).is_some() {
            URGENT
        } else if resident_bytes > self.soft_limit_bytes / 4 * 3
            || available_bytes / 2 < self.warning_available_bytes
        {
            WATCHFUL
        } else {
            RELAXED
        }
    }
}

pub(crate) const URGENT: Duration = Duration::from_millis(5);
const WATCHFUL: Duration = Duration::from_millis(20);
pub(crate) const RELAXED: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;

    const GB: usize = 1_000_000_000;

    #[test]
    fn marks_are_capped_for_a_small_container() {
        let large = Marks::new(90 * GB, 100 * GB);
        assert_eq!(large.soft_limit_bytes, 81 * GB);
        assert_eq!(
            (large.warning_available_bytes, large.low_available_bytes),
            (3_200_000_000, 1_600_000_000)
        );
        let small = Marks::new(900, 1000);
        assert_eq!((small.warning_available_bytes, small.low_available_bytes), (100, 50));
    }

    #[test]
    fn each_threshold_starts_its_level_and_sets_its_goal() {
        let marks = Marks::new(900, 1000);
        let level = |resident, available| {
            marks
                .trigger(resident, available)
                .map(|trigger| (trigger.level, trigger.goal_bytes, trigger.excess_bytes))
        };
        assert_eq!(level(810, 100), None);
        assert_eq!(level(811, 100), Some((GcLevel::Minor, 81, 1)));
        assert_eq!(level(900, 100), Some((GcLevel::Minor, 90, 90)));
        assert_eq!(level(901, 100), Some((GcLevel::Full, 180, 1)));
        assert_eq!(level(200, 99), Some((GcLevel::Minor, 20, 1)));
        assert_eq!(level(200, 50), Some((GcLevel::Minor, 20, 50)));
        assert_eq!(level(200, 49), Some((GcLevel::Full, 40, 51)));
    }

    #[test]
    fn sampling_speeds_up_under_pressure() {
        let marks = Marks::new(900, 1000);
        let intervals = [100, 700, 850].map(|resident| marks.interval(resident, 500));
        assert_eq!(intervals, [RELAXED, WATCHFUL, URGENT]);
    }
}
