//! One scope of a task: the task's own, or a tracker's.

use std::sync::Arc;

use super::{TaskCore, push_weak};
use crate::account::{AccountPin, MAX_REPORTED_BYTES};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

pub(crate) struct Scope {
    pub(crate) account: Arc<AccountPin>,
    pub(crate) task: Arc<TaskCore>,
    pub(crate) label: Arc<str>,
    /// The tracker that this one was created under. `None` directly under the task.
    pub(crate) parent: Option<Arc<Scope>>,
    manual_bytes: AtomicUsize,
}

impl Scope {
    pub(crate) fn of_task(task: Arc<TaskCore>) -> Arc<Self> {
        let (account, label) = (Arc::clone(&task.account), Arc::clone(&task.label));
        Self { account, task, label, parent: None, manual_bytes: AtomicUsize::new(0) }.open()
    }

    pub(crate) fn open_tracker(self: &Arc<Self>, label: &str) -> Arc<Self> {
        let tracker = Self {
            account: Arc::new(AccountPin::open_tracker(&self.account)),
            task: Arc::clone(&self.task),
            label: label.into(),
            parent: (!self.task.owns(&self.account)).then(|| Arc::clone(self)),
            manual_bytes: AtomicUsize::new(0),
        }
        .open();
        push_weak(&mut self.task.trackers.lock(), &tracker);
        tracker
    }

    fn open(self) -> Arc<Self> {
        let task = **self.task.account;
        for account in [task, task.root()] {
            account.bookkeeping_bytes.fetch_add(self.bookkeeping_bytes(), Relaxed);
        }
        // Generously, since a host's own state for each task may be outside any scope too.
        task.root().bytes_until_sample.fetch_sub(4 * self.bookkeeping_bytes() as isize, Relaxed);
        Arc::new(self)
    }

    /// About what memweir keeps for the scope, in the process's account.
    fn bookkeeping_bytes(&self) -> usize {
        (1 << 10) + self.label.len()
    }

    /// Changes the bytes that are counted by hand, and returns the change.
    pub(crate) fn update_manual(&self, update: impl Fn(usize) -> usize) -> isize {
        let update = |old| update(old).min(MAX_REPORTED_BYTES);
        let (Ok(old) | Err(old)) =
            self.manual_bytes.fetch_update(Relaxed, Relaxed, |old| Some(update(old)));
        let change = update(old) as isize - old as isize;
        self.account.add_used(change);
        change
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        for account in [**self.task.account, self.task.account.root()] {
            account.bookkeeping_bytes.fetch_sub(self.bookkeeping_bytes(), Relaxed);
        }
        // No handle is left that could release these.
        self.account.add_used(-(self.manual_bytes.load(Relaxed) as isize));
    }
}
