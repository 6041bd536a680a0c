//! The collector and the process limit, on a machine whose figures the tests set.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Collector, marks};
use crate::account::Account;
use crate::os::{Probe, Resident};
use crate::testing::*;
use crate::{
    Cache, CancelReason, HeapControl, Limit, MemoryError, MemoryManager, Settings, SystemMemory,
    Task, TaskKind, TotalSource,
};

/// Its resident memory is what tasks use, plus `code_bytes`, `other_bytes` and `dirty_bytes`, less
/// `untouched_bytes`.
struct Machine {
    total_bytes: AtomicUsize,
    /// Set in a container: what else it holds.
    neighbour_bytes: OnceLock<AtomicUsize>,
    root: OnceLock<&'static Account>,
    code_bytes: AtomicUsize,
    other_bytes: AtomicUsize,
    /// The heap's unused pages, which a purge gives back.
    dirty_bytes: AtomicUsize,
    untouched_bytes: AtomicUsize,
    /// The part of those that another thread touches just before the heap next looks for them.
    touching_bytes: AtomicUsize,
    /// The part of `other_bytes` that another thread frees just before the container is next read.
    freeing_bytes: AtomicUsize,
    available_bytes: AtomicUsize,
    decays: AtomicUsize,
}

impl Probe for Arc<Machine> {
    fn machine(&self) -> std::io::Result<crate::os::Machine> {
        self.other_bytes.fetch_sub(self.freeing_bytes.swap(0, SeqCst), SeqCst);
        let total_bytes = self.total_bytes.load(SeqCst);
        let available_bytes = self.available_bytes.load(SeqCst);
        let system = SystemMemory { total_bytes, source: TotalSource::Ram, available_bytes };
        let own_bytes = self.resident().map_or(0, |own| own.bytes);
        let container_room_bytes = (self.neighbour_bytes.get())
            .map(|bytes| total_bytes.saturating_sub(bytes.load(SeqCst) + own_bytes));
        Ok(crate::os::Machine { system, container_room_bytes })
    }

    fn resident(&self) -> Option<Resident> {
        let used_bytes = self.root.get().map_or(0, |root| root.flushed_bytes());
        let bytes = used_bytes + self.other_bytes.load(SeqCst) + self.dirty_bytes.load(SeqCst);
        let bytes = bytes - self.untouched_bytes.load(SeqCst);
        let code_bytes = self.code_bytes.load(SeqCst);
        Some(Resident { bytes: bytes + code_bytes, code_bytes })
    }
}

impl HeapControl for Machine {
    fn set_process_limit(&self, _: usize) {}

    fn cached_bytes(&self) -> usize {
        0
    }

    fn untouched_bytes(&self) -> Option<usize> {
        self.untouched_bytes.fetch_sub(self.touching_bytes.swap(0, SeqCst), SeqCst);
        Some(self.untouched_bytes.load(SeqCst)).filter(|&bytes| bytes > 0)
    }

    fn release_all(&self) {
        self.dirty_bytes.store(0, SeqCst);
    }

    fn decay(&self) {
        self.decays.fetch_add(1, SeqCst);
    }
}

/// A limit of 1600 MiB on 4000 MiB: a margin of 100, a soft limit of 1440, marks at 400 and 200.
struct Process {
    manager: MemoryManager,
    machine: Arc<Machine>,
    collector: Collector,
    now: Instant,
}

impl Process {
    fn new() -> Self {
        let total_bytes = 4000 * M;
        let machine = Arc::new(Machine {
            total_bytes: total_bytes.into(),
            neighbour_bytes: OnceLock::new(),
            root: OnceLock::new(),
            code_bytes: 0.into(),
            other_bytes: 0.into(),
            dirty_bytes: 0.into(),
            untouched_bytes: 0.into(),
            touching_bytes: 0.into(),
            freeing_bytes: 0.into(),
            available_bytes: total_bytes.into(),
            decays: 0.into(),
        });
        let settings = Settings { memory_limit: Some((1600 * M).into()), ..Default::default() };
        let (probe, heap) = (Box::new(Arc::clone(&machine)), Arc::clone(&machine));
        let manager = MemoryManager::without_collector(settings, Some(probe), Some(heap)).unwrap();
        machine.root.set(*manager.0.arbiter.root.account).unwrap();
        let now = Instant::now();
        Self { collector: Collector::new(&manager.0.history, now), manager, machine, now }
    }

