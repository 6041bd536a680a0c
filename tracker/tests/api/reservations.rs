//! The arithmetic of reservations, and limits that change.

use memweir_tracker::{GroupSettings, Limit, MemoryManager, Task, WorkloadGroup};

use crate::{M, holding, manager, query};

#[test]
fn allocations_draw_a_reservation_down_and_frees_fill_it_up() {
    let task = holding(query(&manager(), "q"), 20);
    let below = task.tracker("below");
    let reserved = task.try_reserve(10 * M).unwrap();
    below.consume(4 * M);
    assert_eq!(task.reserved_bytes(), 6 * M);
    below.consume(8 * M);
    assert_eq!(task.reserved_bytes(), 0);
    below.release(5 * M);
    assert_eq!(task.reserved_bytes(), 3 * M);
    task.release(20 * M);
    assert_eq!(task.reserved_bytes(), 10 * M);
    drop(reserved);
    assert_eq!((task.used_bytes(), task.reserved_bytes()), (7 * M, 0));
}

#[test]
fn an_unused_reservation_goes_back_whole_beside_a_spent_one() {
    let task = holding(query(&manager(), "q"), 0);
    let _spent = task.try_reserve(50 * M).unwrap();
    task.consume(50 * M);
    for _ in 0..2 {
        drop(task.try_reserve(50 * M).unwrap());
        assert_eq!(task.reserved_bytes(), 0);
    }
}

#[test]
fn ending_a_spent_reservation_leaves_the_others_whole() {
    let task = holding(query(&manager(), "q"), 10);
    let (spent, _kept) = (task.try_reserve(10 * M).unwrap(), task.try_reserve(10 * M).unwrap());
    task.release(10 * M);
    task.consume(10 * M);
    drop(spent);
    assert_eq!(task.reserved_bytes(), 10 * M);
}

#[test]
fn a_minimum_stays_held_as_its_task_allocates_and_frees() {
    let manager = manager();
    let task = holding(query(&manager, "q").minimum(40 * M), 0);
    let rival = holding(query(&manager, "rival"), 0);
    for (used_mib, room_mib) in [(0, 60), (30, 60), (70, 30), (10, 60)] {
        task.set_bytes(used_mib * M);
        assert!(rival.try_reserve(room_mib * M).is_ok());
        assert!(rival.try_reserve(room_mib * M + 1).is_err());
    }
    drop(task);
    assert!(rival.try_reserve(100 * M).is_ok());
}

#[test]
fn sizes_near_the_end_of_usize_are_refused_by_the_real_limit_and_change_nothing() {
    for budget_bytes in [100 * M, usize::MAX] {
        let manager = MemoryManager::with_budget(budget_bytes).unwrap();
        let task = holding(query(&manager, "q").minimum(M), 1);
        let tracker = task.tracker("t");
        let _held = tracker.try_reserve(M).unwrap();
        for bytes in [usize::MAX, usize::MAX - 1, isize::MAX as usize + 1, 1 << 62, 1 << 60] {
            let errors = [
                tracker.try_reserve(bytes).unwrap_err(),
                tracker.reserve_blocking(bytes).unwrap_err(),
                futures::executor::block_on(tracker.hold_minimum(bytes)).unwrap_err(),
                tracker.in_scope(|| memweir_tracker::admit(bytes)).unwrap_err(),
                query(&manager, "huge").minimum(bytes).start().unwrap_err(),
            ];
            for error in errors {
                let report = error.limit_report().unwrap();
                assert_eq!((&report.limit, report.requested_bytes), (&Limit::Budget, bytes));
            }
        }
        assert_eq!((manager.used_bytes(), manager.snapshot().reserved_bytes), (M, M));
        assert_eq!(tracker.try_reserve(0).unwrap().bytes(), 0);
    }
}

#[test]
fn a_lowered_limit_acts_at_the_next_safe_point() {
    type Lower = fn(&MemoryManager, &WorkloadGroup, &Task);
    let cases: [(Limit, Lower); 3] = [
        (Limit::Task, |_, _, task| task.set_limit(Some(40 * M))),
        (Limit::Group("g".into()), |_, group, _| group.set_limit(40 * M).unwrap()),
        (Limit::Budget, |manager, _, _| manager.set_limit(40 * M).unwrap()),
    ];
    for (limit, lower) in cases {
        let manager = manager();
        let settings = GroupSettings { limit: (90 * M).into(), ..Default::default() };
        let group = manager.create_group("g", settings).unwrap();
        let task = holding(query(&manager, "q").group(&group), 50);
        lower(&manager, &group, &task);
        assert!(task.cancellation().is_none());
        assert_eq!(task.checkpoint().unwrap_err().limit_report().unwrap().limit, limit);
    }
}
