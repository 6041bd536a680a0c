//! What is counted, what is revoked, and inputs that strain a limit.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memweir_spill::Error;
use memweir_spill::collections::CollectionsExt;
use memweir_testing::seeded_rng;
use serde::{Deserialize, Serialize};

use super::{all, filled, has_spilled, sort_all, sorted, visits};
use crate::support::{KIB, MIB, Rig};

/// Takes nearly all of the budget on this thread, so the collections' owner cannot be the one to spill.
fn take_all(rig: &Rig, spared_bytes: usize) {
    let bytes = rig.manager.limit_bytes() - spared_bytes;
    drop(rig.task_without_store("rival").reserve_blocking(bytes).unwrap());
    rig.store.wait_idle();
}

#[test]
fn a_sorter_is_revoked_while_its_thread_is_elsewhere_before_and_during_the_read() {
    let input = visits(&mut seeded_rng(), 12_000, 1000);
    let (rig, expected) = (Rig::new(4 * MIB), sorted(input.clone()));
    for items_read in [None, Some(0), Some(1000)] {
        let task = rig.task();
        let sorter = filled(task.sorter(), &input);
        assert!(task.used_bytes() > MIB && !has_spilled(&task));
        if items_read.is_none() {
            take_all(&rig, 256 * KIB);
        }
        let mut items = sorter.finish().unwrap().map(Result::unwrap);
        let mut output: Vec<_> = items.by_ref().take(items_read.unwrap_or(0)).collect();
        if items_read.is_some() {
            take_all(&rig, 1200 * KIB);
        }
        assert!(has_spilled(&task));
        output.extend(items);
        assert!(output == expected);
        rig.assert_clean(task);
    }
}

#[test]
fn items_that_were_sorted_in_place_are_revoked_in_mid_key() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let input: Vec<_> = (0..7000u64).map(|n| [n % 7; 4]).collect();
    let mut items = filled(task.sorter().dedup(), &input).finish().unwrap();
    assert_eq!(items.next().unwrap().unwrap(), [0; 4]);
    take_all(&rig, 192 * KIB);
    assert!(has_spilled(&task));
    assert!(items.map(Result::unwrap).eq((1..7).map(|n| [n; 4])));
    rig.assert_clean(task);
}

#[test]
fn a_queue_is_revoked_at_both_ends() {
    let (rig, input) = (Rig::new(4 * MIB), visits(&mut seeded_rng(), 16_000, 10));
    let task = rig.task();
    let queue = task.queue();
    for (round, part) in input.chunks(8000).enumerate() {
        part.iter().for_each(|visit| queue.push(visit.clone()).unwrap());
        assert_eq!(queue.pop().unwrap().unwrap(), input[round]);
    }
    assert!(!has_spilled(&task));
    take_all(&rig, 256 * KIB);
    assert!(std::iter::from_fn(|| queue.pop().unwrap()).eq(input[2..].iter().cloned()));
    drop(queue);
    rig.assert_clean(task);
}

#[test]
fn strings_from_outside_any_scope_are_counted() {
    let rig = Rig::new(64 * MIB);
    let task = rig.task();
    let _sorter = filled(task.sorter(), &vec!["x".repeat(100 * KIB); 10]);
    assert!(task.used_bytes() >= 1000 * KIB);
}

#[test]
fn memory_that_serde_cannot_see_does_not_pass_the_limit() {
    static LIVE: AtomicUsize = AtomicUsize::new(0);
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Line(String);
    impl Drop for Line {
        fn drop(&mut self) {
            LIVE.fetch_sub(self.0.capacity() / (64 * KIB), Relaxed);
        }
    }
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let lines = (0..2000).map(|n| {
        assert!(LIVE.fetch_add(1, Relaxed) < 64);
        Line(String::with_capacity(64 * KIB) + &n.to_string())
    });
    assert_eq!(task.in_scope(|| sort_all(task.sorter(), lines)).unwrap().len(), 2000);
    assert!(task.peak_bytes() <= 4 * MIB);
}

