//! Each thread's stack of entered scopes. The top one owns what the thread allocates.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use super::counters::Counters;
use super::table::{GuardPin, PROCESS, account, process_account};
use super::{Account, Demand};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{constructor, per_thread};

/// Scopes nested deeper than this make the stack allocate.
const INLINE_DEPTH: usize = 32;

/// Has no destructor, so the allocator can use it until the thread's very last free.
pub(super) struct ThreadScopes {
    pub(super) owner: Cell<u32>,
    /// The account of the owner's task, if it has one.
    pub(super) task: Cell<Option<&'static Account>>,
    /// Without them, every change goes to the accounts directly.
    pub(super) counters: Cell<Option<&'static Counters>>,
    number: Cell<usize>,
    stack: RefCell<ManuallyDrop<SmallVec<[&'static Account; INLINE_DEPTH]>>>,
}

per_thread! {
    static THREAD: ThreadScopes = ThreadScopes::new();
}

#[inline(always)]
pub(super) fn with_thread<R>(use_it: impl FnOnce(&ThreadScopes) -> R) -> R {
    THREAD.with(use_it)
}

impl ThreadScopes {
    constructor! {
        fn new() -> Self {
            Self {
                owner: Cell::new(PROCESS),
                task: Cell::new(None),
                counters: Cell::new(None),
                number: Cell::new(0),
                stack: RefCell::new(ManuallyDrop::new(SmallVec::new_const())),
            }
        }
    }

    #[inline]
    fn switch_to(&self, account: &'static Account) {
        if let Some(counters) = self.counters.get() {
            counters.switch_to(account);
        }
        self.owner.set(account.owner());
        self.task.set((!account.is_fixed()).then(|| account.task()));
    }

    #[inline]
    fn push(&self, account: &'static Account) {
        let mut stack = self.stack.borrow_mut();
        if stack.len() == stack.capacity() {
            // The stack's own memory belongs to no task.
            self.switch_to(process_account());
        }
        stack.push(account);
        self.switch_to(account);
    }

    /// Guards may be dropped in any order, so `account` need not be on top.
    #[inline]
    fn remove(&self, account: &Account) {
        let mut stack = self.stack.borrow_mut();
        let is_it = |entered: &&Account| std::ptr::eq(*entered, account);
        if stack.last().is_some_and(is_it) {
            stack.pop();
        } else if let Some(index) = stack.iter().rposition(is_it) {
            stack.remove(index);
        }
        if stack.spilled() && stack.is_empty() {
            stack.shrink_to_fit();
        }
        self.switch_to(stack.last().copied().unwrap_or_else(process_account));
    }
}

/// Adds what this thread has counted to the accounts.
#[inline]
pub(crate) fn flush() {
    if let Some(counters) = with_thread(|thread| thread.counters.get()) {
        counters.flush();
    }
}

/// A small number that is the same for all calls on one thread, and consecutive for new threads.
#[inline]
pub(crate) fn thread_number() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    with_thread(|thread| {
        if thread.number.get() == 0 {
            thread.number.set(NEXT.fetch_add(1, Relaxed));
        }
        thread.number.get()
    })
}

/// The account that the calling thread charges, if it is in a task.
pub(crate) fn current_scope() -> Option<&'static Account> {
    with_thread(|thread| thread.task.get().map(|_| thread.owner.get())).and_then(account)
}

/// Whether the calling thread's scope may allocate `bytes` with no help from the arbiter.
#[inline]
pub(crate) fn is_admitted_at_once(bytes: usize) -> bool {
    let (Some(task), counters) = with_thread(|thread| (thread.task.get(), thread.counters.get()))
    else {
        return true;
    };
    let own_bytes = counters.map_or(0, Counters::own_bytes);
    // A size for which no sample is due is under `isize::MAX`, so the sum cannot overflow.
    !task.cancelled.load(Relaxed)
        && !task.root().is_sample_due(bytes)
        && (task.has_ample_room(bytes + own_bytes.max(0) as usize) || fits(bytes, own_bytes))
}

#[inline(never)]
fn fits(bytes: usize, own_bytes: isize) -> bool {
    let wanted = bytes.saturating_add_signed(own_bytes);
    current_scope().is_none_or(|scope| scope.shortage(wanted, Demand::Allocation).is_none())
}

/// Keeps the calling thread in a scope until it is dropped.
///
/// It cannot be sent to another thread. Do not hold one across an `await`: use
/// [`tracked`](crate::TrackedFutureExt::tracked).
///
/// ```compile_fail
/// fn send(_: impl Send) {}
/// fn hand_over(tracker: &memweir_tracker::MemTracker) {
///     send(tracker.enter());
/// }
/// ```
#[derive(Debug)]
#[must_use = "the scope ends when the guard is dropped"]
pub struct Entered<'a> {
    account: &'a Account,
    pin: GuardPin,
    not_send: PhantomData<*const ()>,
}

impl<'a> Entered<'a> {
    #[inline]
    pub(crate) fn new(account: &'static Account) -> Self {
        // The borrow is not enough: a forgotten guard must keep its id from being reused.
        let pin = account.pin_guard(with_thread(|thread| std::ptr::from_ref(thread).addr()));
        with_thread(|thread| thread.push(account));
        Self { account, pin, not_send: PhantomData }
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        with_thread(|thread| thread.remove(self.account));
        self.account.unpin_guard(self.pin);
    }
}

/// Runs `work` in an account that needs no pin, or that the caller has pinned.
#[inline]
pub(crate) fn in_scope<R>(account: &'static Account, work: impl FnOnce() -> R) -> R {
    struct Leave(&'static Account);
    impl Drop for Leave {
        #[inline]
        fn drop(&mut self) {
            with_thread(|thread| thread.remove(self.0));
        }
    }
    with_thread(|thread| thread.push(account));
    let _leave = Leave(account);
    work()
}

/// Runs `work` outside every task, so that what it allocates is charged to the process.
///
/// Use it for what a task sets up on behalf of everyone, such as a lazily built global.
pub fn untracked<R>(work: impl FnOnce() -> R) -> R {
    in_scope(process_account(), work)
}
