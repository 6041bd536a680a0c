//! The same answers in memory, under tight limits and with a spill after every batch.

use std::collections::{BTreeMap, VecDeque};
use std::thread;

use memweir_spill::Task;
use memweir_spill::collections::CollectionsExt;
use memweir_testing::seeded_rng;

use super::{Visit, all, filled, has_spilled, sort_all, sorted, visits};
use crate::support::{KIB, MIB, Rig};

/// Runs `check`, whose data is over 1 MiB, in each kind of task.
fn in_every_task(mut check: impl FnMut(&Task)) {
    let rig = Rig::new(32 * MIB);
    for (limit_bytes, is_forced) in
        [(32 * MIB, false), (MIB, false), (160 * KIB, false), (4 * MIB, true)]
    {
        let task = if is_forced { rig.forced_task() } else { rig.task() };
        task.set_limit(Some(limit_bytes));
        check(&task);
        assert_eq!(has_spilled(&task), limit_bytes < 32 * MIB);
        assert!(task.peak_bytes() <= limit_bytes, "{} of {limit_bytes}", task.peak_bytes());
        rig.assert_clean(task);
    }
}

#[test]
fn a_sort_by_key_is_stable_and_dedup_keeps_the_first() {
    let input = visits(&mut seeded_rng(), 12_000, 3000);
    let mut expected = sorted(input.clone());
    in_every_task(|task| {
        assert!(
            all(filled(task.sorter_by_key(|visit: &Visit| visit.user), &input).finish())
                == expected
        );
    });
    expected.dedup_by_key(|visit| visit.user);
    let rig = Rig::new(256 * KIB);
    let sorter = rig.task().sorter_by_key(|visit: &Visit| visit.user).dedup();
    assert!(all(filled(sorter, &input).finish()) == expected);
}

#[test]
fn plain_items_sort_in_memory_and_on_disk() {
    let mut rng = seeded_rng();
    let input: Vec<_> =
        (0..40_000).map(|_| [rng.u64(..50), rng.u64(..), rng.u64(..), rng.u64(..)]).collect();
    let expected = sorted(input.clone());
    in_every_task(|task| assert!(all(filled(task.sorter(), &input).finish()) == expected));
}

#[test]
fn empty_inputs_and_empty_items_sort() {
    let rig = Rig::new(MIB);
    for task in [rig.task(), rig.forced_task()] {
        assert_eq!(sort_all(task.sorter::<u8>(), []).unwrap(), [0u8; 0]);
        assert_eq!(sort_all(task.sorter(), [(); 5000]).unwrap().len(), 5000);
        assert_eq!(sort_all(task.sorter().dedup(), [(); 5000]).unwrap().len(), 1);
        rig.assert_clean(task);
    }
}

#[test]
fn items_of_every_length_around_a_fragment_and_a_block_come_back() {
    let input: Vec<_> =
        (990..1010).chain(1990..2010).chain(4000..4100).map(|len| "x".repeat(len)).collect();
    let rig = Rig::new(512 * KIB);
    let task = rig.forced_task();
    assert!(sort_all(task.sorter(), input.iter().rev().cloned()).unwrap() == input);
    rig.assert_clean(task);
}

#[test]
fn a_map_folds_each_key_s_values_in_order() {
    let input = visits(&mut seeded_rng(), 12_000, 2000);
    let value = |visit: &Visit| format!("{}{}", visit.number, visit.page);
    let mut expected = BTreeMap::<u32, String>::new();
    input.iter().for_each(|visit| *expected.entry(visit.user).or_default() += &value(visit));
    in_every_task(|task| {
        let mut map = task.fold_map(|text: &mut String, more: String| *text += &more);
        input.iter().for_each(|visit| map.insert(visit.user, value(visit)).unwrap());
        assert!(all(map.finish()).into_iter().eq(expected.clone()));
    });
}

#[test]
fn a_queue_matches_a_deque_as_it_grows_and_shrinks() {
    let mut rng = seeded_rng();
    let input = visits(&mut rng, 24_000, 10);
    in_every_task(|task| {
        let (queue, mut expected) = (task.queue(), VecDeque::new());
        for (part, pop_percent) in input.chunks(6000).zip([95, 10, 10, 70]) {
            for visit in part {
                queue.push(visit.clone()).unwrap();
                expected.push_back(visit);
                while rng.u32(..100) < pop_percent && !expected.is_empty() {
                    assert_eq!(queue.pop().unwrap().as_ref(), expected.pop_front());
                }
                assert_eq!(queue.len(), expected.len());
            }
        }
        expected
            .into_iter()
            .for_each(|visit| assert_eq!(queue.pop().unwrap().as_ref(), Some(visit)));
        assert_eq!(queue.pop().unwrap(), None);
    });
}

#[test]
fn threads_fill_a_sorter_a_map_and_a_queue_under_one_limit() {
    let input = visits(&mut seeded_rng(), 16_000, 100);
    let rig = Rig::new(MIB);
    let task = rig.task();
    let (sorter, queue) = (task.sorter::<Visit>(), task.queue::<Visit>());
    let map = task.fold_map(|count: &mut usize, more| *count += more);
    thread::scope(|scope| {
        for part in input.chunks(4000) {
            let (mut sorter, mut map, queue) = (sorter.clone(), map.clone(), &queue);
            scope.spawn(move || {
                for visit in part {
                    sorter.push(visit.clone()).unwrap();
                    map.insert(visit.user, 1).unwrap();
                    queue.push(visit.clone()).unwrap();
                }
            });
        }
    });
    let mut next_numbers = [0, 4000, 8000, 12_000];
    while let Some(visit) = queue.pop().unwrap() {
        assert_eq!(visit.number, next_numbers[visit.number / 4000]);
        next_numbers[visit.number / 4000] += 1;
    }
    assert_eq!(next_numbers, [4000, 8000, 12_000, 16_000]);
    assert_eq!(all(map.finish()).iter().map(|(_, count)| count).sum::<usize>(), input.len());
    assert!(all(sorter.finish()) == sorted(input));
    assert!(task.peak_bytes() <= MIB);
    drop(queue);
    rig.assert_clean(task);
}
