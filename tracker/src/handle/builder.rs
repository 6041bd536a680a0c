//! [`TaskBuilder`]: how a task is described, queued and started.

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::group::WorkloadGroup;
use super::reservation::Reserve;
use super::running::Running;
use super::task::Task;
use super::tracker::MemTracker;
use super::{ManagerCore, ScopeHandle, block_on};
use crate::account::{AccountPin, UNLIMITED, untracked};
use crate::arbiter::Purpose;
use crate::error::MemoryError;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::task::{Scope, SpillCounter, TaskCore, TaskKind};

/// Storage that a task's operators spill to. memweir's `SpillStore` implements it.
pub trait SpillTarget: Send + Sync + 'static {
    /// Opens one task's share, which holds at most `quota_bytes` and reports its I/O to `counter`.
    fn open_quota(
        &self,
        quota_bytes: Option<u64>,
        counter: &SpillCounter,
    ) -> Arc<dyn Any + Send + Sync>;
}

/// A task that has not started. `Runtime::query` makes one.
#[must_use = "the task does not exist until it is started"]
pub struct TaskBuilder {
    manager: Arc<ManagerCore>,
    kind: TaskKind,
    label: Arc<str>,
    limit_bytes: usize,
    minimum_bytes: usize,
    least_minimum_bytes: Option<usize>,
    group: Option<WorkloadGroup>,
    slots: usize,
    timeout: Option<Duration>,
    overcommit: bool,
    spill: bool,
    force_spill: bool,
    spill_store: Option<Box<dyn SpillTarget>>,
    spill_quota_bytes: Option<u64>,
    heir: Option<Arc<AccountPin>>,
}

impl TaskBuilder {
    pub(crate) fn new(manager: &Arc<ManagerCore>, kind: TaskKind, label: &str) -> Self {
        Self {
            manager: Arc::clone(manager),
            kind,
            label: untracked(|| label.into()),
            limit_bytes: UNLIMITED,
            minimum_bytes: 0,
            least_minimum_bytes: None,
            group: None,
            slots: 1,
            timeout: None,
            overcommit: manager.settings.overcommit,
            spill: true,
            force_spill: manager.settings.force_spill,
            spill_store: None,
            spill_quota_bytes: None,
            heir: None,
        }
    }

    /// The most that the task may use and reserve.
    pub fn limit(self, limit_bytes: usize) -> Self {
        Self { limit_bytes, ..self }
    }

    /// Memory that is held for the task until it ends. It queues until that much is free.
    pub fn minimum(self, minimum_bytes: usize) -> Self {
        Self { minimum_bytes, least_minimum_bytes: None, ..self }
    }

    /// A [`minimum`](Self::minimum) for a task that the host may leave open and unread, such as a cursor.
    ///
    /// The task queues for the end of the range. That is halved, down to its start, while only idle
    /// tasks and leftovers are in the way. While the task is [idle](MemTracker::consumer) itself, others
    /// may take its minimum and those of its trackers. Call [`Task::recall_minimum`] before it goes on.
    ///
    /// If it starts in the scope of another such task of its group, as when a table runs a query, it
    /// waits for no turn and no slot, and its minimum is cut to what is free.
    pub fn flexible_minimum(self, bytes: RangeInclusive<usize>) -> Self {
        Self { minimum_bytes: *bytes.end(), least_minimum_bytes: Some(*bytes.start()), ..self }
    }

    /// Runs the task in a workload group, and so under the runtime that made the group.
    pub fn group(self, group: &WorkloadGroup) -> Self {
        Self { manager: Arc::clone(&group.manager), group: Some(group.clone()), ..self }
    }

