//! An error holds its own task's labels alone, and the history holds everyone's.

use crate::testing::*;
use crate::{MemTracker, MemoryManager, Task, TaskKind};

/// A task whose memory is in two trackers.
fn tenant(manager: &MemoryManager, label: &str, mib: usize) -> (Task, [MemTracker; 2]) {
    let task = query(manager, label, 0);
    let trackers = ["join", "sort"].map(|name| task.tracker(format!("{label} {name}")));
    trackers.iter().for_each(|tracker| tracker.consume(mib * M / 2));
    (task, trackers)
}

/// The reasons that the history gives for cancelling and for ending `task`.
fn reasons(manager: &MemoryManager, task: Task) -> [String; 2] {
    let id = task.id();
    drop(task);
    let history = manager.history();
    let action = history
        .actions
        .into_iter()
        .find(|action| (action.kind, action.id) == (crate::ActionKind::Cancelled, Some(id)));
    let ended = history.ended_tasks.into_iter().find(|ended| ended.id == id);
    [action.unwrap().reason, ended.unwrap().reason.unwrap()]
}

#[test]
fn a_refusal_names_its_own_trackers_and_each_other_task_once_by_id() {
    let manager = manager();
    let (other, _held) = tenant(&manager, "secret", 40);
    let (ended, _leftovers) = tenant(&manager, "secret", 30);
    let (own, _trackers) = tenant(&manager, "own", 20);
    let ids = [other.id(), ended.id(), own.id(), own.id()];
    drop(ended);

    let error = own.try_reserve(20 * M).unwrap_err();
    let holders = format!(
        "top holders: task {} 40.0 MiB, task {} (ended) 30.0 MiB, own/own join 10.0 MiB, \
         own/own sort 10.0 MiB;",
        ids[0], ids[1]
    );
    assert!(error.to_string().contains(&holders), "{error}");
    assert!(error.limit_report().unwrap().top_holders.iter().map(|h| h.task_id).eq(ids));
    assert_keeps_secret(&error);
}

#[test]
fn a_victim_learns_only_the_id_of_the_task_that_asked() {
    let manager = manager();
    let (asker, _held) = tenant(&manager, "secret", 40);
    let (victim, _trackers) = tenant(&manager, "own", 60);
    let _asking = waits(&asker, 10);

    let error = at_once(victim.reserve(10 * M)).unwrap_err();
    let start = format!("task \"own\" was cancelled to free memory: task {} asked", asker.id());
    assert!(error.to_string().starts_with(&start), "{error}");
    assert!(error.to_string().contains("own/own join 30.0 MiB"), "{error}");
    assert_eq!(error.limit_report().unwrap().task_id, asker.id());
    assert_keeps_secret(&error);
    for reason in reasons(&manager, victim) {
        assert!(reason.contains("\"secret\" asked") && reason.contains("secret/secret join"));
    }
}

#[test]
fn a_victim_of_another_task_s_checkpoint_learns_only_its_id() {
    let manager = manager();
    let (other, _held) = tenant(&manager, "secret", 40);
    let (victim, _trackers) = tenant(&manager, "own", 70);
    other.checkpoint().unwrap();
    assert_keeps_secret(&victim.checkpoint().unwrap_err());
    assert!(reasons(&manager, victim).iter().all(|reason| reason.contains("\"secret\" went")));
}

#[test]
fn a_wait_that_fails_names_no_other_task() {
    for kind in [TaskKind::Query, TaskKind::Compaction] {
        let manager = manager();
        let _stuck = task(&manager, TaskKind::Compaction, "secret", 80);
        let own = task(&manager, kind, "own", 0);
        assert_keeps_secret(&at_once(own.reserve(200 * M)).unwrap_err());
        let waiting = waits(&own, 30);
        manager.0.arbiter.arbitrate_at(after(60));
        assert_keeps_secret(&waiting.outcome().unwrap_err());
    }
}
