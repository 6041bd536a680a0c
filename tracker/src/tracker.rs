//! [`MemTracker`]: a scope that bytes are charged to.

use std::fmt;
use std::sync::Arc;

use crate::account::{AccountPin, Demand, UNLIMITED, account};
use crate::error::MemoryError;
use crate::limiter::Running;
use crate::reservation::{Reservation, Reserve};
use crate::revocable::Revocable;
use crate::scope::{self, Entered, untracked, with_thread};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Task, push_weak};
use crate::worker::Worker;

/// One scope of a task: the task's own, or a tracker's.
pub(crate) struct Node {
    pub(crate) account: Arc<AccountPin>,
    pub(crate) task: Arc<Task>,
    pub(crate) label: Arc<str>,
    /// The tracker that this one was created under. `None` directly under the task.
    pub(crate) parent: Option<Arc<Node>>,
    pub(crate) manual_bytes: AtomicUsize,
}

impl Node {
    pub(crate) fn open(
        account: Arc<AccountPin>,
        task: Arc<Task>,
        label: Arc<str>,
        parent: Option<Arc<Node>>,
    ) -> Arc<Self> {
        let node =
            Arc::new(Self { account, task, label, parent, manual_bytes: AtomicUsize::new(0) });
        *node.account.node.lock() = Arc::downgrade(&node);
        node
    }

    fn is_task(&self) -> bool {
        Arc::ptr_eq(&self.account, &self.task.account)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Nobody is left to release these.
        self.account.add_used(-(self.manual_bytes.load(Relaxed) as isize));
    }
}

/// Marks a hot spot of a task, such as one operator's hash table.
///
/// What a thread allocates while it is in a tracker's scope is charged to the tracker, to the
/// trackers that it was created under, and to its task. A free credits the same ones, wherever and
/// whenever it happens. A [`MemLimiter`](crate::MemLimiter) has all of these methods too.
///
/// Figures are exact while no thread is in a scope. Otherwise each thread may hold back one batch:
/// 1/256 of the tightest limit over the task, and between 1 KiB and 1 MiB. It may also have
/// up to 4 KiB of small frees still to report.
#[derive(Clone)]
pub struct MemTracker {
    pub(crate) node: Arc<Node>,
    /// Set in a limiter, where it keeps the task from ending.
    pub(crate) _running: Option<Arc<Running>>,
}

impl MemTracker {
    /// The scope that the calling thread is in, if any.
    pub fn current() -> Option<Self> {
        // Outside a task this takes no lock, since all such threads would share one.
        let owner = with_thread(|thread| thread.task.get().map(|_| thread.owner.get()))?;
        let node = account(owner)?.node.lock().upgrade()?;
        Some(Self { node, _running: None })
    }

    /// Creates a tracker under this one.
    pub fn tracker(&self, label: impl AsRef<str>) -> MemTracker {
        untracked(|| {
            let account = Arc::new(AccountPin::open_tracker(&self.node.account));
            let parent = (!self.node.is_task()).then(|| Arc::clone(&self.node));
            let node =
                Node::open(account, Arc::clone(&self.node.task), label.as_ref().into(), parent);
            push_weak(&mut node.task.trackers.lock(), &node);
            Self { node, _running: None }
        })
    }

    /// The label that it was created with.
    pub fn label(&self) -> &str {
        &self.node.label
    }

