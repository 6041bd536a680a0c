//! Hands blocks from one driver to another, so that both work at once.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use memweir::Lock;
use memweir::spill::{Block, OperatorContext};

/// Each side that had to wait is woken once it has half of the capacity to work on, since a wake-up
/// costs far more than a block.
pub(crate) struct Relay {
    capacity_bytes: usize,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    blocks: VecDeque<Block>,
    /// With the block that the taker is working on.
    bytes: usize,
    has_been_asked: bool,
    is_complete: bool,
    is_unwanted: bool,
    giver: Option<Waker>,
    taker: Option<Waker>,
}

impl Relay {
    /// It holds less than `capacity_bytes`, and one more block.
    pub(crate) fn new(capacity_bytes: usize) -> Arc<Self> {
        Arc::new(Self { capacity_bytes, state: Lock::default() })
    }

    /// Returns once there is room for another block, and says whether one is wanted.
    pub(crate) async fn give(&self, block: Block, context: &OperatorContext) -> bool {
        let taker = {
            let state = &mut *self.state.lock();
            state.bytes += block.capacity();
            state.blocks.push_back(block);
            state.taker.take_if(|_| state.bytes >= self.capacity_bytes / 2)
        };
        wake_and_yield(taker).await;
        self.wait_until(|state| state.bytes < self.capacity_bytes, context).await
    }

    /// Returns once the taker has started, and so holds its minimum. Says whether a block is wanted.
    pub(crate) async fn wait_for_taker(&self, context: &OperatorContext) -> bool {
        self.wait_until(|state| state.has_been_asked, context).await
    }

    async fn wait_until(
        &self,
        is_ready: impl Fn(&State) -> bool,
        context: &OperatorContext,
    ) -> bool {
        let ready = poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.is_unwanted || is_ready(&state) {
                return Poll::Ready(!state.is_unwanted);
            }
            state.giver = Some(cx.waker().clone());
            Poll::Pending
        });
        context.parked_on(ready).await
    }

    /// Runs `work`. Whenever that has to wait, perhaps for memory, the taker gets what there is.
    pub(crate) async fn meanwhile<F: Future>(&self, work: F) -> F::Output {
        let mut work = pin!(work);
        poll_fn(|cx| {
            let poll = work.as_mut().poll(cx);
            if poll.is_pending() {
                let mut state = self.state.lock();
                let has_blocks = !state.blocks.is_empty();
                let taker = state.taker.take_if(|_| has_blocks);
                drop(state);
                taker.into_iter().for_each(Waker::wake);
            }
            poll
        })
        .await
    }

    pub(crate) fn complete(&self) {
        let mut state = self.state.lock();
        state.is_complete = true;
        let taker = state.taker.take();
        drop(state);
        taker.into_iter().for_each(Waker::wake);
    }
}

/// Dropping it tells the giver to stop.
pub(crate) struct Taker {
    relay: Arc<Relay>,
    current: Option<Block>,
}

impl Taker {
    pub(crate) fn new(relay: Arc<Relay>) -> Self {
        Self { relay, current: None }
    }

    pub(crate) async fn next(&mut self, context: &OperatorContext) -> Option<&Block> {
        let Relay { capacity_bytes, state } = &*self.relay;
        let freed_bytes = self.current.take().map_or(0, |block| block.capacity());
        let giver = {
            let state = &mut *state.lock();
            state.bytes -= freed_bytes;
            state.has_been_asked = true;
            state.giver.take_if(|_| state.bytes <= capacity_bytes / 2)
        };
        wake_and_yield(giver).await;
        let block = poll_fn(|cx| {
            let mut state = state.lock();
            if state.is_complete || !state.blocks.is_empty() {
                return Poll::Ready(state.blocks.pop_front());
            }
            state.taker = Some(cx.waker().clone());
            Poll::Pending
        });
        self.current = context.parked_on(block).await;
        self.current.as_ref()
    }
}

impl Drop for Taker {
    fn drop(&mut self) {
        let mut state = self.relay.state.lock();
        state.is_unwanted = true;
        let giver = state.giver.take();
        drop(state);
        giver.into_iter().for_each(Waker::wake);
    }
}

/// An executor may keep a woken task for the thread that woke it. Yielding lets another thread take one.
async fn wake_and_yield(mut peer: Option<Waker>) {
    poll_fn(|cx| match peer.take() {
        Some(peer) => {
            peer.wake();
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await;
}
