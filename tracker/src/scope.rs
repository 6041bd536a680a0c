//! Each thread's stack of entered scopes. The top one owns what the thread allocates.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use crate::account::ledger::Ledger;
use crate::account::{Account, PROCESS};
use crate::sync::{constructor, per_thread};

/// Scopes nested deeper than this make the stack allocate.
const INLINE_DEPTH: usize = 32;

/// Has no destructor, so the allocator can use it until the thread's very last free.
pub(crate) struct ThreadScopes {
    pub(crate) owner: Cell<u32>,
    /// Without one, every change goes to the accounts directly.
    pub(crate) ledger: Cell<Option<&'static Ledger>>,
    stack: RefCell<ManuallyDrop<SmallVec<[u32; INLINE_DEPTH]>>>,
}

per_thread! {
    static THREAD: ThreadScopes = ThreadScopes::new();
}

#[inline(always)]
pub(crate) fn with_thread<R>(use_it: impl FnOnce(&ThreadScopes) -> R) -> R {
    THREAD.with(use_it)
}

impl ThreadScopes {
    constructor! {
        fn new() -> Self {
            Self {
                owner: Cell::new(PROCESS),
                ledger: Cell::new(None),
                stack: RefCell::new(ManuallyDrop::new(SmallVec::new_const())),
            }
        }
    }

    #[inline]
    fn switch_to(&self, owner: u32) {
        if let Some(ledger) = self.ledger.get() {
            ledger.switch_to(owner);
        }
        self.owner.set(owner);
    }

    #[inline]
    fn push(&self, owner: u32) {
        let mut stack = self.stack.borrow_mut();
        if stack.len() == stack.capacity() {
            // The stack's own memory belongs to no task.
            self.switch_to(PROCESS);
        }
        stack.push(owner);
        self.switch_to(owner);
    }

    /// Guards may be dropped in any order, so `owner` need not be on top.
    #[inline]
    fn remove(&self, owner: u32) {
        let mut stack = self.stack.borrow_mut();
        if stack.last() == Some(&owner) {
            stack.pop();
        } else if let Some(index) = stack.iter().rposition(|&entered| entered == owner) {
            stack.remove(index);
        }
        if stack.spilled() && stack.is_empty() {
            stack.shrink_to_fit();
        }
        self.switch_to(stack.last().copied().unwrap_or(PROCESS));
    }
}

/// Adds what this thread has counted to the accounts.
#[inline]
pub(crate) fn flush() {
    if let Some(ledger) = with_thread(|thread| thread.ledger.get()) {
        ledger.flush();
    }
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
    not_send: PhantomData<*const ()>,
}

impl<'a> Entered<'a> {
    #[inline]
    pub(crate) fn new(account: &'a Account) -> Self {
        // The borrow is not enough: a forgotten guard must keep its id from being reused.
        account.pin();
        with_thread(|thread| thread.push(account.id()));
        Self { account, not_send: PhantomData }
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        with_thread(|thread| thread.remove(self.account.id()));
        self.account.unpin();
    }
}

/// Runs `work` in an account that needs no pin, or that the caller has pinned.
#[inline]
pub(crate) fn in_fixed_scope<R>(owner: u32, work: impl FnOnce() -> R) -> R {
    struct Leave(u32);
    impl Drop for Leave {
        #[inline]
        fn drop(&mut self) {
            with_thread(|thread| thread.remove(self.0));
        }
    }
    with_thread(|thread| thread.push(owner));
    let _leave = Leave(owner);
    work()
}

/// Runs `work` outside every task, so that what it allocates is charged to the process.
///
/// Use it for what a task sets up on behalf of everyone, such as a lazily built global.
pub fn untracked<R>(work: impl FnOnce() -> R) -> R {
    in_fixed_scope(PROCESS, work)
}
