//! Manual counting, the stack of scopes, and snapshots.

use memweir_tracker::{MemTracker, TaskKind, TaskState, untracked};

use crate::{M, holding, manager, query};

#[test]
fn manual_bytes_reach_every_account_above_and_never_go_negative() {
    let manager = manager();
    let task = holding(query(&manager, "q"), 0);
    let outer = task.tracker("outer");
    let inner = outer.tracker("inner");
    let used = || [inner.used_bytes(), outer.used_bytes(), task.used_bytes(), manager.used_bytes()];
    inner.consume(100);
    outer.consume(10);
    assert_eq!(used(), [100, 110, 110, 110]);
    inner.set_bytes(40);
    outer.release(usize::MAX);
    assert_eq!(used(), [40; 4]);
    assert_eq!([inner.peak_bytes(), task.peak_bytes(), manager.peak_bytes()], [100, 110, 110]);
    (0..3).for_each(|_| inner.consume(usize::MAX));
    assert!(task.try_reserve(1).is_err());
    drop(inner);
    assert_eq!(manager.used_bytes(), 0);
}

#[test]
fn guards_nest_deeply_and_may_be_dropped_in_any_order() {
    let task = holding(query(&manager(), "q"), 0);
    let current = || MemTracker::current().map(|tracker| tracker.label().to_owned());
    let trackers: Vec<_> = (0..100).map(|n| task.tracker(n.to_string())).collect();
    let mut guards: Vec<_> = trackers.iter().map(MemTracker::enter).collect();
    assert_eq!(untracked(current), None);
    guards.drain(10..90);
    assert_eq!(current().unwrap(), "99");
    guards.truncate(10);
    assert_eq!(current().unwrap(), "9");
    drop(guards);
    assert_eq!(current(), None);
}

#[test]
fn a_snapshot_keeps_its_quantities_apart_and_ranks_tasks() {
    let manager = manager();
    let large = holding(query(&manager, "large"), 0);
    let join = large.tracker("join");
    let table = join.tracker("table");
    table.consume(30 * M);
    let (_reserved, revocable) = (large.try_reserve(5 * M).unwrap(), table.revocable());
    revocable.set_bytes(20 * M);
    let _greedy = holding(query(&manager, "greedy").limit(M).overcommit(true), 4);
    let load = holding(manager.task(TaskKind::Load, "load"), 8);
    load.cancel("stop");
    let result = holding(query(&manager, "gone"), 0).tracker("result");
    result.consume(2 * M);

    let snapshot = manager.snapshot();
    let figures = [snapshot.used_bytes, snapshot.reserved_bytes, snapshot.revocable_bytes];
    assert_eq!(figures, [44 * M, 5 * M, 20 * M]);
    let totals: Vec<_> = snapshot.totals.iter().map(|t| (t.tasks, t.used_bytes / M)).collect();
    assert_eq!(totals, [(2, 34), (1, 8), (0, 0), (0, 0)]);
    let by_use: Vec<_> = snapshot.top_by_use(2).iter().map(|task| &task.label).collect();
    assert_eq!(by_use, ["large", "load"]);
    let [greedy] = snapshot.top_by_overcommit(5)[..] else { panic!("{snapshot}") };
    assert_eq!((&*greedy.label, greedy.overcommit_bytes()), ("greedy", 3 * M));
    assert_eq!(snapshot.tasks[2].state, TaskState::Cancelled);

    let text = snapshot.to_string();
    for line in ["30.0 MiB      join\n", "30.0 MiB        table\n", "left over by gone"] {
        assert!(text.contains(line), "no {line:?} in\n{text}");
    }
    let json = serde_json::to_value(&snapshot).unwrap();
    assert_eq!(json["tasks"][0]["trackers"][0]["trackers"][0]["used_bytes"], 30 * M);
    assert_eq!(json["leftovers"][0]["used_bytes"], 2 * M);
    drop(result);
    assert!(manager.snapshot().leftovers.is_empty());
}
