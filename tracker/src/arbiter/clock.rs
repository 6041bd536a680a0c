//! The clock of all deadlines. It stands still while the process is stopped.
//!
//! The collector's thread gives it a beat at least every 100 ms, and it never runs further past the
//! last beat than [`MOST_BETWEEN_BEATS`]. So after `SIGSTOP` or a frozen container nothing is overdue,
//! whichever thread wakes first.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

const MOST_BETWEEN_BEATS: Duration = Duration::from_millis(250);

/// Its figures are nanoseconds.
pub(crate) struct Clock {
    started_at: Instant,
    stopped: AtomicU64,
    /// The latest time that it may show. There is none until the first beat.
    ceiling: AtomicU64,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { started_at: Instant::now(), stopped: 0.into(), ceiling: u64::MAX.into() }
    }

    /// The time since the start, and the part of it for which the process ran.
    fn elapsed(&self, real: Instant) -> (u64, u64) {
        let ceiling = self.ceiling.load(Acquire);
        let real = real.saturating_duration_since(self.started_at).as_nanos() as u64;
        // `real` may have been read before a stop that the last beat has allowed for since.
        let floor =
            if ceiling == u64::MAX { 0 } else { ceiling - MOST_BETWEEN_BEATS.as_nanos() as u64 };
        (real, real.saturating_sub(self.stopped.load(Relaxed)).clamp(floor, ceiling))
    }

    pub(super) fn at(&self, real: Instant) -> Instant {
        self.started_at + Duration::from_nanos(self.elapsed(real).1)
    }

    /// Only one thread at a time may call it.
    pub(crate) fn beat(&self, real: Instant) {
        let (real, running) = self.elapsed(real);
        self.stopped.store(real.saturating_sub(running), Relaxed);
        self.ceiling.store(running + MOST_BETWEEN_BEATS.as_nanos() as u64, Release);
    }

    /// The real time for one of its own, such as the history shows.
    pub(crate) fn to_real(&self, now: Instant) -> Instant {
        now + Duration::from_nanos(self.stopped.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_counts_for_a_quarter_of_a_second_before_and_after_the_next_beat() {
        let clock = Clock::new();
        let at = |millis| clock.started_at + Duration::from_millis(millis);
        clock.beat(at(100));
        assert_eq!([clock.at(at(200)), clock.at(at(90_000))], [at(200), at(350)]);
        clock.beat(at(90_000));
        assert_eq!((clock.at(at(90_100)), clock.to_real(at(450))), (at(450), at(90_100)));
        assert_eq!(clock.at(at(200)), at(350));
    }
}