    /// How many of its group's slots the task takes: one by default, and at most all of them.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots: slots.max(1), ..self }
    }

    /// Cancels the task this long after it is submitted, whether it is queued or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether the task may spill, if its group and its runtime allow it. On by default.
    pub fn spill(self, spill: bool) -> Self {
        Self { spill, ..self }
    }

    /// Whether the task may pass its own limit while there is room. The default is the runtime's.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { overcommit, ..self }
    }

    /// Revokes each operator after every input batch, for tests. The default is the runtime's.
    pub fn force_spill(self, force_spill: bool) -> Self {
        Self { force_spill, ..self }
    }

    /// Spills to `store`, such as one from `Runtime::spill_store_in`, and not to the runtime's own.
    pub fn spill_store(self, store: impl SpillTarget) -> Self {
        Self { spill_store: Some(untracked(|| Box::new(store))), ..self }
    }

    /// The most spill data that the task may have on disk.
    pub fn spill_quota(self, quota_bytes: u64) -> Self {
        Self { spill_quota_bytes: Some(quota_bytes), ..self }
    }

    /// Hands the blocks that outlive the task to `heir`, such as the task of a cache that it fills.
    ///
    /// They move when the task's last handle and tracker are gone, and then count against the heir's limit.
    pub fn leftovers_to(self, heir: &MemTracker) -> Self {
        Self { heir: Some(Arc::clone(&heir.handle.scope.account)), ..self }
    }

    /// Starts the task, and blocks while it is queued.
    pub fn start(self) -> Result<Task, MemoryError> {
        block_on(self.start_async())
    }

    /// Starts the task once its group has a slot for it and its minimum is free.
    ///
    /// Fails if the task times out in the queue, if no active task could free its minimum, or if so
    /// many tasks are alive that the process has no room for another.
    pub async fn start_async(self) -> Result<Task, MemoryError> {
        let minimum_bytes = self.minimum_bytes;
        self.manager.arbiter.check_not_forked()?;
        let starter = self.least_minimum_bytes.and_then(|_| ScopeHandle::current());
        let (handle, mut running) = untracked(|| self.open(starter.as_deref()));
        drop(starter);
        handle.arbiter.register(&running.task)?;
        running.minimum = Some(Reserve::new(&handle, minimum_bytes, Purpose::Admission).await?);
        let running = untracked(|| Arc::new(running));
        _ = handle.running.set(Arc::downgrade(&running));
        Ok(Task::new(handle, running))
    }

    fn open(self, starter: Option<&ScopeHandle>) -> (Arc<ScopeHandle>, Running) {
        let ManagerCore { arbiter, history, settings } = &*self.manager;
        let group = self.group.map(|group| group.core);
        let (parent, leftovers) = match &group {
            Some(group) => (&group.account, &group.leftovers),
            None => (&arbiter.root.account, &arbiter.root.leftovers),
        };
        let outer = starter.map(|starter| &starter.scope.task).filter(|outer| {
            outer.is_flexible()
                && outer.group_id() == group.as_ref().map(|group| group.account.id())
        });
        let heir = self.heir.as_deref().unwrap_or(leftovers);
        let (account, now) = (Arc::new(AccountPin::open(Some(parent), Some(heir))), arbiter.now());
        // A load flushes and does not spill, so only its own switch can forbid that.
        let spill = self.spill
            && (self.kind == TaskKind::Load
                || (settings.spill && group.as_ref().is_none_or(|group| group.spill)));
        let spill_counter = SpillCounter::new(Arc::clone(&history.spilled));
        let spill_share =
            self.spill_store.map(|store| store.open_quota(self.spill_quota_bytes, &spill_counter));
        let task = Arc::new(TaskCore {
            id: arbiter.next_id(),
            kind: self.kind,
            label: self.label,
            account,
            group,
            slots: self.slots,
            spill,
            force_spill: self.force_spill && spill,
            overcommit: self.overcommit,
            has_heir: self.heir.is_some(),
            least_minimum_bytes: self.least_minimum_bytes,
            outer_id: outer.map(|outer| outer.id),
            has_lent: AtomicBool::new(false),
            submitted_at: now,
            active_at: Mutex::new(now),
            timeout: self.timeout,
            limit_bytes: AtomicUsize::new(UNLIMITED),
            excused_peak_bytes: AtomicUsize::new(0),
            paused_nanos: AtomicU64::new(0),
            spill_counter,
            cancelled: Mutex::new(None),
            heap_notes: Default::default(),
            listeners: Default::default(),
            trackers: Mutex::default(),
            workers: Mutex::default(),
            stages: Mutex::default(),
        });
        task.set_limit(self.limit_bytes, arbiter.root.limit_bytes());
        let handle = ScopeHandle::open(Scope::of_task(Arc::clone(&task)), arbiter);
        let (manager, failure) = (self.manager, OnceLock::new());
        (handle, Running { task, manager, minimum: None, spill_share, failure })
    }
}

impl fmt::Debug for TaskBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskBuilder").field("label", &self.label).finish_non_exhaustive()
    }
}
