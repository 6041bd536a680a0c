//! One scope of a task: the task's own, or a tracker's.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::{TaskCore, heap, push_weak};
use crate::account::{AccountPin, MAX_REPORTED_BYTES, untracked};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// A heap profile names a tracker by at most this many labels, the innermost ones.
const OPERATOR_LEVELS: usize = 8;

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
        let mut hasher = DefaultHasher::new();
        (self.operator_key(), label).hash(&mut hasher);
        tracker.account.sampling.operator_key.store(hasher.finish() | 1, Relaxed);
        push_weak(&mut self.task.trackers.lock(), &tracker);
        tracker
    }

    fn operator_key(&self) -> u64 {
        self.account.sampling.operator_key.load(Relaxed)
    }

    /// Has the task keep a sampled tracker's labels, since its sites may outlive it.
    pub(super) fn note_operator(&self) {
        if self.operator_key() == 0 || !self.account.sampling.has_samples.load(Relaxed) {
            return;
        }
        let path = || {
            let chain = std::iter::successors(Some(self), |scope| scope.parent.as_deref());
            let mut labels: Vec<_> =
                chain.take(OPERATOR_LEVELS).map(|scope| &*scope.label).collect();
            labels.reverse();
            heap::cut(&labels.join("/"))
        };
        untracked(|| {
            self.task.heap_notes.lock().operators.entry(self.operator_key()).or_insert_with(path);
        });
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
        self.note_operator();
        for account in [**self.task.account, self.task.account.root()] {
            account.bookkeeping_bytes.fetch_sub(self.bookkeeping_bytes(), Relaxed);
        }
        // No handle is left that could release these.
        self.account.add_used(-(self.manual_bytes.load(Relaxed) as isize));
    }
}
