//! Workload groups.

use futures::FutureExt;
use memweir_tracker::{
    GroupSettings, Limit, MemoryManager, Settings, Size, SlotPolicy, Task, TaskBuilder, TaskKind,
    WorkloadGroup,
};

use crate::{M, holding, query};

/// A group of 100 MiB under a roomy budget, and a way to describe its tasks.
fn group(settings: GroupSettings) -> (WorkloadGroup, impl Fn() -> TaskBuilder) {
    let manager = MemoryManager::with_budget(1000 * M).unwrap();
    let settings = GroupSettings { limit: Size::Percent(10.0), ..settings };
    let group = manager.create_group("g", settings).unwrap();
    (group.clone(), move || query(&manager, "q").group(&group))
}

/// Checks that `task` can have `mib` more, and which limit refuses the next byte.
#[track_caller]
fn assert_room(task: &Task, mib: usize, limit: Limit) {
    drop(task.try_reserve(mib * M).unwrap());
    assert_eq!(task.try_reserve(mib * M + 1).unwrap_err().limit_report().unwrap().limit, limit);
}

fn whole() -> Limit {
    Limit::Group("g".into())
}

fn share() -> Limit {
    Limit::GroupShare("g".into())
}

#[test]
fn without_a_slot_policy_only_own_limits_divide_a_group() {
    let (group, task) = group(GroupSettings { max_concurrency: Some(4), ..Default::default() });
    let (first, limited) = (holding(task(), 30), holding(task().limit(20 * M), 0));
    assert_room(&first, 70, whole());
    assert_room(&limited, 20, Limit::Task);
    assert_eq!((group.used_bytes(), group.limit_bytes()), (30 * M, 100 * M));
}

#[test]
fn fixed_shares_follow_the_cap_and_the_limit() {
    let (slot_policy, max_concurrency) = (SlotPolicy::Fixed, Some(4));
    let (group, task) = group(GroupSettings { slot_policy, max_concurrency, ..Default::default() });
    let (single, double) = (holding(task(), 0), holding(task().slots(2), 0));
    assert_room(&single, 25, share());
    assert_room(&double, 50, share());
    group.set_limit(40 * M).unwrap();
    assert_room(&single, 10, share());
}

#[test]
fn dynamic_shares_follow_the_running_slots_and_apply_above_the_low_watermark() {
    let (_, task) = group(GroupSettings { slot_policy: SlotPolicy::Dynamic, ..Default::default() });
    let first = holding(task(), 0);
    assert_room(&first, 100, whole());
    let triple = holding(task().slots(3), 0);
    assert_room(&first, 75, share());
    triple.consume(60 * M);
    assert_room(&first, 25, share());
    drop(triple);
    assert_room(&first, 100, whole());
}

#[test]
fn tasks_past_the_cap_start_in_order() {
    let (_, task) = group(GroupSettings { max_concurrency: Some(2), ..Default::default() });
    let first = holding(task(), 0);
    let mut wide = Box::pin(task().slots(usize::MAX).start_async());
    let mut narrow = Box::pin(task().start_async());
    assert!((&mut wide).now_or_never().is_none() && (&mut narrow).now_or_never().is_none());
    drop(first);
    let wide = wide.now_or_never().unwrap().unwrap();
    assert!((&mut narrow).now_or_never().is_none());
    drop(wide);
    assert!(narrow.now_or_never().unwrap().is_ok());
}

#[test]
fn spilling_starts_at_the_high_watermark_and_aims_for_the_low() {
    let (_, task) = group(GroupSettings::default());
    let sorter = holding(task(), 80);
    let revocable = sorter.revocable();
    revocable.set_bytes(80 * M);
    drop(sorter.try_reserve(5 * M).unwrap());
    assert_eq!(revocable.request(), None);
    drop(sorter.try_reserve(6 * M).unwrap());
    assert_eq!(revocable.request(), Some(11 * M));
}

#[test]
fn any_spill_switch_stops_a_query_but_a_load_still_flushes() {
    let is_asked = |kind, [runtime, in_group, own]: [bool; 3]| {
        let mut settings = Settings::default();
        (settings.budget, settings.spill) = (Some((100 * M).into()), runtime);
        let manager = MemoryManager::new(settings, None).unwrap();
        let settings = GroupSettings { spill: in_group, ..Default::default() };
        let group = manager.create_group("g", settings).unwrap();
        let task = holding(manager.task(kind, "t").group(&group).spill(own), 100);
        let revocable = task.revocable();
        revocable.set_bytes(100 * M);
        assert!(task.try_reserve(M).is_err());
        assert_eq!(task.spill_enabled(), revocable.request().is_some());
        task.spill_enabled()
    };
    assert!(is_asked(TaskKind::Query, [true; 3]));
    for off in 0..3 {
        assert!(!is_asked(TaskKind::Query, [0, 1, 2].map(|switch| switch != off)));
    }
    assert!(is_asked(TaskKind::Load, [false, false, true]));
}
