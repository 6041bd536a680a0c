//! [`MemTracker`]: a scope that bytes are charged to.

use std::fmt;
use std::sync::Arc;

use super::reservation::{Reservation, Reserve};
use super::revocable::Revocable;
use super::running::Running;
use super::worker::Worker;
use super::{ScopeHandle, block_on};
use crate::account::{self, Account, Demand, Entered, untracked};
use crate::arbiter::Purpose;
use crate::error::MemoryError;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::Role;

/// Marks a hot spot of a task, such as one operator's hash table.
///
/// What a thread allocates while it is in a tracker's scope is charged to the tracker, to the
/// trackers that it was created under, and to its task. A free credits the same ones, wherever and
/// whenever it happens. A [`Task`](crate::Task) has all of these methods too.
///
/// Figures are exact while no thread is in a scope. Otherwise each thread may hold back one batch:
/// 1/256 of the tightest limit over the task, and between 1 KiB and 1 MiB. It may also have
/// up to 4 KiB of small frees still to report.
#[derive(Clone)]
pub struct MemTracker {
    pub(crate) handle: Arc<ScopeHandle>,
    /// Set in a task's own tracker, where it keeps the task from ending.
    pub(super) _running: Option<Arc<Running>>,
}

impl MemTracker {
    #[inline]
    fn account(&self) -> &'static Account {
        self.handle.account
    }

    /// The scope that the calling thread is in, if any.
    pub fn current() -> Option<Self> {
        Some(Self { handle: ScopeHandle::current()?, _running: None })
    }

    /// Creates a tracker under this one.
    pub fn tracker(&self, label: impl AsRef<str>) -> MemTracker {
        let ScopeHandle { scope, arbiter, .. } = &*self.handle;
        let handle = untracked(|| ScopeHandle::open(scope.open_tracker(label.as_ref()), arbiter));
        Self { handle, _running: None }
    }

    /// The same scope, in a handle that does not keep the task from ending.
    pub fn detached(&self) -> MemTracker {
        Self { handle: Arc::clone(&self.handle), _running: None }
    }

    /// The label that it was created with.
    pub fn label(&self) -> &str {
        &self.handle.scope.label
    }

    /// Enters the scope until the guard is dropped.
    #[inline]
    pub fn enter(&self) -> Entered<'_> {
        Entered::new(self.account())
    }

    /// Runs `work` in the scope.
    #[inline]
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        // There is no guard to forget, so this handle's own pin is enough.
        account::in_scope(self.account(), work)
    }

    /// Bytes of live blocks, at their real size in the heap, plus what was counted by hand.
    pub fn used_bytes(&self) -> usize {
        self.account().used_bytes()
    }

    /// The used bytes of this scope and of no scope, without what threads still hold back.
    ///
    /// It takes two loads, for code that watches for growth after every item.
    #[inline]
    pub fn flushed_and_process_bytes(&self) -> usize {
        self.account().flushed_bytes() + account::process_account().flushed_bytes()
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.used_bytes().max(self.account().peak_bytes())
    }

    /// Bytes that are reserved, or held as a minimum, and not allocated yet.
    pub fn reserved_bytes(&self) -> usize {
        account::flush();
        self.handle.arbiter.leases.close_all();
        self.account().reserved_bytes()
    }

    /// Whether this task may spill: its own switch, its group's and its runtime's are all on.
    pub fn spill_enabled(&self) -> bool {
        self.handle.scope.task.spill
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
        if self.handle.scope.update_manual(update) < 0 {
            self.handle.arbiter.notify(&self.handle.scope.task);
        }
    }

    /// Reserves `bytes` against the task, its group and the process, or refuses at once.
    ///
    /// It reclaims idle memory before it refuses, and asks revocable holders to spill, so a later try may
    /// succeed.
    #[inline]
    pub fn try_reserve(&self, bytes: usize) -> Result<Reservation, MemoryError> {
        Reservation::try_new(&self.handle, bytes)
    }

    /// Reserves `bytes`, waiting for other holders to spill or finish if it has to.
    ///
    /// If waiting cannot help, a task is cancelled, and the error says why if it is this one.
    pub fn reserve(&self, bytes: usize) -> Reserve {
        Reserve::new(&self.handle, bytes, Purpose::Work(Demand::Reservation))
    }

    /// [`reserve`](Self::reserve) for a thread that may block.
    ///
    /// The thread must not be the one that serves a [`Revocable`], which could then not make room.
    pub fn reserve_blocking(&self, bytes: usize) -> Result<Reservation, MemoryError> {
        block_on(self.reserve(bytes))
    }

    /// Reserves `bytes` that the caller can do without, for example by spilling instead.
    ///
    /// It waits for revocation but not for other tasks, cancels nothing, and leaves the last tenth
    /// of each limit free. `None` is the refusal.
    pub fn reserve_optional(
        &self,
        bytes: usize,
    ) -> impl Future<Output = Result<Option<Reservation>, MemoryError>> + Send + use<> {
        Reserve::new(&self.handle, bytes, Purpose::Work(Demand::Optional)).or_none()
    }

    /// Like [`reserve_optional`](Self::reserve_optional), but it asks nobody to spill and never waits.
    pub fn try_reserve_optional(&self, bytes: usize) -> Result<Option<Reservation>, MemoryError> {
        Reservation::try_optional(&self.handle, bytes)
    }

    /// Sets `bytes` aside for this scope for as long as the result lives, waiting like
    /// [`reserve`](Self::reserve).
    ///
    /// The scope's reservations and allocations come out of the minimum first. While they stay
    /// within it they never wait and are never refused.
    pub fn hold_minimum(&self, bytes: usize) -> Reserve {
        Reserve::new(&self.handle, bytes, Purpose::Work(Demand::Minimum))
    }

    /// A safe point for code that does not reserve. It never waits.
    ///
    /// If measured use has passed a limit, revocable holders are asked to spill. If that cannot be
    /// enough, the task at fault is cancelled. Returns the error of a cancelled task.
    pub fn checkpoint(&self) -> Result<(), MemoryError> {
        let ScopeHandle { scope, arbiter, .. } = &*self.handle;
        self.handle.begin_safe_point(0)?;
        if scope.account.shortage(0, Demand::Allocation).is_some() {
            arbiter.enforce(scope);
        }
        scope.task.check_cancelled()
    }

    /// Declares one of several threads of work in this scope's task. See [`Worker`].
    pub fn worker(&self) -> Worker {
        Worker::new(&self.handle, Role::Scheduled)
    }

    /// A worker for a stream of the task's output, which the host [polls](Worker::poll) when it likes.
    ///
    /// A task with a [flexible minimum](crate::TaskBuilder::flexible_minimum) is idle while none of
    /// its consumers is asking for output and none of its other workers runs. After two seconds of
    /// that, no other task waits for it to end.
    pub fn consumer(&self) -> Worker {
        Worker::new(&self.handle, Role::Consumer)
    }

    /// A worker for a stream from outside the task, which another worker [polls](Worker::poll) in
    /// this scope.
    ///
    /// While the stream is pending and no reservation waits in this scope, the task is not stuck,
    /// however long that takes. It is idle if none of its other workers runs.
    pub fn input(&self) -> Worker {
        Worker::new(&self.handle, Role::Input(Arc::downgrade(&self.handle.scope)))
    }

    /// Registers memory of this scope that its owner can give back on request.
    pub fn revocable(&self) -> Revocable {
        // Passing the limit is one way in which such a task is asked to spill.
        self.handle.scope.task.excused_peak_bytes.store(usize::MAX, SeqCst);
        Revocable::new(&self.handle)
    }
}

/// The safe point of a fallible allocator: may the calling thread's scope have `bytes` more?
///
/// It never waits. It may reclaim idle memory before it refuses.
#[inline]
pub fn admit(bytes: usize) -> Result<(), MemoryError> {
    if account::is_admitted_at_once(bytes) { Ok(()) } else { admit_slowly(bytes) }
}

#[cold]
fn admit_slowly(bytes: usize) -> Result<(), MemoryError> {
    let Some(handle) = ScopeHandle::current() else { return Ok(()) };
    let ScopeHandle { scope, arbiter, .. } = &*handle;
    handle.begin_safe_point(bytes)?;
    arbiter.leases.close_all();
    match arbiter.root.shortage_after_reclaim(&scope.account, bytes, Demand::Allocation) {
        Some(shortage) => Err(arbiter.refuse(&scope.task, bytes, shortage)),
        None => Ok(()),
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
