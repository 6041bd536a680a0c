//! Caches, then revocation, then waiting.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll};

use crate::testing::*;
use crate::{Cache, TaskKind};

#[test]
fn each_reclaim_step_is_tried_only_when_the_one_before_is_not_enough() {
    let manager = manager();
    let cache = PageCache::new(&manager, 20, usize::MAX);
    let _registered = manager.register_cache(0, cache.clone());
    let (sorter, scan) = (query(&manager, "sorter", 40), query(&manager, "scan", 40));
    let (revocable, asker) = (offer(&sorter, 40), query(&manager, "asker", 0));

    drop(at_once(asker.reserve(10 * M)).unwrap());
    assert_eq!((cache.cached_bytes(), revocable.request()), (10 * M, None));

    let waiting = waits(&asker, 50);
    assert_eq!((cache.cached_bytes(), revocable.request()), (0, Some(40 * M)));
    sorter.release(40 * M);
    revocable.finish(0);
    drop(waiting.outcome().unwrap());

    let waiting = waits(&asker, 70);
    assert_eq!(cancelled([&sorter, &scan, &asker]), [false; 3]);
    assert!(at_once(scan.reserve(61 * M)).is_err());
    drop(scan);
    assert_eq!(waiting.outcome().unwrap().bytes(), 70 * M);
}

#[test]
fn caches_of_lower_priority_go_first_and_an_unregistered_one_is_left_alone() {
    let manager = manager();
    let caches = [30, 30, 30].map(|mib| PageCache::new(&manager, mib, usize::MAX));
    let _high = manager.register_cache(5, caches[0].clone());
    let _low = manager.register_cache(-5, caches[1].clone());
    drop(manager.register_cache(-9, caches[2].clone()));
    let asker = query(&manager, "asker", 0);
    assert!(asker.try_reserve(101 * M).is_err());
    assert_eq!(manager.snapshot().cached_bytes, 60 * M, "a hopeless request costs no cache");
    let _reserved = asker.try_reserve(50 * M).unwrap();
    assert_eq!(caches.each_ref().map(|cache| cache.cached_bytes() / M), [20, 0, 30]);
}

#[test]
fn nobody_is_cancelled_while_a_cache_still_has_pages_to_give() {
    for pages_per_call in [usize::MAX, 7] {
        let manager = manager();
        let cache = PageCache::new(&manager, 90, pages_per_call);
        let _registered = manager.register_cache(0, cache.clone());
        let asker = query(&manager, "asker", 0);
        let _waited_for = at_once(asker.reserve(40 * M)).unwrap();
        let _tried = asker.try_reserve(30 * M).unwrap();
        assert_eq!(cache.cached_bytes(), 30 * M);
    }
}

#[test]
fn the_largest_holder_spills_down_to_the_target() {
    let manager = manager();
    let (small, large) = (query(&manager, "small", 25), query(&manager, "large", 70));
    let offers = [offer(&small, 25), offer(&large, 70)];
    let _waiting = waits(&query(&manager, "asker", 0), 10);
    assert_eq!(offers.each_ref().map(|offer| offer.request()), [None, Some(25 * M)]);
}

#[test]
fn a_full_task_limit_revokes_only_within_that_task() {
    let manager = manager();
    let neighbour = query(&manager, "neighbour", 50);
    let full = manager.task(TaskKind::Query, "full").limit(20 * M).start().unwrap();
    full.consume(20 * M);
    let offers = [offer(&neighbour, 50), offer(&full, 20)];
    let _waiting = waits(&full, 1);
    assert_eq!(offers.each_ref().map(|offer| offer.request()), [None, Some(5 * M)]);
}

#[test]
fn revocation_starts_past_nine_tenths_of_a_limit_and_after_a_refusal() {
    let manager = manager();
    let sorter = query(&manager, "sorter", 85);
    let revocable = offer(&sorter, 85);
    drop(sorter.try_reserve(5 * M).unwrap());
    assert_eq!(revocable.request(), None);
    drop(sorter.try_reserve(6 * M).unwrap());
    assert_eq!(revocable.request(), Some(11 * M));
    revocable.finish(85 * M);
    assert!(sorter.try_reserve(16 * M).is_err());
    assert_eq!(revocable.request(), Some(21 * M));
}

