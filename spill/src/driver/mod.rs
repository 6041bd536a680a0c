//! Runs a chain of operators as one future.
//!
//! The scheduler decides who frees memory, the driver when, and the operator how. On each turn the
//! driver first serves revocations, then makes one call: it pushes a waiting batch, or pulls. It
//! moves towards the end of the chain with each batch, and back when an operator needs input.

mod async_operator;
mod context;
mod counters;
mod operator;
mod scratch;
mod slot;

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

pub use async_operator::{AsyncOperator, Port, Spillable};
pub use context::{Freeing, OperatorContext, Phase};
use memweir_tracker::{Stage, Task, Worker};
pub use operator::{Operator, Pull, Revocation};
use slot::{Blocked, Slot};

use crate::error::Error;
use crate::latch::{Latch, LatchGuard, defer_count_downs};

/// How long a driver keeps its executor's thread before it lets other futures run.
const TIME_SLICE: Duration = Duration::from_millis(5);

const ABANDONED: Error =
    Error::Driver("one of the task's drivers was dropped, or panicked, before its end");

/// A future that moves batches of type `B` through a chain of operators. Spawn it on any executor,
/// but do not poll it from a thread-local's destructor.
///
/// If it fails, panics or is dropped unfinished, it cancels its task, and the task's other drivers
/// end with the same error. To end it early without that, see [`stop_on`](Self::stop_on).
///
/// ```
/// use memweir_spill::{AsyncOperator, Driver};
/// use memweir_tracker::{MemoryManager, TaskKind};
///
/// let manager = MemoryManager::with_budget(1 << 20)?;
/// let task = manager.task(TaskKind::Query, "sum").start()?;
/// let mut driver = Driver::<Vec<u32>>::new(&task, Vec::len);
/// driver.add(&task.stage("scan"), |context| {
///     AsyncOperator::new(&context, async |mut port| {
///         port.send(vec![1, 2, 3]).await;
///         Ok(())
///     })
/// });
/// driver.add(&task.stage("check"), |context| {
///     AsyncOperator::new(&context, async |mut port| {
///         assert_eq!(port.recv().await, Some(vec![1, 2, 3]));
///         assert_eq!(port.recv().await, None);
///         Ok(())
///     })
/// });
/// futures::executor::block_on(driver)?;
/// assert_eq!(task.profile().operators[1].input_rows, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "futures do nothing unless polled"]
pub struct Driver<B> {
    /// Finished operators leave from the front.
    slots: VecDeque<Slot<B>>,
    /// The contexts of finished operators, whose I/O may still hold memory.
    draining: Vec<OperatorContext>,
    /// The latches that it keeps closed until it ends.
    guards: Vec<LatchGuard>,
    worker: Option<Worker>,
    task: Task,
    gates: Vec<Latch>,
    stops: Vec<Latch>,
    is_among_peers: bool,
    rows: fn(&B) -> usize,
    /// The slot whose turn it is. `None` until every operator has its minimum.
    current: Option<usize>,
    /// When the last call ended, or this poll began. The next call is timed from here.
    clock: Instant,
}

// Nothing is pinned in place: the futures that it holds are boxed.
impl<B> Unpin for Driver<B> {}

impl<B> Driver<B> {
    /// A driver with no operators yet. `rows` counts a batch for the profile.
    pub fn new(task: &Task, rows: fn(&B) -> usize) -> Self {
        Self {
            slots: VecDeque::new(),
            draining: Vec::new(),
            guards: Vec::new(),
            worker: Some(task.worker()),
            task: task.clone(),
            gates: Vec::new(),
            stops: Vec::new(),
            is_among_peers: false,
            rows,
            current: None,
            clock: Instant::now(),
        }
    }

