//! The part of a workspace that grows with the operator's state.

use memweir_tracker::{Reservation, untracked};

#[derive(Debug, Default)]
pub(super) struct Scratch {
    /// Bytes of scratch for each byte of state.
    pub(super) ratio: f64,
    /// Minimums of the workspace's tracker, in the order that they were taken.
    holds: Vec<Reservation>,
}

impl Scratch {
    pub(super) fn held_bytes(&self) -> usize {
        self.holds.iter().map(Reservation::bytes).sum()
    }

    /// Gives back what `state_bytes` do not need, and returns what to hold besides.
    pub(super) fn fit(&mut self, state_bytes: impl FnOnce() -> usize) -> usize {
        let needed_bytes = match self.ratio > 0.0 {
            true => (state_bytes() as f64 * self.ratio).ceil() as usize,
            false => 0,
        };
        let mut held_bytes = self.held_bytes();
        while let Some(hold) = self.holds.pop_if(|hold| held_bytes - hold.bytes() >= needed_bytes) {
            held_bytes -= hold.bytes();
        }
        // An eighth more keeps the holds few.
        if held_bytes < needed_bytes {
            needed_bytes.saturating_add(needed_bytes / 8) - held_bytes
        } else {
            0
        }
    }

    pub(super) fn add(&mut self, hold: Reservation) {
        untracked(|| self.holds.push(hold));
    }

    pub(super) fn release(&mut self) {
        self.holds.clear();
    }
}
