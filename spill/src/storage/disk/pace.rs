//! How fast one disk is: the time for which it had a transfer in flight, over the bytes that it moved.

use std::time::{Duration, Instant};

/// Older transfers lose half of their weight when the sums pass either of these.
const HORIZON: (Duration, u64) = (Duration::from_secs(2), 256 << 20);
/// A disk counts as having moved 1 MiB in a millisecond, so that its first transfers mislead nobody.
const PRIOR: (Duration, u64) = (Duration::from_millis(1), 1 << 20);
/// The time of a shorter transfer is mostly latency, which fewer bytes would not save.
const MIN_TRANSFER_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(crate) struct Pace {
    in_flight: usize,
    /// While a transfer is in flight, the start of the time that is not in `busy_time` yet.
    busy_since: Option<Instant>,
    busy_time: Duration,
    bytes: u64,
}

impl Pace {
    pub fn begin_transfer(&mut self, now: Instant) {
        self.in_flight += 1;
        self.busy_since.get_or_insert(now);
    }

    pub fn end_transfer(&mut self, bytes: u64, now: Instant) {
        self.busy_time = self.busy_time_at(now);
        self.bytes += bytes.max(MIN_TRANSFER_BYTES);
        self.in_flight -= 1;
        self.busy_since = (self.in_flight > 0).then_some(now);
        if self.busy_time > HORIZON.0 || self.bytes > HORIZON.1 {
            (self.busy_time, self.bytes) = (self.busy_time / 2, self.bytes / 2);
        }
    }

    /// It rises for as long as a disk hangs.
    pub fn nanos_per_byte(&self, now: Instant) -> f64 {
        (self.busy_time_at(now) + PRIOR.0).as_nanos() as f64 / (self.bytes + PRIOR.1) as f64
    }

    fn busy_time_at(&self, now: Instant) -> Duration {
        let running = self.busy_since.map(|since| now.saturating_duration_since(since));
        self.busy_time + running.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    /// Each round has four overlapping transfers of 1 MB in `millis`, and then an idle second.
    fn run(pace: &mut Pace, now: &mut Instant, rounds: usize, millis: u32) -> f64 {
        for _ in 0..rounds {
            (0..4).for_each(|_| pace.begin_transfer(*now));
            (1..=4).for_each(|nth| pace.end_transfer(1_000_000, *now + MILLI * millis * nth / 4));
            *now += MILLI * (millis + 1000);
        }
        pace.nanos_per_byte(*now)
    }

    #[test]
    fn only_busy_time_counts_and_the_pace_follows_a_change() {
        let (pace, now) = (&mut Pace::default(), &mut Instant::now());
        assert!((9.5..10.5).contains(&run(pace, now, 100, 40)));
        assert!((0.9..1.1).contains(&run(pace, now, 500, 4)));
    }

    #[test]
    fn a_disk_that_hangs_seems_ever_slower() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        pace.begin_transfer(now);
        assert!(pace.nanos_per_byte(now) < 1.0 && pace.nanos_per_byte(now + MILLI * 200) > 100.0);
    }
}