#[test]
fn a_blocked_sorter_with_99_percent_is_woken_for_a_neighbour_that_wants_2() {
    let manager = manager();
    let sorter = query(&manager, "sorter", 99);
    let (revocable, (woken, waker)) = (offer(&sorter, 99), Flag::with_waker());
    let mut cx = Context::from_waker(&waker);
    assert!(revocable.poll_request(&mut cx).is_pending());
    let waiting = waits(&query(&manager, "neighbour", 0), 2);
    assert!(woken.take());
    assert_eq!(revocable.poll_request(&mut cx), Poll::Ready(21 * M));
    sorter.release(21 * M);
    revocable.finish(78 * M);
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_rival_cannot_take_what_is_being_freed_for_a_waiter() {
    let manager = manager();
    let sorter = query(&manager, "sorter", 100);
    let revocable = offer(&sorter, 100);
    let (asker, rival) = (query(&manager, "asker", 0), query(&manager, "rival", 0));
    let waiting = waits(&asker, 30);
    sorter.release(20 * M);
    assert!(rival.try_reserve(10 * M).is_err());
    sorter.release(30 * M);
    revocable.finish(50 * M);
    assert!(waiting.outcome().is_ok());
    assert!(rival.try_reserve(10 * M).is_ok());
}

#[test]
fn a_minimum_is_there_for_its_holder_while_everything_else_is_taken() {
    let manager = manager();
    let (sorter, rival) = (query(&manager, "sorter", 0), query(&manager, "rival", 0));
    let workspace = sorter.tracker("workspace");
    let _held = at_once(workspace.hold_minimum(10 * M)).unwrap();
    let _rest = rival.try_reserve(90 * M).unwrap();
    let _waiting = waits(&rival, 1);
    for _ in 0..3 {
        let reserved = at_once(workspace.reserve(10 * M)).unwrap();
        workspace.consume(10 * M);
        drop(reserved);
        workspace.release(10 * M);
        assert!(rival.try_reserve(1).is_err());
    }
}

#[test]
fn every_waiter_wakes_when_the_nth_revocation_fails_is_dropped_or_panics() {
    #[derive(Clone, Copy, Debug)]
    enum Fault {
        FreesNothing,
        Dropped,
        Panics,
    }
    for fault in [Fault::FreesNothing, Fault::Dropped, Fault::Panics] {
        for nth in 0..3 {
            let manager = manager();
            let sorter = query(&manager, "sorter", 100);
            let revocable = offer(&sorter, 100);
            let askers = ["a", "b", "c"].map(|label| query(&manager, label, 0));
            let waiters = askers.each_ref().map(|asker| waits(asker, 10));
            let spill = AssertUnwindSafe(move || {
                for done in 1..=nth {
                    assert!(revocable.request().is_some());
                    sorter.release(M);
                    revocable.finish((100 - done) * M);
                }
                assert!(revocable.request().is_some());
                match fault {
                    Fault::FreesNothing => revocable.finish(0),
                    Fault::Dropped => drop(revocable),
                    Fault::Panics => std::panic::resume_unwind(Box::new(())),
                }
            });
            assert_eq!(catch_unwind(spill).is_err(), matches!(fault, Fault::Panics));
            for waiter in waiters {
                assert!(waiter.outcome().is_ok(), "{fault:?} at {nth}");
            }
        }
    }
}

#[test]
fn an_optional_reservation_waits_for_a_spill_and_for_nothing_else() {
    let manager = manager();
    let (holder, asker) = (query(&manager, "holder", 80), query(&manager, "asker", 0));
    assert!(at_once(asker.reserve_optional(10 * M)).unwrap().is_some());
    assert!(at_once(asker.reserve_optional(11 * M)).unwrap().is_none());
    assert!(at_once(asker.reserve_optional(usize::MAX)).unwrap().is_none());
    let revocable = offer(&holder, 80);
    let waiting = Waiting::on(asker.reserve_optional(30 * M));
    holder.release(revocable.request().unwrap());
    revocable.finish(0);
    assert!(waiting.outcome().unwrap().is_some());
    assert_eq!(cancelled([&holder, &asker]), [false; 2]);
}

#[test]
fn pauses_spills_and_cancellations_are_events_with_their_reasons() {
    let expected: [&[&str]; 6] = [
        &["asked to spill", "task=sorter", "tracker=runs", "the budget is full"],
        &["paused", "task=asker", "requested_bytes=20971520", "the budget is full"],
        &["resumed", "task=asker", "waited="],
        &["queued", "task=late", "its minimum is not free"],
        &["cancelled", "task=asker", "the user left"],
        &["ended", "task=sorter", "peak_bytes=94371840"],
    ];
    assert_events(&expected, || {
        let manager = manager();
        let (sorter, asker) = (query(&manager, "sorter", 90), query(&manager, "asker", 0));
        let revocable = sorter.tracker("runs").revocable();
        revocable.set_bytes(90 * M);
        let _waiting = waits(&asker, 20);
        sorter.release(30 * M);
        revocable.finish(0);
        let _late =
            Waiting::on(manager.task(TaskKind::Query, "late").minimum(50 * M).start_async());
        asker.cancel("the user left");
    });
}

#[test]
fn a_last_resort_is_asked_only_for_what_nobody_else_can_give() {
    let manager = manager();
    let (sorter, filter) = (query(&manager, "sorter", 30), query(&manager, "filter", 55));
    let (ordinary, last) = (offer(&sorter, 30), offer(&filter, 55));
    last.set_last_resort();
    let asker = query(&manager, "asker", 0);
    assert!(asker.try_reserve_optional(20 * M).unwrap().is_none());
    assert!(at_once(asker.reserve_optional(50 * M)).unwrap().is_none());
    assert_eq!((ordinary.request(), last.request()), (None, None));

    let _small = waits(&asker, 40);
    assert_eq!((ordinary.request(), last.request()), (Some(30 * M), None));
    let _large = waits(&asker, 60);
    assert!(last.request().is_some());
}

#[test]
fn a_last_resort_is_asked_when_the_rest_are_too_small() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "task").limit(90 * M).start().unwrap();
    task.consume(90 * M);
    let (small, last) = (offer(&task, 1), offer(&task, 50));
    last.set_last_resort();
    let _waiting = waits(&task, 1);
    assert!(small.request().is_none() && last.request().is_some());
}
