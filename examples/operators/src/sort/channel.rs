//! A bounded channel of merged blocks, so that one driver merges while another decodes.
//!
//! It is a [`BlockPool`] whose items are groups of blocks, because waking the other driver costs far
//! more than one block does. It holds at most [`CAPACITY_BLOCKS`] blocks, and the sender one more.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;

use futures::future::poll_immediate;
use memweir::containers::{BlockPool, Consumer, FilledBlock, FreeBlock, Producer};
use memweir::spill::{Block, Merger, OperatorContext};

use crate::error::Outcome;

const GROUPS: usize = 4;
const GROUP_BLOCKS: usize = 4;

/// How far the merge may get ahead of the driver that decodes its blocks.
pub(super) const CAPACITY_BLOCKS: usize = GROUPS * GROUP_BLOCKS;

pub(super) struct Group {
    pub(super) blocks: Vec<Block>,
    /// Tells the end of the merge from a sender that failed.
    pub(super) is_last: bool,
}

/// `block_bytes` is the size of a block that holds no oversized row.
pub(super) fn channel(block_bytes: usize) -> (Sender, Receiver) {
    let group = || Group { blocks: Vec::with_capacity(GROUP_BLOCKS), is_last: false };
    let Ok(pool) = BlockPool::try_new(GROUPS, || Ok::<_, Infallible>(group()));
    let (producer, consumer) = pool.split();
    (Sender { producer, group_bytes: GROUP_BLOCKS * block_bytes }, Receiver(consumer))
}

#[derive(Clone)]
pub(super) struct Sender {
    producer: Producer<Group>,
    group_bytes: usize,
}

impl Sender {
    /// Sends the blocks of `merger`, until it ends or the receiver is dropped.
    pub(super) async fn send_all(&self, merger: &Merger, context: &OperatorContext) -> Outcome {
        let mut open = None;
        loop {
            // A block is merged only once there is a group for it.
            let Some(group) = self.or_acquire(open.take(), context).await else { return Ok(()) };
            let mut next = pin!(merger.next_block());
            let (block, group) = match poll_immediate(&mut next).await {
                Some(block) => (block, Some(group)),
                None if group.blocks.is_empty() => (next.await, Some(group)),
                None => {
                    // The merger may be waiting for the memory that these blocks hold.
                    group.send();
                    yield_now().await;
                    (next.await, None)
                }
            };
            let block = block?;
            let Some(mut group) = self.or_acquire(group, context).await else { return Ok(()) };
            let Some(block) = block else {
                group.is_last = true;
                group.send();
                return Ok(());
            };
            group.blocks.push(block);
            let bytes: usize = group.blocks.iter().map(Block::capacity).sum();
            if bytes < self.group_bytes {
                open = Some(group);
                continue;
            }
            group.send();
            yield_now().await;
            if bytes > self.group_bytes {
                self.wait_until_empty(context).await;
            }
        }
    }

    /// `open` or else a free group. `None` means that the receiver was dropped.
    async fn or_acquire<'a>(
        &'a self,
        open: Option<FreeBlock<'a, Group>>,
        context: &OperatorContext,
    ) -> Option<FreeBlock<'a, Group>> {
        match open {
            Some(group) => Some(group),
            None => context.parked_on(pin!(self.producer.acquire())).await,
        }
    }

    /// Waits until every group is free, so that oversized blocks do not accumulate in the channel.
    async fn wait_until_empty(&self, context: &OperatorContext) {
        let mut groups = [const { None }; GROUPS];
        for group in &mut groups {
            *group = self.or_acquire(None, context).await;
        }
    }
}

#[derive(Clone)]
pub(super) struct Receiver(Consumer<Group>);

impl Receiver {
    /// The next group. The caller must drain its blocks before it drops it.
    pub(super) async fn recv(&self, context: &OperatorContext) -> FilledBlock<Group> {
        yield_now().await;
        match context.parked_on(pin!(self.0.recv())).await {
            Some(group) => group,
            // The sender failed or was stopped, which ends this driver too. Returning would pass a
            // part of the rows off as the whole result.
            None => context.parked_on(pending()).await,
        }
    }
}

/// An executor may queue a woken task on the thread that woke it. Yielding after a wake-up lets
/// another thread take one of the two drivers.
async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}
