//! Who is cancelled, when, and above all who is not.

use crate::testing::*;
use crate::{GroupSettings, Limit, MemoryError, SlotPolicy, TaskKind, hook};

#[test]
fn when_every_holder_waits_the_largest_is_cancelled_and_no_other() {
    let manager = manager();
    let [a, b, c] = [("a", 30), ("b", 50), ("c", 20)].map(|(l, mib)| query(&manager, l, mib));
    let (for_a, for_b) = (waits(&a, 10), waits(&b, 10));
    assert_eq!(cancelled([&a, &b, &c]), [false; 3]);
    let for_c = waits(&c, 10);
    assert_eq!(cancelled([&a, &b, &c]), [false, true, false]);
    assert!(matches!(for_b.outcome(), Err(MemoryError::Cancelled(_))));

    // The victim's handle goes before its blocks do.
    let blocks = b.tracker("blocks");
    blocks.consume(50 * M);
    b.release(50 * M);
    drop(b);
    assert_eq!(cancelled([&a, &c]), [false; 2]);
    blocks.release(50 * M);
    assert!(for_a.outcome().is_ok() && for_c.outcome().is_ok());
}

#[test]
fn a_running_task_is_not_cancelled_for_a_deadlock_among_others() {
    let manager = manager();
    let [a, b, running] = [20, 30, 50].map(|mib| query(&manager, "q", mib));
    let _waiting = (waits(&b, 60), waits(&a, 60));
    assert_eq!(cancelled([&a, &b, &running]), [false, true, false]);
}

#[test]
fn a_second_waiter_is_not_cancelled_for_the_first_one_s_claim() {
    let manager = manager();
    let [sorter, a, b] = [90, 0, 0].map(|mib| query(&manager, "q", mib));
    let revocable = offer(&sorter, 90);
    let (for_a, for_b) = (waits(&a, 60), waits(&b, 60));
    sorter.release(90 * M);
    revocable.finish(0);
    drop(for_a.outcome().unwrap());
    assert!(for_b.outcome().is_ok());
}

#[test]
fn nobody_is_cancelled_for_a_request_that_would_fail_anyway() {
    let manager = manager();
    let (asker, other) = (query(&manager, "asker", 40), query(&manager, "other", 60));
    assert!(at_once(asker.reserve(101 * M)).is_err());
    assert_eq!(cancelled([&asker, &other]), [false; 2]);
    assert!(at_once(asker.reserve(61 * M)).is_err());
    assert_eq!(cancelled([&asker, &other]), [true, false]);
}

#[test]
fn a_request_past_a_fixed_share_fails_at_once_though_the_group_is_full_too() {
    let manager = manager();
    let (slot_policy, max_concurrency) = (SlotPolicy::Fixed, Some(2));
    let settings = GroupSettings { slot_policy, max_concurrency, ..Default::default() };
    let group = manager.create_group("g", settings).unwrap();
    let [_neighbour, asker] = [50, 40].map(|mib| {
        let task = manager.task(TaskKind::Query, "q").group(&group).start().unwrap();
        task.consume(mib * M);
        task
    });
    let error = at_once(asker.reserve(20 * M)).unwrap_err();
    assert_eq!(error.limit_report().unwrap().limit, Limit::GroupShare("g".into()));
}