    fn tick_after(&mut self, elapsed: Duration) -> Duration {
        self.now += elapsed;
        self.collector.tick(&self.manager.0.arbiter, self.now)
    }

    fn tick(&mut self) -> Duration {
        self.tick_after(marks::URGENT)
    }

    fn query(&self, mib: usize) -> Task {
        query(&self.manager, "q", mib)
    }
}

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn tasks_get_the_limit_less_a_margin_and_what_no_tracker_sees() {
    let mut process = Process::new();
    process.machine.other_bytes.store(300 * M, SeqCst);
    process.tick();
    let query = process.query(0);
    drop(query.try_reserve(1200 * M).unwrap());
    let error = query.try_reserve(1200 * M + 1).unwrap_err();
    let report = error.limit_report().unwrap();
    assert_eq!((&report.limit, report.overhead_bytes), (&Limit::Process, 400 * M));
    assert!(error.to_string().ends_with("raise `memory_limit`"));
    assert_eq!(process.manager.capacity_bytes(), 1200 * M);
    assert_eq!(process.manager.limit_needed_for(1200 * M), 1600 * M);
}

#[test]
fn code_that_becomes_resident_adds_to_the_overhead_with_or_without_a_purge() {
    let mut process = Process::new();
    process.machine.other_bytes.store(300 * M, SeqCst);
    process.manager.0.arbiter.root.reclaim_idle(0);
    process.machine.code_bytes.store(200 * M, SeqCst);
    process.tick();
    assert_eq!(process.manager.capacity_bytes(), 1000 * M);
    process.manager.0.arbiter.root.reclaim_idle(0);
    assert_eq!(process.manager.capacity_bytes(), 1000 * M);
}

#[test]
fn blocks_that_are_touched_during_a_sample_hide_no_overhead() {
    let process = Process::new();
    let _query = process.query(500);
    process.machine.other_bytes.store(300 * M, SeqCst);
    process.machine.untouched_bytes.store(400 * M, SeqCst);
    process.machine.touching_bytes.store(200 * M, SeqCst);
    process.manager.0.arbiter.root.reclaim_idle(0);
    assert_eq!(process.manager.capacity_bytes(), 1200 * M);
}

#[test]
fn a_safe_point_samples_for_itself_once_enough_was_allocated() {
    let process = Process::new();
    process.machine.other_bytes.store(1000 * M, SeqCst);
    let query = process.query(450);
    assert!(query.try_reserve(100 * M).is_err());
}

#[test]
fn one_large_request_is_not_granted_on_top_of_pages_freed_since_the_last_sample() {
    for has_to_wait in [false, true] {
        let mut process = Process::new();
        let (holder, asker) = (process.query(1200), process.query(0));
        process.tick();
        let waiting = has_to_wait.then(|| waits(&asker, 1200));
        process.machine.dirty_bytes.store(1200 * M, SeqCst);
        holder.release(1200 * M);
        let reserved = waiting.map_or_else(|| asker.try_reserve(1200 * M), Waiting::outcome);
        assert_eq!((reserved.is_ok(), process.machine.dirty_bytes.load(SeqCst)), (true, 0));
    }
}

