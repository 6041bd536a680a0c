//! One reader's completion queue. Reads end in any order, and are taken in the order they began.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_channel::oneshot::{self, Canceled, Receiver};

use super::space::SpillSpace;
use crate::storage::io::Outcome;
use crate::storage::thread::contain_panic;

pub(super) struct CompletionQueue {
    /// The space that the reader works for, which need not be the one that wrote the blocks.
    pub space: SpillSpace,
    /// Each read that has not been taken, with the memory of its block.
    reads: VecDeque<(Receiver<Outcome>, usize)>,
}

impl CompletionQueue {
    pub fn new(space: SpillSpace) -> Self {
        Self { space, reads: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.reads.len()
    }

    /// Adds a read into a block of `memory_bytes`, and returns the callback that completes it.
    pub fn push(&mut self, memory_bytes: usize) -> impl FnOnce(Outcome) + use<> {
        let (space, (sender, receiver)) = (self.space.clone(), oneshot::channel());
        self.reads.push_back((receiver, memory_bytes));
        let discard = move |unwanted| space.end_in_flight(unwanted, memory_bytes);
        move |outcome| contain_panic(|| sender.send(outcome).unwrap_or_else(discard))
    }

    /// Takes the oldest read, which must exist. It is `Canceled` only if an I/O thread panicked.
    pub fn poll_pop(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outcome, Canceled>> {
        let outcome = ready!(Pin::new(&mut self.reads[0].0).poll(cx));
        self.reads.pop_front();
        Poll::Ready(outcome)
    }
}

impl Drop for CompletionQueue {
    /// The kernel may still be filling some blocks, so each counts as in flight until it is freed:
    /// here if it has arrived, or else by its callback, which finds the channel closed.
    fn drop(&mut self) {
        for (receiver, memory_bytes) in &mut self.reads {
            self.space.begin_in_flight(*memory_bytes);
            receiver.close();
            if let Ok(Some(unwanted)) = receiver.try_recv() {
                self.space.end_in_flight(unwanted, *memory_bytes);
            }
        }
    }
}