#[test]
fn items_of_an_eighth_of_the_limit_sort_and_queue() {
    let rig = Rig::new(2 * MIB);
    let (task, mut rng) = (rig.task(), seeded_rng());
    let text = |n: usize| {
        rng.alphabetic().to_string().repeat(if n.is_multiple_of(50) { 256 * KIB } else { 50 })
    };
    let input: Vec<_> = (0..1500).map(text).collect();
    let queue = task.queue();
    input.iter().for_each(|text| queue.push(text.clone()).unwrap());
    input.iter().for_each(|text| assert!(queue.pop().unwrap().as_ref() == Some(text)));
    drop(queue);
    assert!(all(filled(task.sorter(), &input).finish()) == sorted(input));
    assert!(task.peak_bytes() <= 2 * MIB);
    rig.assert_clean(task);
}

#[test]
fn an_item_or_a_folded_value_above_the_limit_is_an_error() {
    let rig = Rig::new(MIB);
    let task = rig.task();
    let (queue, mut sorter) = (task.queue(), task.sorter());
    queue.push(String::from("kept")).unwrap();
    assert!(matches!(queue.push("x".repeat(2 * MIB)), Err(Error::Memory(_))));
    assert_eq!(queue.pop().unwrap().unwrap(), "kept");
    assert!(matches!(sorter.push("x".repeat(2 * MIB)), Err(Error::Memory(_))));
    assert!(matches!(sorter.finish(), Err(Error::Memory(_))));
    drop(queue);

    let mut map = task.fold_map(|text: &mut String, more: String| {
        assert!(text.capacity() <= MIB);
        *text += &more;
    });
    let outcome = (0..4000).try_for_each(|_| map.insert((), "x".repeat(KIB)));
    let outcome = outcome.and(map.finish()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    assert!(matches!(outcome, Err(Error::Memory(_))));
    rig.assert_clean(task);
}

#[test]
fn a_map_of_few_keys_stays_in_memory_however_many_values_it_folds() {
    let rig = Rig::new(MIB);
    let task = rig.task();
    let mut map = task.fold_map(|count: &mut u64, more| *count += more);
    (0..200_000u64).for_each(|n| map.insert(n % 5000, 1).unwrap());
    assert!(all(map.finish()).into_iter().eq((0..5000).map(|key| (key, 40))));
    assert!(!has_spilled(&task));
}

#[test]
fn thousands_of_runs_are_merged_as_they_come() {
    let rig = Rig::new(256 * KIB);
    let task = rig.forced_task();
    let sorter = task.sorter_by_key(|&(key, _): &(u32, u32)| key);
    let input: Vec<_> = (0..1500).map(|n| (n * 31 % 17, n)).collect();
    input.iter().for_each(|&item| sorter.clone().push(item).unwrap());
    assert_eq!(all(sorter.finish()), sorted(input));
    assert!(task.profile().operators[0].revocations > 1000);
    assert!(task.peak_bytes() <= 256 * KIB, "{}", task.peak_bytes());
    rig.assert_clean(task);
}

#[test]
fn a_sort_ends_in_the_fifth_of_the_limit_that_is_left() {
    let (rig, input) = (Rig::new(2 * MIB), visits(&mut seeded_rng(), 15_000, 1000));
    let task = rig.task();
    let _held = task.tracker("other").try_reserve(2 * MIB / 5 * 4).unwrap();
    assert!(all(filled(task.sorter(), &input).finish()) == sorted(input));
}

#[test]
fn without_a_store_what_fits_is_sorted_and_the_rest_is_refused() {
    let (rig, input) = (Rig::new(2 * MIB), visits(&mut seeded_rng(), 30_000, 1000));
    let task = rig.task_without_store("in memory");
    assert!(all(filled(task.sorter(), &input[..5000]).finish()) == sorted(input[..5000].to_vec()));
    assert!(matches!(sort_all(task.sorter(), input), Err(Error::Memory(_))));
    rig.assert_clean(task);
}
