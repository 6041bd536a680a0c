//! Panics, bad orders, failed I/O, cancellation and early drops.

use std::cmp::Ordering;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memweir_spill::collections::CollectionsExt;
use memweir_spill::{Error, WriteFault};
use memweir_testing::seeded_rng;
use memweir_tracker::untracked;

use super::{Visit, filled, sort_all, sorted, visits};
use crate::support::{KIB, MIB, Rig};

fn fail() -> ! {
    std::panic::resume_unwind(untracked(|| Box::new("no order")))
}

#[test]
fn a_comparison_that_panics_on_any_thread_is_an_error() {
    let (rig, input) = (Rig::new(8 * MIB), visits(&mut seeded_rng(), 10_000, 1000));
    for nth in [0, 20_000, 60_000, 120_000] {
        let (task, calls) = (rig.task(), AtomicUsize::new(0));
        let sorter =
            task.sorter_by(
                move |a: &Visit, b| {
                    if calls.fetch_add(1, Relaxed) == nth { fail() } else { a.cmp(b) }
                },
            );
        let error = sort_all(sorter, input.clone()).unwrap_err();
        assert!(matches!(&error, Error::Panicked(message) if &**message == "no order"), "{error}");
        rig.assert_clean(task);
    }
}

#[test]
fn a_panic_in_a_revocation_still_serves_the_rival() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let sorter = filled(task.sorter_by(|_, _| fail()), &vec![[0u64; 4]; 10_000]);
    drop(rig.task_without_store("rival").reserve_blocking(4 * MIB - 256 * KIB).unwrap());
    assert!(matches!(sorter.finish(), Err(Error::Panicked(_))));
    rig.assert_clean(task);
}

#[test]
fn an_inconsistent_order_ends_with_every_item_or_an_error() {
    let rig = Rig::new(256 * KIB);
    for answer in [Ordering::Less, Ordering::Greater] {
        let task = rig.task();
        let compare =
            move |a: &u32, b: &u32| if (a ^ b).is_multiple_of(3) { answer } else { a.cmp(b) };
        match sort_all(task.sorter_by(compare), 0..30_000) {
            Ok(items) => assert!(sorted(items).into_iter().eq(0..30_000)),
            Err(error) => assert!(matches!(error, Error::Panicked(_)), "{error}"),
        }
        rig.assert_clean(task);
    }
}

#[test]
fn a_failed_write_or_a_damaged_block_is_an_error() {
    let (rig, input) = (Rig::new(512 * KIB), visits(&mut seeded_rng(), 6000, 1000));
    for (nth, is_write) in [(0, true), (90, true), (0, false), (90, false)] {
        let task = rig.task();
        if is_write {
            rig.faults.fail_write(nth, WriteFault::DiskFull)
        } else {
            rig.faults.flip_bit(nth)
        }
        assert!(matches!(sort_all(task.sorter(), input.clone()), Err(Error::Spill(_))));
        rig.faults.clear();
        rig.assert_clean(task);
    }
}

#[test]
fn a_queue_that_fails_in_a_revocation_has_no_length() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let queue = task.queue();
    (0..1000).for_each(|_| queue.push("x".repeat(KIB)).unwrap());
    rig.faults.fail_write(0, WriteFault::DiskFull);
    drop(rig.task_without_store("rival").reserve_blocking(4 * MIB - 256 * KIB).unwrap());
    assert!(matches!(queue.pop(), Err(Error::Spill(_))));
    assert_eq!(queue.len(), 0);
}

#[test]
fn a_cancelled_task_ends_the_output_with_its_error() {
    let (rig, input) = (Rig::new(512 * KIB), visits(&mut seeded_rng(), 6000, 1000));
    let task = rig.task();
    let mut items = filled(task.sorter(), &input).finish().unwrap();
    task.cancel("enough");
    assert!(items.next().unwrap().unwrap_err().to_string().contains("enough"));
    assert!(items.next().is_none());
    rig.assert_clean(task);
}

#[test]
fn finishing_beside_a_clone_is_refused_and_loses_nothing() {
    let task = Rig::new(MIB).task();
    let first = filled(task.sorter(), &[3, 1, 2]);
    let second = filled(first.clone(), &[5, 4]);
    assert!(matches!(first.finish(), Err(Error::StillShared { clones: 1 })));
    assert_eq!(sort_all(second, []).unwrap(), [1, 2, 3, 4, 5]);
}

#[test]
fn dropping_a_sorter_or_its_output_frees_everything() {
    let (rig, input) = (Rig::new(MIB), visits(&mut seeded_rng(), 10_000, 1000));
    let task = rig.task();
    drop(filled(task.sorter(), &input));
    assert_eq!(filled(task.sorter(), &input).finish().unwrap().take(10).count(), 10);
    rig.assert_clean(task);
}
