//! [`MemLimiter`]: the handle of a task, and how one is started.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::account::{AccountPin, UNLIMITED};
use crate::error::{CancelReason, MemoryError};
use crate::group::WorkloadGroup;
use crate::history::TaskRecord;
use crate::manager::MemoryManager;
use crate::reservation::{Reservation, Reserve};
use crate::scope::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicU64, AtomicUsize};
use crate::task::{Task, TaskKind};
use crate::tracker::{MemTracker, Node};

/// Ends its task when the last limiter handle drops it.
pub(crate) struct Running {
    task: Arc<Task>,
    minimum: Option<Reservation>,
}

impl Drop for Running {
    fn drop(&mut self) {
        // The minimum goes first: memory held by no listed task would look lost for good.
        self.minimum = None;
        self.task.manager.end(&self.task);
    }
}

/// One task or global object: a [`MemTracker`] that may have a limit, and can be cancelled.
///
/// The task ends when the last clone is dropped. Its trackers and blocks may live on; their bytes
/// are then shown as leftovers under its label.
#[derive(Clone)]
pub struct MemLimiter(MemTracker);

impl MemLimiter {
    fn task(&self) -> &Arc<Task> {
        &self.0.node.task
    }

    /// A number that no other task of this runtime has. Older tasks have lower ones.
    pub fn id(&self) -> u64 {
        self.task().id
    }

    /// What the task is for.
    pub fn kind(&self) -> TaskKind {
        self.task().kind
    }

    /// The task's own limit.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.task().limit()
    }

    /// Changes or removes the task's own limit. A lower one acts at the task's next safe point.
    pub fn set_limit(&self, limit_bytes: Option<usize>) {
        self.task().set_limit(limit_bytes.unwrap_or(UNLIMITED));
        self.task().manager.arbitrate();
    }

    /// How long the task's reservations have waited, added up. Time in the queue is included.
    pub fn paused_time(&self) -> Duration {
        Duration::from_nanos(self.task().paused_nanos.load(Relaxed))
    }

    /// Makes the task's safe points fail from now on, and wakes whatever part of it is waiting.
    pub fn cancel(&self, why: impl fmt::Display) {
        let reason = CancelReason::Requested(untracked(|| why.to_string()));
        self.task()
            .manager
            .decide(|_, effects| self.task().cancel_because(reason, Instant::now(), effects));
        self.task().manager.arbitrate();
    }

    /// The error that the task's safe points return, if it was cancelled.
    pub fn cancellation(&self) -> Option<MemoryError> {
        self.task().check_cancelled().err()
    }

    /// The task's own scope, in a handle that does not keep the task from ending.
    pub fn detached(&self) -> MemTracker {
        MemTracker { node: Arc::clone(&self.0.node), _running: None }
    }
}

impl Deref for MemLimiter {
    type Target = MemTracker;

    #[inline]
    fn deref(&self) -> &MemTracker {
        &self.0
    }
}

impl fmt::Debug for MemLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemLimiter")
            .field("kind", &self.kind())
            .field("label", &self.label())
            .field("used_bytes", &self.used_bytes())
            .field("limit_bytes", &self.limit_bytes())
            .finish()
    }
}

/// Describes a task before it starts. [`MemoryManager::task`] makes one.
#[derive(Debug)]
#[must_use = "the task does not exist until it is started"]
pub struct TaskBuilder {
    manager: MemoryManager,
    kind: TaskKind,
    label: Arc<str>,
    limit_bytes: usize,
    minimum_bytes: usize,
    group: Option<WorkloadGroup>,
    slots: usize,
    timeout: Option<Duration>,
    spill: bool,
    overcommit: bool,
}

impl MemoryManager {
    /// Describes a new task. Its label appears in snapshots, events and its own errors.
    pub fn task(&self, kind: TaskKind, label: impl AsRef<str>) -> TaskBuilder {
        TaskBuilder {
            manager: self.clone(),
            kind,
            label: untracked(|| label.as_ref().into()),
            limit_bytes: UNLIMITED,
            minimum_bytes: 0,
            group: None,
            slots: 1,
            timeout: None,
            spill: true,
            overcommit: self.shared.settings.overcommit,
        }
    }
}

impl TaskBuilder {
    /// The most that the task may use and reserve.
    pub fn limit(self, limit_bytes: usize) -> Self {
        Self { limit_bytes, ..self }
    }

    /// Memory that is held for the task until it ends. It queues until that much is free.
    pub fn minimum(self, minimum_bytes: usize) -> Self {
        Self { minimum_bytes, ..self }
    }

    /// Runs the task in a workload group, and so under the runtime that made the group.
    pub fn group(self, group: &WorkloadGroup) -> Self {
        Self { manager: group.manager.clone(), group: Some(group.clone()), ..self }
    }

    /// How many of its group's slots the task takes: one by default, and at most all of them.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots: slots.max(1), ..self }
    }

    /// Cancels the task this long after it is submitted, whether it is queued or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether the task may be asked to spill. On by default.
    pub fn spill(self, spill: bool) -> Self {
        Self { spill, ..self }
    }

    /// Whether the task may pass its own limit while there is room. The default is the runtime's.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { overcommit, ..self }
    }

    /// Starts the task, and blocks while it is queued.
    pub fn start(self) -> Result<MemLimiter, MemoryError> {
        crate::sync::block_on(self.start_async())
    }

    /// Starts the task once its group has a slot for it and its minimum is free.
    ///
    /// Fails if the task times out in the queue, or if its minimum could never fit.
    pub async fn start_async(self) -> Result<MemLimiter, MemoryError> {
        let minimum_bytes = self.minimum_bytes;
        let node = untracked(|| self.submit());
        let mut running = Running { task: Arc::clone(&node.task), minimum: None };
        running.minimum = Some(Reserve::admission(&node, minimum_bytes).await?);
        Ok(MemLimiter(MemTracker { node, _running: Some(untracked(|| Arc::new(running))) }))
    }

    fn submit(self) -> Arc<Node> {
        let manager = self.manager.shared;
        let group = self.group.map(|group| group.group);
        let parent = group.as_ref().map_or(&manager.root, |group| &group.account);
        let account = Arc::new(AccountPin::open(Some(parent)));
        // A load's flush is no spill, so only its own switch can forbid it.
        let spill_allowed = self.kind == TaskKind::Load
            || (manager.settings.spill && group.as_ref().is_none_or(|group| group.spill));
        let task = Arc::new(Task {
            id: manager.next_id(),
            record: TaskRecord::new(&manager),
            manager,
            kind: self.kind,
            label: Arc::clone(&self.label),
            account: Arc::clone(&account),
            group,
            slots: self.slots,
            spill: self.spill && spill_allowed,
            overcommit: self.overcommit,
            submitted_at: Instant::now(),
            timeout: self.timeout,
            limit_bytes: AtomicUsize::new(UNLIMITED),
            paused_nanos: AtomicU64::new(0),
            cancellation: Mutex::new(None),
            trackers: Mutex::default(),
            workers: Mutex::default(),
        });
        task.set_limit(self.limit_bytes);
        task.manager.submit(&task);
        Node::open(account, task, self.label, None)
    }
}