#[test]
fn the_deadline_runs_from_the_last_progress_and_takes_one_victim() {
    let manager = manager();
    let [large, small, asker] = [60, 39, 0].map(|mib| query(&manager, "q", mib));
    let owner = small.in_scope(|| hook::charge(M));
    let waiting = waits(&asker, 30);
    hook::credit(owner, M);
    manager.0.arbiter.arbitrate_at(after(50));
    manager.0.arbiter.arbitrate_at(after(109));
    assert_eq!(cancelled([&large, &small, &asker]), [false; 3]);
    manager.0.arbiter.arbitrate_at(after(110));
    manager.0.arbiter.arbitrate_at(after(169));
    assert_eq!(cancelled([&large, &small, &asker]), [true, false, false]);
    manager.0.arbiter.arbitrate_at(after(170));
    assert_eq!(cancelled([&large, &small, &asker]), [true, true, false], "it never unwound");
    small.release(39 * M);
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_holder_that_ignores_a_request_to_spill_is_cancelled_at_the_deadline() {
    let manager = manager();
    let (deaf, asker) = (query(&manager, "deaf", 100), query(&manager, "asker", 0));
    let _revocable = offer(&deaf, 100);
    let _waiting = waits(&asker, 10);
    manager.0.arbiter.arbitrate_at(after(59));
    assert!(deaf.cancellation().is_none());
    manager.0.arbiter.arbitrate_at(after(60));
    assert!(deaf.cancellation().is_some());
}

#[test]
fn leftovers_are_waited_for_but_not_for_ever() {
    let manager = manager();
    let ended = query(&manager, "ended", 0);
    let (id, result) = (ended.id(), ended.tracker("result"));
    drop(ended);
    result.consume(80 * M);
    let waiting = waits(&query(&manager, "asker", 0), 30);
    manager.0.arbiter.arbitrate_at(after(60));
    let text = waiting.outcome().unwrap_err().to_string();
    assert!(text.contains(&format!("task {id} (ended) 80.0 MiB")), "{text}");
}

#[test]
fn an_overcommitter_passes_its_limit_while_there_is_room_and_then_goes_first() {
    let manager = manager();
    let builder = manager.task(TaskKind::Query, "greedy").limit(10 * M).overcommit(true);
    let (greedy, large) = (builder.start().unwrap(), query(&manager, "large", 70));
    drop(greedy.try_reserve(30 * M).unwrap());
    greedy.consume(30 * M);
    let offers = [offer(&greedy, 30), offer(&large, 70)];
    let for_large = waits(&large, 5);
    assert_eq!(offers.each_ref().map(|offer| offer.request()), [Some(25 * M), None]);
    drop(offers);
    assert!(at_once(greedy.reserve(5 * M)).is_err());
    drop(greedy);
    assert!(for_large.outcome().is_ok());
}

#[test]
fn compactions_and_global_objects_are_never_victims() {
    let manager = manager();
    let global = task(&manager, TaskKind::Global, "catalog", 50);
    let compaction = task(&manager, TaskKind::Compaction, "compaction", 40);
    let small = query(&manager, "small", 10);
    let (for_compaction, _) = (waits(&compaction, 5), at_once(small.reserve(5 * M)).unwrap_err());
    drop(small);
    drop(for_compaction.outcome().unwrap());
    assert!(at_once(compaction.reserve(20 * M)).is_err());
    assert_eq!(cancelled([&global, &compaction]), [false; 2]);
}

#[test]
fn an_unspillable_holder_of_95_percent_is_named_at_once_with_no_tiny_spills() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "q").limit(100 * M).start().unwrap();
    let (pinned, sorter) = (task.tracker("pinned"), task.tracker("sorter"));
    pinned.consume(95 * M);
    sorter.consume(5 * M);
    let revocable = sorter.revocable();
    revocable.set_bytes(5 * M);
    let error = at_once(sorter.reserve(M)).unwrap_err();
    assert_eq!(error.limit_report().unwrap().top_holders[0].label, "q/pinned");
    assert_eq!(revocable.request(), None);
}

#[test]
fn a_checkpoint_asks_for_a_spill_before_it_cancels() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "q").limit(50 * M).start().unwrap();
    task.consume(60 * M);
    let revocable = offer(&task, 30);
    assert!(task.checkpoint().is_ok());
    assert_eq!(revocable.request(), Some(20 * M));
    revocable.finish(0);
    assert_eq!(task.checkpoint().unwrap_err().limit_report().unwrap().limit, Limit::Task);
}

#[test]
fn a_holder_that_was_asked_for_little_is_not_cancelled_when_the_limit_falls_further() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "q").limit(50 * M).start().unwrap();
    task.consume(51 * M);
    let revocable = offer(&task, 50);
    assert!(task.checkpoint().is_ok() && revocable.request() == Some(11 * M));
    task.set_limit(Some(10 * M));
    assert!(task.checkpoint().is_ok());
}

#[test]
fn a_checkpoint_cancels_the_task_that_did_not_reserve_and_not_a_larger_one_that_did() {
    let manager = manager();
    let honest = query(&manager, "honest", 0);
    let reserved = honest.try_reserve(70 * M).unwrap();
    honest.consume(70 * M);
    drop(reserved);
    let careless = query(&manager, "careless", 35);
    assert!(honest.checkpoint().is_ok() && honest.checkpoint().is_ok());
    assert_eq!(cancelled([&honest, &careless]), [false, true]);
}

#[test]
fn a_dynamic_share_does_not_hide_a_full_budget_from_a_checkpoint() {
    let manager = manager();
    let settings = GroupSettings { slot_policy: SlotPolicy::Dynamic, ..Default::default() };
    let group = manager.create_group("g", settings).unwrap();
    let start = || manager.task(TaskKind::Query, "q").group(&group).start().unwrap();
    let (leak, _idle) = (start(), start());
    leak.consume(80 * M);
    assert!(leak.checkpoint().is_ok());
    let _outside = query(&manager, "outside", 30);
    assert_eq!(leak.checkpoint().unwrap_err().limit_report().unwrap().limit, Limit::Budget);
}