#[test]
fn a_minimum_that_the_process_has_no_room_for_fails_instead_of_queueing_for_ever() {
    let mut process = Process::new();
    process.machine.other_bytes.store(300 * M, SeqCst);
    process.tick();
    let _catalog = task(&process.manager, TaskKind::Global, "catalog", 1);
    let start = process.manager.task(TaskKind::Query, "q").minimum(1300 * M).start_async();
    assert_eq!(at_once(start).unwrap_err().limit_report().unwrap().limit, Limit::Process);
}

#[test]
fn an_idle_process_is_purged_and_a_busy_one_only_decays() {
    let mut process = Process::new();
    let query = process.query(500);
    process.tick();
    query.release(500 * M);
    process.machine.dirty_bytes.store(500 * M, SeqCst);
    process.tick_after(SECOND);
    assert_eq!(process.machine.decays.load(SeqCst), 1);
    assert_eq!(process.machine.dirty_bytes.load(SeqCst), 500 * M);
    process.tick_after(SECOND);
    assert_eq!(process.machine.dirty_bytes.load(SeqCst), 0);
}

#[test]
fn a_purge_comes_before_any_spill_refusal_or_cancellation() {
    let paths: [fn(&mut Process, &Task); 4] = [
        |process, _| _ = process.tick(),
        |_, query| query.checkpoint().unwrap(),
        |_, query| drop(query.try_reserve(100 * M).unwrap()),
        |_, query| drop(at_once(query.reserve(100 * M)).unwrap()),
    ];
    for path in paths {
        let mut process = Process::new();
        let query = process.query(1000);
        let revocable = offer(&query, 200);
        process.machine.dirty_bytes.store(900 * M, SeqCst);
        assert_eq!(process.manager.snapshot().process.unwrap().resident_bytes, 1900 * M);
        path(&mut process, &query);
        assert_eq!(process.machine.dirty_bytes.load(SeqCst), 0);
        assert_eq!((cancelled([&query]), revocable.request()), ([false], None));
    }
}

#[test]
fn a_minor_gc_trims_a_tenth_from_caches_and_a_full_gc_empties_them() {
    let mut process = Process::new();
    let cache = PageCache::new(&process.manager, 500, usize::MAX);
    let _registered = process.manager.register_cache(0, cache.clone());
    let query = process.query(1000);
    process.tick();
    assert_eq!(cache.cached_bytes(), 350 * M);
    query.consume(300 * M);
    process.tick();
    assert_eq!((cache.cached_bytes(), cancelled([&query])), (0, [false]));
}

#[test]
fn a_minor_gc_flushes_loads_first_and_cancels_no_honest_task() {
    let mut process = Process::new();
    let (load, query) = (task(&process.manager, TaskKind::Load, "load", 100), process.query(1400));
    let offers = [offer(&load, 100), offer(&query, 1400)];
    assert_eq!(process.tick(), marks::URGENT);
    assert_eq!(offers.each_ref().map(|offer| offer.request()), [Some(100 * M), Some(50 * M)]);
    drop(offers);
    process.tick();
    assert_eq!(cancelled([&load, &query]), [false; 2]);
}

#[test]
fn a_minor_gc_cancels_the_largest_overcommitter_alone() {
    let mut process = Process::new();
    let [slight, gross] = [300, 100].map(|limit| {
        let builder = process.manager.task(TaskKind::Query, "q").limit(limit * M);
        let task = builder.overcommit(true).start().unwrap();
        task.consume(350 * M);
        task
    });
    let honest = process.query(800);
    (0..3).for_each(|_| _ = process.tick());
    assert_eq!(cancelled([&slight, &gross, &honest]), [false, true, false]);
}