    /// Enters the scope until the guard is dropped.
    #[inline]
    pub fn enter(&self) -> Entered<'_> {
        Entered::new(&self.node.account)
    }

    /// Runs `work` in the scope.
    #[inline]
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        // There is no guard to forget, so this handle's own pin is enough.
        scope::in_fixed_scope(&self.node.account, work)
    }

    /// Bytes of live blocks, at their real size in the heap, plus what was counted by hand.
    pub fn used_bytes(&self) -> usize {
        self.node.account.used_bytes()
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.used_bytes().max(self.node.account.peak_bytes())
    }

    /// Bytes that are reserved, or held as a minimum, and not allocated yet.
    pub fn reserved_bytes(&self) -> usize {
        scope::flush();
        self.node.account.reserved_bytes()
    }

    /// Whether this task may spill: its own switch, its group's and its runtime's are all on.
    pub fn spill_enabled(&self) -> bool {
        self.node.task.spill
    }

    /// Counts memory that the allocator cannot see, such as a mapping or a device's.
    ///
    /// What is still counted this way when the last handle goes is released.
    pub fn consume(&self, bytes: usize) {
        self.update_manual(|old| old.saturating_add(bytes));
    }

    /// Undoes [`consume`](Self::consume), by at most what was consumed.
    pub fn release(&self, bytes: usize) {
        self.update_manual(|old| old.saturating_sub(bytes));
    }

    /// Consumes or releases so that `bytes` are counted by hand.
    pub fn set_bytes(&self, bytes: usize) {
        self.update_manual(|_| bytes);
    }

    fn update_manual(&self, update: impl Fn(usize) -> usize) {
        // The cap lets a thousand trackers at their maximum add up without overflow.
        let update = |old| update(old).min(UNLIMITED >> 10);
        let (Ok(old) | Err(old)) =
            self.node.manual_bytes.fetch_update(Relaxed, Relaxed, |old| Some(update(old)));
        let change = update(old) as isize - old as isize;
        self.node.account.add_used(change);
        if change < 0 {
            self.node.task.manager.notify();
        }
    }

    /// Reserves `bytes` against the task, its group and the process, or refuses at once.
    ///
    /// A refusal gives back caches first, and asks revocable holders to spill, so a later try may
    /// succeed.
    #[inline]
    pub fn try_reserve(&self, bytes: usize) -> Result<Reservation, MemoryError> {
        Reservation::try_new(&self.node, bytes)
    }

    /// Reserves `bytes`, waiting for other holders to spill or finish if it has to.
    ///
    /// If waiting cannot help, a task is cancelled, and the error says why if it is this one.
    pub fn reserve(&self, bytes: usize) -> Reserve {
        Reserve::new(&self.node, bytes, Demand::Reservation)
    }

    /// [`reserve`](Self::reserve) for a thread that may block.
    ///
    /// The thread must not be the one that serves a [`Revocable`], which could then not make room.
    pub fn reserve_blocking(&self, bytes: usize) -> Result<Reservation, MemoryError> {
        crate::sync::block_on(self.reserve(bytes))
    }

    /// Reserves `bytes` that the caller can do without, for example by spilling instead.
    ///
    /// It waits for revocation but not for other tasks, cancels nothing, and leaves the last tenth
    /// of each limit free. `None` is the refusal.
    pub fn reserve_optional(
        &self,
        bytes: usize,
    ) -> impl Future<Output = Result<Option<Reservation>, MemoryError>> + Send + use<> {
        Reserve::new(&self.node, bytes, Demand::Optional).or_none()
    }

    /// Like [`reserve_optional`](Self::reserve_optional), but it asks nobody to spill and never waits.
    pub fn try_reserve_optional(&self, bytes: usize) -> Result<Option<Reservation>, MemoryError> {
        Reservation::try_optional(&self.node, bytes)
    }

    /// Sets `bytes` aside for this scope for as long as the result lives, waiting like
    /// [`reserve`](Self::reserve).
    ///
    /// The scope's reservations and allocations come out of the minimum first. While they stay
    /// within it they never wait and are never refused.
    pub fn hold_minimum(&self, bytes: usize) -> Reserve {
        Reserve::new(&self.node, bytes, Demand::Minimum)
    }

    /// A safe point for code that does not reserve. It never waits.
    ///
    /// If measured use has passed a limit, revocable holders are asked to spill. If that cannot be
    /// enough, the task at fault is cancelled. Returns the error of a cancelled task.
    pub fn checkpoint(&self) -> Result<(), MemoryError> {
        let Node { account, task, .. } = &*self.node;
        scope::flush();
        task.check_cancelled()?;
        task.manager.sample_if_due(0);
        if account.shortage(0, Demand::Allocation).is_some() {
            task.manager.enforce(&self.node);
        }
        task.check_cancelled()
    }

    /// Declares one of several threads of work in this scope's task. See [`Worker`].
    pub fn worker(&self) -> Worker {
        Worker::new(&self.node.task)
    }

    /// Registers memory of this scope that its owner can give back on request.
    pub fn revocable(&self) -> Revocable {
        Revocable::new(&self.node)
    }

    /// The slow half of [`hook::admit`](crate::hook::admit).
    pub(crate) fn admit(&self, bytes: usize) -> Result<(), MemoryError> {
        let manager = &self.node.task.manager;
        scope::flush();
        self.node.task.check_cancelled()?;
        manager.sample_if_due(bytes);
        match manager.shortage_after_relief(&self.node, bytes, Demand::Allocation) {
            Some(shortage) => Err(manager.refuse(&self.node, bytes, shortage)),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for MemTracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemTracker")
            .field("label", &self.label())
            .field("used_bytes", &self.used_bytes())
            .finish()
    }
}
