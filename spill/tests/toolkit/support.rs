//! A budget with a store, rows to put through it, and ways to run a driver.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use futures::executor::block_on;
use memweir_spill::{
    AsyncOperator, Block, Driver, Error, OperatorContext, Partition, Record, SpillConfig,
    SpillFaults, SpillLayout, SpillStore, Spillable, Task,
};
use memweir_tracker::{Lock, MemoryManager, TaskBuilder, TaskKind, untracked};
use tempfile::TempDir;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The minimum of a toy operator, for its own future and lists.
pub const SCRATCH_BYTES: usize = 32 * KIB;

/// A toy batch, which counts as its value in rows.
pub type Batch = usize;
/// A key and a value.
pub type Row = (Vec<u8>, Vec<u8>);

pub struct Rig {
    pub manager: MemoryManager,
    pub store: SpillStore,
    pub faults: SpillFaults,
    _folder: TempDir,
}

impl Rig {
    pub fn new(budget_bytes: usize) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let directories = vec![folder.path().into()];
        let config = SpillConfig { directories, allow_ram: true, ..SpillConfig::default() };
        let faults = SpillFaults::new();
        let store = SpillStore::open_with_faults(config, &faults).unwrap();
        let manager = MemoryManager::with_budget(budget_bytes).unwrap();
        Self { manager, store, faults, _folder: folder }
    }

    pub fn task_without_store(&self, label: &str) -> Task {
        self.manager.task(TaskKind::Query, label).start().unwrap()
    }

    fn spilling(&self) -> TaskBuilder {
        self.manager.task(TaskKind::Query, "query").spill_store(self.store.clone())
    }

    pub fn task(&self) -> Task {
        self.spilling().start().unwrap()
    }

    pub fn forced_task(&self) -> Task {
        self.spilling().force_spill(true).start().unwrap()
    }

    pub fn limited_task(&self, limit_bytes: usize) -> Task {
        let task = self.task();
        task.set_limit(Some(limit_bytes));
        task
    }

    pub fn free_bytes(&self, holders: &[&Task]) -> usize {
        let held = holders.iter().map(|holder| holder.used_bytes() + holder.reserved_bytes());
        self.manager.limit_bytes().saturating_sub(held.sum())
    }

    /// Runs a driver beside a rival that has it revoked at random `await`s.
    pub fn run_harassed(&self, task: &Task, driver: Driver<Batch>, rng: &mut Rng) {
        let rival = self.task_without_store("rival");
        let odds = rng.u32(1..30);
        let harass = || {
            if rng.u32(..odds) == 0 {
                drop(rival.try_reserve(self.free_bytes(&[task]) + (1 << rng.u32(..17))));
            }
        };
        run_between(driver, harass).unwrap();
    }

    /// Checks that no memory, reservation, quota or file is left.
    #[track_caller]
    pub fn assert_clean(&self, task: Task) {
        self.store.wait_idle();
        assert_eq!(task.reserved_bytes(), 0);
        assert_eq!(task.spill_quota().map_or(0, memweir_spill::SpillQuota::used_bytes), 0);
        drop(task);
        assert_eq!(self.manager.used_bytes(), 0);
        assert_eq!((self.store.used_bytes(), self.store.open_files()), (0, 0));
    }
}

/// Eight partitions of 4 KiB blocks.
pub fn small_layout() -> SpillLayout {
    SpillLayout::new(0, 8)
}

pub fn new_driver(task: &Task) -> Driver<Batch> {
    Driver::new(task, |&rows| rows)
}

/// Appends an operator that runs `body` on the state that `make` builds.
pub fn add_body<S: Spillable, F: Future<Output = Result<(), Error>> + Send + 'static>(
    driver: &mut Driver<Batch>,
    task: &Task,
    (minimum_bytes, workspace_bytes): (usize, usize),
    make: impl FnOnce(&OperatorContext) -> S,
    body: impl FnOnce(OperatorContext, Arc<S>) -> F,
) {
    driver.add(&task.stage("body"), |context| {
        let state = Arc::new(make(&context));
        AsyncOperator::new(&context, |_| body(context.clone(), Arc::clone(&state)))
            .with_minimum(minimum_bytes)
            .with_workspace(workspace_bytes)
            .with_spillable(state)
    });
}

pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls until `is_there`, since a driver may also return at the end of its time slice.
#[track_caller]
pub fn poll_until(driver: &mut Driver<Batch>, is_there: impl Fn() -> bool) {
    while !is_there() {
        let poll = poll_once(driver);
        assert!(poll.is_pending(), "{poll:?}");
    }
}

pub fn run_between(mut driver: Driver<Batch>, mut between: impl FnMut()) -> Result<(), Error> {
    block_on(poll_fn(|cx| {
        between();
        Pin::new(&mut driver).poll(cx)
    }))
}

/// Returns to the executor once.
pub async fn pause() {
    let mut is_first = true;
    poll_fn(|cx| {
        cx.waker().wake_by_ref();
        if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
}

pub fn record((key, value): &Row) -> Record<'_> {
    Record { key, value }
}

/// Rows whose keys are their numbers. One in `large_odds` is above the block size.
pub fn numbered_rows(rng: &mut Rng, count: usize, large_odds: u32) -> Arc<[Row]> {
    let row = |number: usize| {
        let is_large = large_odds > 0 && rng.u32(..large_odds) == 0;
        let bytes = if is_large { rng.usize(4000..16_000) } else { rng.usize(..200) };
        (number.to_be_bytes().to_vec(), vec![number as u8; bytes])
    };
    (0..count).map(row).collect()
}

/// A partition in memory, charged to the current scope.
pub fn partition_of(rows: &[Row]) -> Partition {
    let (mut partition, mut rest) = (Partition::default(), rows);
    while let Some(first) = rest.first() {
        let mut block = Block::try_with_capacity(record(first).max_stored_bytes()).unwrap();
        let count = rest.iter().take_while(|row| block.push_record(record(row))).count();
        partition.push(block, count as u64);
        rest = &rest[count..];
    }
    partition
}

/// Rows that an operator gave out, charged to no task.
#[derive(Clone, Default)]
pub struct Output(Arc<Lock<Vec<Row>>>);

impl Output {
    pub fn add(&self, block: &Block) {
        let rows = block.records().map(|record| (record.key.to_vec(), record.value.to_vec()));
        untracked(|| self.0.lock().extend(rows));
    }

    pub fn take(&self) -> Vec<Row> {
        std::mem::take(&mut self.0.lock())
    }
}
