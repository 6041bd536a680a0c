//! 64 tasks at a time under one tight budget, with cancellations, panics and refusals.
//!
//! `MEMWEIR_SEED` replays each task's choices, though not the threads' interleaving.
//! `MEMWEIR_STRESS_SECONDS` sets how long new waves are started.

mod common;

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use common::M;
use fastrand::Rng;
use futures::FutureExt;
use memweir_alloc::{Allocation, Allocator, TrackingAllocator};
use memweir_testing::seeded_rng;
use memweir_tracker::{
    CancelReason, GroupSettings, MemTracker, MemoryError, MemoryManager, Reservation, Revocable,
    Settings, SlotPolicy, Task, TaskKind, WorkloadGroup, hook, untracked,
};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

const TASKS: usize = 64;
const BUDGET_BYTES: usize = 4 * M;
/// Far longer than a wave takes. Waits have no deadline, so a lost wake-up ends here.
const HANG: Duration = Duration::from_secs(60);

struct Injected;

/// One operator, which can give up all its blocks.
struct Operator {
    tracker: MemTracker,
    revocable: Revocable,
    blocks: Vec<Allocation>,
}

impl Operator {
    fn keep(&mut self, block: Allocation) {
        self.blocks.push(block);
        self.revocable.set_bytes(self.blocks.iter().map(Allocation::size).sum());
    }

    fn spill(&mut self) {
        self.blocks.clear();
        self.revocable.finish(0);
    }

    /// Waits as a driver does: a request to spill is served even while it is blocked.
    fn wait<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = std::pin::pin!(future);
        let serve = std::future::poll_fn(|cx| {
            while self.revocable.poll_request(cx).is_ready() {
                self.spill();
            }
            future.as_mut().poll(cx)
        });
        untracked(|| futures::executor::block_on(serve))
    }

    fn reserve(&mut self, size: usize) -> Result<Reservation, MemoryError> {
        self.wait(self.tracker.reserve(Allocator::footprint(size)))
    }
}

struct Wave<'a> {
    manager: &'a MemoryManager,
    groups: &'a [WorkloadGroup],
    /// Where tasks find each other, to cancel one.
    running: Mutex<BTreeMap<u64, Task>>,
    /// A block for some other task to free.
    handed_over: Mutex<Vec<u8>>,
}

impl Wave<'_> {
    fn start(&self, random: &mut Rng) -> Result<Task, MemoryError> {
        let kinds = [TaskKind::Query, TaskKind::Query, TaskKind::Load, TaskKind::Compaction];
        let mut builder = (self.manager.task(random.choice(kinds).unwrap(), "stress"))
            .overcommit(random.u8(..4) == 0)
            .spill(random.u8(..4) > 0)
            .slots(random.usize(1..3));
        if random.bool() {
            builder = builder.limit(random.usize(M / 4..2 * M));
        }
        if random.u8(..4) == 0 {
            builder = builder.minimum(random.usize(..M / 4));
        }
        if random.u8(..16) == 0 {
            builder = builder.timeout(Duration::from_millis(random.u64(..20)));
        }
        if let Some(group) = self.groups.get(random.usize(..2 * self.groups.len())) {
            builder = builder.group(group);
        }
        builder.start()
    }

    fn work(&self, task: &Task, random: &mut Rng) -> Result<(), MemoryError> {
        let tracker = task.tracker("operator");
        let _entered = tracker.enter();
        let mut operator =
            Operator { tracker: tracker.clone(), revocable: tracker.revocable(), blocks: vec![] };
        let mut pinned = Vec::new();
        for _ in 0..random.usize(..40) {
            let scale = random.u32(6..21);
            let size = random.usize(1..1 << scale);
            let layout = Layout::array::<u8>(size).unwrap();
            match random.u8(..100) {
                0 => resume_unwind(Box::new(Injected)),
                1 => {
                    let running = self.running.lock().unwrap();
                    let victim = running.values().nth(size % running.len()).cloned();
                    drop(running);
                    victim.unwrap().cancel("by a neighbour");
                }
                2..5 => assert!(Allocator.allocate(Layout::new::<[u8; 1 << 30]>()).is_err()),
                5..10 => drop(tracker.reserve(8 * size).now_or_never()),
                10..15 => drop(operator.wait(tracker.reserve_optional(size))?),
                15..20 => drop(tracker.try_reserve(size)),
                20..25 => tracker.set_bytes(size / 8),
                25..30 => *self.handed_over.lock().unwrap() = Vec::with_capacity(size / 64),
                30..40 => pinned.push(Vec::<u8>::with_capacity(size)),
                40..50 => Allocator.allocate(layout).into_iter().for_each(|b| operator.keep(b)),
                _ => {
                    let reserved = operator.reserve(size)?;
                    let block = Allocator.allocate(layout)?;
                    drop(reserved);
                    operator.keep(block);
                }
            }
            tracker.checkpoint()?;
            thread::yield_now();
        }
        Ok(())
    }

    fn run_task(&self, mut random: Rng) -> &'static str {
        let outcome = self.start(&mut random).map(|task| {
            self.running.lock().unwrap().insert(task.id(), task.clone());
            let outcome = catch_unwind(AssertUnwindSafe(|| self.work(&task, &mut random)));
            self.running.lock().unwrap().remove(&task.id());
            // Or tasks that only wait for this block would wait for ever.
            *self.handed_over.lock().unwrap() = Vec::new();
            outcome
        });
        match outcome.unwrap_or_else(|error| Ok(Err(error))) {
            Ok(Ok(())) => "finished",
            Ok(Err(MemoryError::LimitExceeded(_))) => "refused",
            Ok(Err(MemoryError::Cancelled(cancellation))) => match cancellation.reason {
                CancelReason::Memory(_) => "cancelled for memory",
                CancelReason::TimedOut(_) => "timed out",
                _ => "cancelled on request",
            },
            Ok(Err(error)) => panic!("unexpected: {error}"),
            Err(panic) if panic.is::<Injected>() => "panicked",
            Err(panic) => resume_unwind(panic),
        }
    }
}

