//! Where I/O threads leave blocks for one reader.
//!
//! Reads end in any order. Each has a ticket, and the reader takes them in ticket order.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};

use memweir_tracker::untracked;

use super::io::{self, Timing};
use super::{Block, SpillError, SpillSpace};
use crate::lock::Mutex;

/// A block as it was stored, not yet decrypted.
pub(super) type Delivery = Result<(Block, Timing), SpillError>;

pub(super) struct Inbox {
    /// The space that the reader works for, which need not be the one that wrote the blocks.
    pub space: SpillSpace,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// From the oldest ticket on, with `None` for each read that has not ended.
    slots: VecDeque<Option<Delivery>>,
    oldest_ticket: u64,
    /// The memory of reads that have not ended.
    in_flight_bytes: usize,
    waker: Option<Waker>,
    closed: bool,
}

impl Inbox {
    pub fn new(space: SpillSpace) -> Self {
        Self { space, state: Mutex::default() }
    }

    /// Makes room for one more read, into a block of `memory_bytes`, and returns its ticket.
    pub fn expect(&self, memory_bytes: usize) -> u64 {
        let mut state = self.state.lock();
        let ticket = state.oldest_ticket + state.slots.len() as u64;
        untracked(|| state.slots.push_back(None));
        state.in_flight_bytes += memory_bytes;
        ticket
    }

    pub fn deliver(&self, ticket: u64, memory_bytes: usize, delivery: Delivery) {
        let mut state = self.state.lock();
        if state.closed {
            drop(state);
            // Leaving a scope flushes this thread's batch of frees, so that limits see it too.
            untracked(|| drop(delivery));
            return self.space.remove_in_flight(memory_bytes);
        }
        let position = (ticket - state.oldest_ticket) as usize;
        state.slots[position] = Some(delivery);
        state.in_flight_bytes -= memory_bytes;
        let waker = state.waker.take_if(|_| position == 0);
        drop(state);
        if let Some(waker) = waker {
            io::wake(waker);
        }
    }

    /// Takes the oldest read, of which there must be one.
    pub fn poll_oldest(&self, waker: &Waker) -> Poll<Delivery> {
        let mut state = self.state.lock();
        if let Some(delivery) = state.slots.pop_front_if(|slot| slot.is_some()).flatten() {
            state.oldest_ticket += 1;
            return Poll::Ready(delivery);
        }
        let replaced = state.waker.replace(waker.clone());
        drop(state);
        drop(replaced);
        Poll::Pending
    }

    /// Frees the blocks that have arrived. The kernel may still be filling the others, so they
    /// count as the space's bytes in flight until it is done.
    pub fn close(&self) {
        let mut state = self.state.lock();
        self.space.add_in_flight(state.in_flight_bytes);
        let contents = mem::replace(&mut *state, State { closed: true, ..State::default() });
        drop(state);
        drop(contents);
    }
}