    /// Appends an instance of `stage`, which `make` builds from its context.
    pub fn add<O: Operator<B> + 'static>(
        &mut self,
        stage: &Stage,
        make: impl FnOnce(OperatorContext) -> O,
    ) -> &mut Self {
        let context = OperatorContext::in_driver(stage, self.task.forces_spill());
        let operator = context.tracker().in_scope(|| Box::new(make(context.clone())));
        self.slots.push_back(Slot::new(stage, context, operator));
        self
    }

    /// Holds the driver back until `latch` opens. It takes no memory before that, but its
    /// operators can be revoked, which covers state that earlier drivers have left for them.
    pub fn start_after(&mut self, latch: &Latch) -> &mut Self {
        self.gates.push(latch.clone());
        self
    }

    /// Ends the driver as soon as `latch` opens, with no error and no harm to its task. It is for
    /// work whose result nobody wants any more, as under a `LIMIT`.
    ///
    /// Give the same latch to all drivers that share state, and discard what they give after it
    /// has opened.
    pub fn stop_on(&mut self, latch: &Latch) -> &mut Self {
        self.stops.push(latch.clone());
        self
    }

    /// Says that its input comes from, and its output goes to, other workers of its task. A wait for
    /// those then leaves it [idle](Worker::idle), so that a task that is stuck fails without a long wait.
    pub fn among_peers(&mut self) -> &mut Self {
        self.is_among_peers = true;
        self
    }

    /// Keeps `latch` closed until this driver has ended and given its memory back.
    pub fn hold(&mut self, latch: &Latch) -> &mut Self {
        self.guards.push(latch.guard());
        self
    }

    /// The sum of its operators' minimums and workspaces, and of what it took to build them. Ask
    /// before it runs.
    pub fn minimum_bytes(&self) -> usize {
        self.slots.iter().fold(0, |sum, slot| sum.saturating_add(slot.held_bytes()))
    }

    fn run(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let start = Instant::now();
        self.clock = start;
        // Registering takes a lock that all of the task's drivers share, so the turns only read.
        self.stops.iter().for_each(|stop| _ = stop.poll_open(cx));
        while !self.slots.is_empty() {
            Error::of(&self.task).map_or(Ok(()), Err)?;
            if self.is_stopped() {
                self.draining.extend(self.slots.drain(..).map(|slot| slot.context.clone()));
                break;
            }
            if let Some(blocked) = self.guarded_turn(cx)? {
                // State that is shared with other drivers may have changed since its last call.
                self.slots.iter().for_each(Slot::report_revocable);
                // Even a blocked driver must wake for a revocation.
                if !self.slots.iter().any(|slot| slot.watch_for_request(cx)) {
                    // Blocks in flight are about to free memory, so the task is not stuck yet.
                    if (blocked == Blocked::InTask || self.is_among_peers)
                        && self.poll_io(cx).is_ready()
                        && let Some(worker) = &self.worker
                    {
                        if blocked == Blocked::InTask { worker.park() } else { worker.idle() }
                    }
                    return Poll::Pending;
                }
            }
            if self.clock - start >= TIME_SLICE {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        // Another driver's failure opens latches too, so the last turns may have had partial input.
        Error::of(&self.task).map_or(Ok(()), Err)?;
        self.poll_io(cx).map(Ok)
    }

    /// Is ready when no block of its operators, past or present, is in flight.
    fn poll_io(&self, cx: &mut Context<'_>) -> Poll<()> {
        for context in self.slots.iter().map(|slot| &slot.context).chain(&self.draining) {
            if let Ok(space) = context.space() {
                // A failed write is reported to whoever writes next, or reads the block.
                let _ = ready!(space.poll_drain(cx, 0));
            }
        }
        Poll::Ready(())
    }

    /// Takes a turn. An error or a panic cancels the task before any dropped guard opens its latch.
    fn guarded_turn(&mut self, cx: &mut Context<'_>) -> Result<Option<Blocked>, Error> {
        let _deferred = defer_count_downs();
        match panic::catch_unwind(AssertUnwindSafe(|| self.turn(cx))) {
            // A stop latch may have ended its input, or another driver, in the middle of the turn.
            Ok(Err(_)) if self.is_stopped() => Ok(None),
            Ok(result) => result.map_err(|error| error.fail(&self.task)),
            Err(payload) => {
                ABANDONED.fail(&self.task);
                panic::resume_unwind(payload)
            }
        }
    }

    fn is_stopped(&self) -> bool {
        self.stops.iter().any(Latch::is_open)
    }

    /// Serves revocations and makes one call, or says what it has to wait for.
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<Option<Blocked>, Error> {
        let mut is_revoking = false;
        for slot in self.slots.iter_mut().filter(|slot| slot.has_revocation()) {
            is_revoking |= slot.poll_revocation(&mut self.clock, cx)?.is_pending();
        }
        match self.current {
            _ if is_revoking => Ok(Some(Blocked::Externally)),
            None => self.start(cx),
            Some(at) => Ok(self.poll_slot(at, cx)?.is_pending().then(|| self.slots[at].blocked)),
        }
    }

    fn start(&mut self, cx: &mut Context<'_>) -> Result<Option<Blocked>, Error> {
        self.gates.retain(|gate| gate.poll_open(cx).is_pending());
        self.slots.iter().for_each(Slot::report_revocable);
        if !self.gates.is_empty() {
            return Ok(Some(Blocked::InTask));
        }
        for slot in &mut self.slots {
            if slot.poll_start(cx)?.is_pending() {
                return Ok(Some(Blocked::InTask));
            }
        }
        self.current = Some(self.slots.len() - 1);
        Ok(None)
    }

    fn poll_slot(&mut self, index: usize, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let slot = &mut self.slots[index];
        if ready!(slot.poll_push(self.rows, &mut self.clock, cx))? {
            slot.has_fresh_input = self.task.forces_spill();
            return Poll::Ready(Ok(()));
        }
        match ready!(slot.poll_pull(self.rows, &mut self.clock, cx))? {
            Pull::Batch(batch) => {
                if let Some(next) = self.slots.get_mut(index + 1) {
                    (next.input, self.current) = (Some(batch), Some(index + 1));
                }
            }
            Pull::NeedsInput => {
                slot.force_revocation |= std::mem::take(&mut slot.has_fresh_input);
                let ended = Error::Driver("an operator asked for input that it cannot get");
                self.current = Some(index.checked_sub(1).ok_or(ended)?);
            }
            Pull::Done => {
                self.draining.extend(self.slots.drain(..=index).map(|slot| slot.context.clone()));
                (self.current, self.clock) = (Some(0), Instant::now());
                self.slots.front_mut().map_or(Ok(()), Slot::end_input)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Frees its memory, and only then opens the latches that it holds.
    fn release(&mut self) {
        self.slots.clear();
        self.draining.clear();
        self.guards.clear();
        self.worker = None;
    }
}

impl<B> Future for Driver<B> {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let waker = self.worker.as_ref().map(|worker| worker.resume(cx.waker()));
        let cx = &mut Context::from_waker(waker.as_ref().unwrap_or(cx.waker()));
        let result = ready!(self.run(cx)).map_err(|error| error.fail(&self.task));
        self.stops.iter().for_each(|stop| stop.forget(cx.waker()));
        self.release();
        Poll::Ready(result)
    }
}

impl<B> Drop for Driver<B> {
    fn drop(&mut self) {
        if !self.slots.is_empty() && !self.is_stopped() {
            ABANDONED.fail(&self.task);
        }
    }
}

debug_fields!(Driver<B>, |driver| task: driver.task, operators: driver.slots.len());