fn run_wave(manager: &MemoryManager, groups: &[WorkloadGroup], rng: &mut Rng) -> Vec<&'static str> {
    let wave = Wave { manager, groups, running: Mutex::default(), handed_over: Mutex::default() };
    let (start, (alive, all_done)) = (Barrier::new(TASKS), mpsc::channel::<()>());
    thread::scope(|scope| {
        let threads = [(); TASKS].map(|()| {
            let (wave, start, random, alive) = (&wave, &start, rng.fork(), alive.clone());
            scope.spawn(move || {
                let _alive = alive;
                start.wait();
                wave.run_task(random)
            })
        });
        drop(alive);
        if all_done.recv_timeout(HANG) == Err(RecvTimeoutError::Timeout) {
            // Captured output is lost on an abort.
            let _ = writeln!(std::io::stderr(), "a wave hangs:\n{}", manager.snapshot());
            std::process::abort();
        }
        threads.map(|thread| thread.join().unwrap()).into()
    })
}

#[test]
fn only_expected_errors_occur_nothing_hangs_and_every_counter_ends_at_zero() {
    let mut random = seeded_rng();
    let seconds = std::env::var("MEMWEIR_STRESS_SECONDS").map_or(2, |text| text.parse().unwrap());
    let (budget, wait_timeout) = (Some(BUDGET_BYTES.into()), Duration::MAX);
    let mut settings = Settings::default();
    (settings.budget, settings.wait_timeout) = (budget, wait_timeout);
    let manager = MemoryManager::new(settings, None).unwrap();
    let groups = [SlotPolicy::None, SlotPolicy::Fixed, SlotPolicy::Dynamic].map(|slot_policy| {
        let (limit, max_concurrency) = ((BUDGET_BYTES / 2).into(), Some(4));
        let settings = GroupSettings { limit, max_concurrency, slot_policy, ..Default::default() };
        manager.create_group(format!("{slot_policy:?}"), settings).unwrap()
    });
    let owners = hook::live_owners();

    let (started, mut waves, mut tally) = (Instant::now(), 0, BTreeMap::<_, usize>::new());
    while waves < 10 || started.elapsed().as_secs() < seconds {
        for outcome in run_wave(&manager, &groups, &mut random) {
            *tally.entry(outcome).or_default() += 1;
        }
        waves += 1;
        let snapshot = manager.snapshot();
        let figures = [snapshot.used_bytes, snapshot.reserved_bytes, snapshot.revocable_bytes];
        assert_eq!(figures, [0; 3], "{snapshot}");
        assert!(snapshot.tasks.is_empty() && snapshot.leftovers.is_empty(), "{snapshot}");
        assert!(snapshot.groups.iter().all(|group| group.running_slots + group.used_bytes == 0));
        assert_eq!(hook::live_owners(), owners);
        // Nothing is left claimed or promised where no figure shows it.
        assert!(common::query(&manager).try_reserve(BUDGET_BYTES).is_ok());
    }
    println!("{waves} waves: {tally:?}");
    for outcome in
        ["finished", "refused", "panicked", "cancelled on request", "cancelled for memory"]
    {
        assert!(tally.contains_key(outcome), "nothing {outcome}: {tally:?}");
    }
}
