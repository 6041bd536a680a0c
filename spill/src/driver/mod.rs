//! Runs a chain of operators as one future.
//!
//! The scheduler decides who frees memory, the driver when, and the operator how. On each turn the
//! driver first serves revocations, then makes one call: it pushes a waiting batch, or pulls. It
//! moves towards the end of the chain with each batch, and back when an operator needs input.

mod async_operator;
mod context;
mod operator;
mod slot;

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

pub use async_operator::{AsyncOperator, Port, Spillable};
pub use context::OperatorContext;
use memweir_tracker::Worker;
pub use operator::{Operator, Pull, Revocation};
use slot::{Blocked, Slot};

use crate::error::Error;
use crate::latch::{Latch, LatchGuard};
use crate::task::{Stage, Task};

/// How long a driver keeps its executor's thread before it lets other futures run.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// A future that moves batches of type `B` through a chain of operators. Spawn it on any executor.
///
/// If it fails, panics or is dropped unfinished, it cancels its task, and the task's other drivers
/// end with the same error.
#[must_use = "futures do nothing unless polled"]
pub struct Driver<B> {
    /// Finished operators leave from the front.
    slots: VecDeque<Slot<B>>,
    finished: Vec<LatchGuard>,
    worker: Option<Worker>,
    task: Task,
    gates: Vec<Latch>,
    rows: fn(&B) -> usize,
    /// The slot whose turn it is. `None` until every operator has its minimum.
    current: Option<usize>,
}

// Nothing is pinned in place: the futures that it holds are boxed.
impl<B> Unpin for Driver<B> {}

impl<B> Driver<B> {
    /// A driver with no operators yet. `rows` counts a batch for the profile.
    pub fn new(task: &Task, rows: fn(&B) -> usize) -> Self {
        Self {
            slots: VecDeque::new(),
            finished: Vec::new(),
            worker: Some(task.worker()),
            task: task.clone(),
            gates: Vec::new(),
            rows,
            current: None,
        }
    }

    /// Appends an instance of `stage`, which `make` builds from its context.
    pub fn add<O: Operator<B> + 'static>(
        &mut self,
        stage: &Stage,
        make: impl FnOnce(OperatorContext) -> O,
    ) -> &mut Self {
        let context = stage.context();
        let operator = context.tracker().in_scope(|| Box::new(make(context.clone())));
        self.slots.push_back(Slot::new(context, operator));
        self
    }

    /// Holds the driver back until `latch` opens. It takes no memory before that, but its
    /// operators can be revoked, which covers state that earlier drivers have left for them.
    pub fn start_after(&mut self, latch: &Latch) -> &mut Self {
        self.gates.push(latch.clone());
        self
    }

    /// Keeps `latch` closed until this driver has ended and given its memory back.
    pub fn hold(&mut self, latch: &Latch) -> &mut Self {
        self.finished.push(latch.guard());
        self
    }

    /// The sum of its operators' minimums and workspaces.
    pub fn minimum_bytes(&self) -> usize {
        self.slots.iter().fold(0, |sum, slot| sum.saturating_add(slot.held_bytes()))
    }

    fn run(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let start = Instant::now();
        while !self.slots.is_empty() {
            self.task.failure().map_or(Ok(()), Err)?;
            let mut is_revoking = false;
            for slot in &mut self.slots {
                is_revoking |= slot.poll_revocation(cx)?.is_pending();
            }
            let blocked = if is_revoking { Some(Blocked::Outside) } else { self.step(cx)? };
            if let Some(blocked) = blocked {
                // Even a blocked driver must wake for a revocation.
                if self.slots.iter().any(|slot| slot.watch_for_request(cx)) {
                    continue;
                }
                if let (Blocked::Inside, Some(worker)) = (blocked, &self.worker) {
                    worker.park();
                }
                return Poll::Pending;
            }
            if start.elapsed() >= TIME_SLICE {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        // A peer's failure opens latches too, so what was done since may rest on partial input.
        Poll::Ready(self.task.failure().map_or(Ok(()), Err))
    }

    /// Makes one call, or says what it has to wait for.
    fn step(&mut self, cx: &mut Context<'_>) -> Result<Option<Blocked>, Error> {
        let Some(index) = self.current else { return self.start(cx) };
        Ok(self.poll_slot(index, cx)?.is_pending().then(|| self.slots[index].blocked))
    }

    fn start(&mut self, cx: &mut Context<'_>) -> Result<Option<Blocked>, Error> {
        self.gates.retain(|gate| gate.poll_open(cx).is_pending());
        self.slots.iter().for_each(Slot::publish);
        if !self.gates.is_empty() {
            return Ok(Some(Blocked::Inside));
        }
        for slot in &mut self.slots {
            if slot.poll_start(cx)?.is_pending() {
                return Ok(Some(Blocked::Inside));
            }
        }
        self.current = Some(self.slots.len() - 1);
        Ok(None)
    }

    fn poll_slot(&mut self, index: usize, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let slot = &mut self.slots[index];
        if ready!(slot.poll_push(self.rows, cx))? {
            slot.has_fresh_input = self.task.forces_spill();
            return Poll::Ready(Ok(()));
        }
        match ready!(slot.poll_pull(self.rows, cx))? {
            Pull::Batch(batch) => {
                if let Some(next) = self.slots.get_mut(index + 1) {
                    (next.input, self.current) = (Some(batch), Some(index + 1));
                }
            }
            Pull::NeedsInput => {
                slot.force_revocation = std::mem::take(&mut slot.has_fresh_input);
                let ended = Error::Driver("an operator asked for input that it cannot get");
                self.current = Some(index.checked_sub(1).ok_or(ended)?);
            }
            Pull::Done => {
                self.slots.drain(..=index);
                self.current = Some(0);
                self.slots.front_mut().map_or(Ok(()), Slot::end_input)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Gives everything back, and only then lets the next drivers start.
    fn release(&mut self) {
        self.slots.clear();
        self.finished.clear();
        self.worker = None;
    }
}

impl<B> Future for Driver<B> {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let waker = self
            .worker
            .as_ref()
            .map_or_else(|| cx.waker().clone(), |worker| worker.resume(cx.waker()));
        let result = ready!(self.run(&mut Context::from_waker(&waker)))
            .map_err(|error| self.task.fail(error));
        self.release();
        Poll::Ready(result)
    }
}

impl<B> Drop for Driver<B> {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            self.task.fail(Error::Driver(
                "one of the task's drivers was dropped, or panicked, before its end",
            ));
        }
    }
}

impl<B> fmt::Debug for Driver<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("task", &self.task)
            .field("operators", &self.slots.len())
            .finish()
    }
}