#[test]
fn a_gc_pauses_all_but_one_task_of_its_kinds_until_it_ends() {
    for (available_mib, load_stops) in [(399, false), (199, true)] {
        let mut process = Process::new();
        let (oldest, younger) = (process.query(0), process.query(0));
        let load = task(&process.manager, TaskKind::Load, "load", 0);
        let compaction = task(&process.manager, TaskKind::Compaction, "compaction", 0);
        let builder = process.manager.task(TaskKind::Query, "covered").minimum(M);
        let covered = builder.start().unwrap();
        process.machine.available_bytes.store(available_mib * M, SeqCst);
        process.tick();

        for runs_on in [&oldest, &compaction, &covered] {
            assert!(at_once(runs_on.reserve(M)).is_ok());
        }
        let mut paused = vec![waits(&younger, 1)];
        if load_stops {
            paused.push(waits(&load, 1));
        } else {
            assert!(at_once(load.reserve(M)).is_ok());
        }
        process.tick();
        assert!(paused.iter().all(|waiting| !waiting.is_woken()));
        process.machine.available_bytes.store(4000 * M, SeqCst);
        assert_eq!(process.tick(), marks::RELAXED);
        assert!(paused.into_iter().all(|waiting| waiting.outcome().is_ok()));
    }
}

#[test]
fn an_idle_task_does_not_hold_up_the_paused_ones() {
    let mut process = Process::new();
    let (idle, paused) = (process.query(0), process.query(0));
    process.machine.available_bytes.store(399 * M, SeqCst);
    process.tick();
    drop(at_once(idle.reserve(M)).unwrap());
    let waiting = waits(&paused, 1);
    (0..2).for_each(|_| _ = process.tick());
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_full_gc_revokes_and_then_cancels_the_largest_one_by_one() {
    let mut process = Process::new();
    let [a, b, c] = [500, 400, 300].map(|mib| process.query(mib));
    let revocable = offer(&c, 300);
    process.machine.other_bytes.store(600 * M, SeqCst);
    process.tick();
    assert_eq!((revocable.request(), cancelled([&a, &b, &c])), (Some(300 * M), [false; 3]));
    revocable.finish(0);
    (0..3).for_each(|_| _ = process.tick());
    assert_eq!(cancelled([&a, &b, &c]), [true, false, false]);
    process.machine.other_bytes.store(1000 * M, SeqCst);
    (0..3).for_each(|_| _ = process.tick());
    assert_eq!(cancelled([&a, &b, &c]), [true, true, false]);
}

#[test]
fn a_victim_s_leftovers_count_as_freed() {
    let mut process = Process::new();
    let (victim, other) = (process.query(0), process.query(700));
    let blocks = victim.tracker("blocks");
    blocks.consume(1000 * M);
    process.tick();
    assert_eq!(cancelled([&victim, &other]), [true, false]);
    drop(victim);
    process.tick();
    assert!(other.cancellation().is_none());
}

#[test]
fn a_victim_learns_no_other_task_s_label() {
    let mut process = Process::new();
    let (victim, _other) = (process.query(1000), query(&process.manager, "secret", 700));
    process.tick();
    assert_keeps_secret(&victim.cancellation().unwrap());
    let actions = process.manager.history().actions;
    assert!(actions.iter().any(|action| action.reason.contains("secret 700.0 MiB")));
}

#[test]
fn low_available_memory_costs_a_query_only_if_that_would_end_it() {
    let mut process = Process::new();
    let query = process.query(50);
    process.machine.available_bytes.store(100 * M, SeqCst);
    process.tick();
    assert!(query.cancellation().is_none());
    query.consume(300 * M);
    process.tick();
    assert_eq!(query.cancellation().unwrap().limit_report().unwrap().limit, Limit::Available);
}

#[test]
fn a_timeout_ends_running_and_queued_tasks_and_sets_the_next_tick() {
    let mut process = Process::new();
    let builder = |seconds| {
        process.manager.task(TaskKind::Query, "q").minimum(1000 * M).timeout(seconds * SECOND)
    };
    let running = builder(20).start().unwrap();
    let queued = Waiting::on(builder(10).start_async());
    process.now = Instant::now();
    process.tick_after(10 * SECOND);
    let MemoryError::Cancelled(cancellation) = queued.outcome().unwrap_err() else { panic!() };
    assert!(matches!(cancellation.reason, CancelReason::TimedOut(after) if after == 10 * SECOND));

    process.now = running.handle.scope.task.submitted_at + 20 * SECOND - marks::URGENT * 2;
    assert_eq!((process.tick(), cancelled([&running])), (marks::URGENT, [false]));
    process.tick();
    assert!(running.checkpoint().unwrap_err().to_string().ends_with("raise its `timeout`"));
}

#[test]
fn a_tick_serves_a_waiter_after_a_free_that_told_nobody() {
    let mut process = Process::new();
    let (holder, asker) = (process.query(0), process.query(0));
    let owner = holder.in_scope(|| crate::hook::charge(1000 * M));
    let waiting = waits(&asker, 1000);
    assert_eq!(process.tick(), marks::URGENT);
    crate::hook::credit(owner, 1000 * M);
    process.tick();
    assert!(waiting.outcome().is_ok());
}

#[test]
fn collections_are_events_with_their_reasons() {
    let expected: [&[&str]; 5] = [
        &["gc started", "Minor", "available memory is low"],
        &["gc started", "Full", "resident memory is high"],
        &["asked to spill", "the collector is running"],
        &["cancelled", "to free memory", "the process limit"],
        &["gc ended"],
    ];
    assert_events(&expected, || {
        let mut process = Process::new();
        process.machine.available_bytes.store(399 * M, SeqCst);
        process.tick();
        process.machine.available_bytes.store(4000 * M, SeqCst);
        let query = process.query(1700);
        let revocable = offer(&query, 50);
        process.tick();
        drop((revocable, query));
        process.tick();
    });
}

#[test]
fn the_history_shows_a_gc_that_a_purge_ends_and_the_figure_that_started_it() {
    let mut process = Process::new();
    process.machine.dirty_bytes.store(1500 * M, SeqCst);
    (0..2).for_each(|_| _ = process.tick_after(Duration::from_millis(300)));

    let history = process.manager.history();
    let samples: Vec<_> =
        history.samples.iter().map(|sample| (sample.resident_bytes, sample.minor_gc)).collect();
    assert_eq!(samples, [(Some(1500 * M), true), (Some(0), false)]);
    assert_eq!(history.actions[0].reason, "resident memory is high");
}

#[test]
fn the_limit_follows_its_container_down_and_up() {
    let mut process = Process::new();
    process.machine.neighbour_bytes.set(0.into()).unwrap();
    process.manager.set_limit(crate::Size::Percent(90.0)).unwrap();
    let mut limit_mib_in = |total_mib: usize, neighbour_mib: usize| {
        process.machine.total_bytes.store(total_mib * M, SeqCst);
        process.machine.neighbour_bytes.get().unwrap().store(neighbour_mib * M, SeqCst);
        process.tick();
        process.manager.limit_bytes() / M
    };
    let limits = [(4000, 0), (1000, 0), (8000, 0), (8000, 20), (8000, 5000)];
    assert_eq!(
        limits.map(|(total, neighbour)| limit_mib_in(total, neighbour)),
        [3600, 900, 7200, 7200, 2600]
    );
    let text = process.query(0).try_reserve(2500 * M).unwrap_err().to_string();
    assert!(text.contains("held by other processes or tmpfs files in the container"), "{text}");
}

#[test]
fn memory_that_is_freed_during_a_reading_does_not_raise_the_limit() {
    let mut process = Process::new();
    process.machine.neighbour_bytes.set((2000 * M).into()).unwrap();
    process.machine.total_bytes.store(4000 * M, SeqCst);
    process.machine.other_bytes.fetch_add(500 * M, SeqCst);
    process.manager.set_limit(crate::Size::Percent(90.0)).unwrap();
    for freeing_mib in [0, 400] {
        process.machine.freeing_bytes.store(freeing_mib * M, SeqCst);
        process.tick();
        assert_eq!(process.manager.limit_bytes(), 1800 * M);
    }
}
