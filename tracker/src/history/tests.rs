use std::time::{Duration, Instant};

use super::*;
use crate::arbiter::GcLevel;
use crate::collector::Collector;
use crate::testing::{M, manager};
use crate::{MemoryManager, TaskState};

fn record_sample(manager: &MemoryManager) {
    let now = Instant::now();
    Collector::new(&manager.0.history, now).record_sample(&manager.0.arbiter, now);
}

#[test]
fn each_way_to_end_has_its_outcome() {
    let manager = manager();
    let query = |label| manager.task(TaskKind::Query, label);
    drop(query("finished").start().unwrap());
    query("cancelled").start().unwrap().cancel("the client left");
    query("failed").start().unwrap().cancel_as(TaskOutcome::Failed, "bad input");
    query("never_started").minimum(200 * M).start().unwrap_err();
    {
        let task = query("out_of_memory").limit(M).start().unwrap();
        task.consume(2 * M);
        task.checkpoint().unwrap_err();
        task.cancel_as(TaskOutcome::Failed, "only a consequence");
    }
    {
        let _task = query("timed_out").timeout(Duration::from_secs(1)).start().unwrap();
        let later = Instant::now() + Duration::from_secs(2);
        Collector::new(&manager.0.history, later).tick(&manager.0.arbiter, later);
    }

    let history = manager.history();
    assert_eq!(history.ended_tasks.len(), TaskOutcome::ALL.len());
    for ended in &history.ended_tasks {
        assert_eq!(ended.label, ended.outcome.to_string());
    }
    let too_large = &history.ended_tasks[1];
    assert_eq!(too_large.peak_bytes, 2 * M);
    assert!(too_large.reason.as_ref().unwrap().contains("raise the task's `limit`"));
    assert_eq!((history.counts.cancellations, history.actions.len()), (4, 4));
}

#[test]
fn successes_do_not_push_out_a_failure_and_long_labels_are_cut() {
    let manager = manager();
    manager.task(TaskKind::Query, "€".repeat(M)).start().unwrap().cancel("why");
    (0..1000).for_each(|_| drop(manager.task(TaskKind::Load, "load").start()));

    let History { ended_tasks, counts, .. } = manager.history();
    assert_eq!(ended_tasks.len(), KEPT_ENDED_TASKS + 1);
    assert_eq!(ended_tasks[KEPT_ENDED_TASKS].label, "€".repeat(341) + "…");
    let reason = ended_tasks[KEPT_ENDED_TASKS].reason.as_deref().unwrap();
    assert!(reason.ends_with("was cancelled: why"), "{reason}");
    assert_eq!(counts.ended.iter().map(|count| count.tasks).collect::<Vec<_>>(), [1, 1000]);
}

#[test]
fn repeats_fold_into_one_action_and_a_gc_counts_once_while_it_lasts() {
    let manager = manager();
    let (minor, full) = (Some((GcLevel::Minor, "high")), Some((GcLevel::Full, "high")));
    record_sample(&manager);
    for gc in [minor, minor, None, minor, full, full] {
        manager.0.history.note_gc(gc, Instant::now());
    }
    let History { actions, counts, samples, .. } = manager.history();
    let folded: Vec<_> = actions.iter().map(|action| (action.kind, action.count)).collect();
    assert_eq!(folded, [(ActionKind::FullGc, 1), (ActionKind::MinorGc, 2)]);
    assert_eq!((counts.minor_gcs, counts.full_gcs), (2, 1));
    assert!(samples.last().unwrap().full_gc);
}

#[test]
fn a_kind_keeps_the_peak_of_its_sum_after_its_tasks_are_gone() {
    let manager = manager();
    let loads = [(); 3].map(|()| manager.task(TaskKind::Load, "load").start().unwrap());
    loads.iter().for_each(|load| load.consume(5 * M));
    record_sample(&manager);
    drop(loads);
    manager.task(TaskKind::Query, "between two samples").start().unwrap().consume(7 * M);

    let totals = manager.snapshot().totals;
    let figures: Vec<_> = totals.iter().map(|total| (total.used_bytes, total.peak_bytes)).collect();
    assert_eq!(figures, [(0, 7 * M), (0, 15 * M), (0, 0), (0, 0)]);
}

#[test]
fn spill_bytes_reach_the_task_the_totals_and_the_timeline() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "q").start().unwrap();
    let before = Instant::now();
    task.spill_counter().add(0, 100);
    assert_eq!(manager.snapshot().tasks[0].state, TaskState::Running);
    task.spill_counter().add(300, 0);
    assert!(task.spill_counter().wrote_lately(before));
    assert!(!task.spill_counter().wrote_lately(Instant::now() + Duration::from_secs(1)));

    let snapshot = manager.snapshot();
    assert_eq!((snapshot.tasks[0].spill_written_bytes, snapshot.spill_read_bytes), (300, 100));
    drop(task);
    record_sample(&manager);
    let history = manager.history();
    assert_eq!(history.ended_tasks[0].spill_written_bytes, 300);
    assert_eq!(history.samples.last().unwrap().spill_written_bytes, 300);
}
