//! Whether compressing the next block would save time: a pure decision, from one operator's measurements.
//!
//! It needs two things. The operator has waited for a write lately, so the disk is the slower part.
//! And the codec costs less than the transfers that it saves. If compression ends the waits, it stops
//! until the next one, so it is used only as much as it takes to keep up.

use std::time::Duration;

/// A wait has this many bytes considered for compression.
const BYTES_PER_WAIT: usize = 4 << 20;
/// Of blocks like those that did not pay, one in this many is tried anyway, in case the data changes.
const PROBE_INTERVAL: u32 = 32;
/// The weight of the newest block in the averages.
const WEIGHT: f64 = 0.25;

/// What the codec does to each raw byte.
#[derive(Clone, Copy)]
struct Effect {
    nanos: f64,
    saved_bytes: f64,
}

/// LZ4 on rows that suit it. A disk that is too fast for this is never worth an attempt.
const GOOD: Effect = Effect { nanos: 1.5, saved_bytes: 0.6 };

impl Effect {
    /// A byte that is saved is neither written nor read.
    fn pays(self, disk_nanos_per_byte: f64) -> bool {
        self.nanos < 2.0 * self.saved_bytes * disk_nanos_per_byte
    }
}

#[derive(Default)]
pub(crate) struct Payoff {
    /// What is left of [`BYTES_PER_WAIT`].
    credit_bytes: usize,
    measured: Option<Effect>,
    skipped_blocks: u32,
}

impl Payoff {
    /// Notes that the operator has to wait for a write.
    pub fn note_wait(&mut self) {
        self.credit_bytes = BYTES_PER_WAIT;
    }

    /// Decides for the next block, which has `raw_bytes`.
    pub fn compresses(&mut self, raw_bytes: usize, disk_nanos_per_byte: impl Fn() -> f64) -> bool {
        if self.credit_bytes == 0 {
            return false;
        }
        self.credit_bytes = self.credit_bytes.saturating_sub(raw_bytes);
        let disk = disk_nanos_per_byte();
        if !GOOD.pays(disk) {
            return false;
        }
        if self.measured.is_none_or(|effect| effect.pays(disk)) {
            return true;
        }
        self.skipped_blocks = (self.skipped_blocks + 1) % PROBE_INTERVAL;
        self.skipped_blocks == 0
    }

    /// Notes that the codec took `time` for a block, and what came of it.
    pub fn note_block(&mut self, raw_bytes: usize, disk_bytes: usize, time: Duration) {
        let nanos = time.as_nanos() as f64 / raw_bytes as f64;
        let saved_bytes = raw_bytes.saturating_sub(disk_bytes) as f64 / raw_bytes as f64;
        let old = self.measured.unwrap_or(Effect { nanos, saved_bytes });
        let blend = |old: f64, new: f64| old + (new - old) * WEIGHT;
        self.measured = Some(Effect {
            nanos: blend(old.nanos, nanos),
            saved_bytes: blend(old.saved_bytes, saved_bytes),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: usize = 64 << 10;

    /// How many of 640 blocks are compressed, if the operator waits before each. The codec takes 2 ns
    /// a byte, and leaves `percent` of each block.
    fn compressed(payoff: &mut Payoff, disk_nanos_per_byte: f64, percent: usize) -> usize {
        let chosen = (0..640).filter(|_| {
            payoff.note_wait();
            let compresses = payoff.compresses(BLOCK, || disk_nanos_per_byte);
            if compresses {
                let time = Duration::from_nanos(2 * BLOCK as u64);
                payoff.note_block(BLOCK, BLOCK * percent / 100, time);
            }
            compresses
        });
        chosen.count()
    }

    #[test]
    fn nothing_is_tried_on_a_fast_disk_or_one_that_keeps_up() {
        assert_eq!(compressed(&mut Payoff::default(), 0.5, 10), 0);
        assert!(!Payoff::default().compresses(BLOCK, || 100.0));
    }

    #[test]
    fn compression_stops_soon_after_the_waits_do() {
        let mut payoff = Payoff::default();
        payoff.note_wait();
        let count = (0..1000).filter(|_| payoff.compresses(BLOCK, || 100.0)).count();
        assert_eq!(count * BLOCK, BYTES_PER_WAIT);
    }

    #[test]
    fn the_slower_the_disk_the_smaller_the_saving_that_pays() {
        let all = |disk, percent| compressed(&mut Payoff::default(), disk, percent) == 640;
        assert!(all(2.0, 40) && !all(2.0, 60) && all(10.0, 85) && !all(10.0, 95));
    }

    #[test]
    fn data_that_does_not_shrink_is_only_probed_until_it_does() {
        let payoff = &mut Payoff::default();
        assert_eq!(compressed(payoff, 10.0, 100), 20);
        assert!(compressed(payoff, 10.0, 30) > 600);
    }
}
