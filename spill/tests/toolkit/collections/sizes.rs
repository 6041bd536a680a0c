//! Items that are larger than they look or near their bound, and many collections in one task.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memweir_spill::Error;
use memweir_spill::collections::CollectionsExt;
use serde::{Deserialize, Serialize};

use super::{all, filled};
use crate::support::{KIB, MIB, Rig};

#[test]
fn spare_capacity_after_many_small_items_ends_the_batch() {
    static LIVE: AtomicUsize = AtomicUsize::new(0);
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Line(String);
    impl Drop for Line {
        fn drop(&mut self) {
            LIVE.fetch_sub(self.0.capacity() / MIB, Relaxed);
        }
    }
    let rig = Rig::new(32 * MIB);
    for is_in_scope in [false, true] {
        let task = rig.task();
        let _scope = is_in_scope.then(|| task.enter());
        let mut sorter = task.sorter();
        (0..5000).for_each(|_| sorter.push(Line("short".into())).unwrap());
        for _ in 0..100 {
            assert!(LIVE.fetch_add(1, Relaxed) < 32);
            sorter.push(Line(String::with_capacity(MIB) + "short")).unwrap();
        }
        assert_eq!(all(sorter.finish()).len(), 5100);
    }
}

#[test]
fn items_that_are_far_larger_decoded_than_encoded_stay_within_the_limit() {
    let (rig, item) = (Rig::new(4 * MIB), || vec![None::<[[u64; 32]; 4]>; 200]);
    let task = rig.task();
    let (_scope, mut sorter) = (task.enter(), task.sorter());
    (0..300).for_each(|_| sorter.push(item()).unwrap());
    assert_eq!(sorter.finish().unwrap().map(Result::unwrap).count(), 300);
    assert!(task.peak_bytes() <= 4 * MIB, "{}", task.peak_bytes());
}

#[test]
fn every_item_can_be_an_eighth_of_the_capacity_when_it_is_read_in_the_task() {
    let rig = Rig::new(4 * MIB);
    let (task, item) = (rig.task(), |n: u8| char::from(b'a' + n).to_string().repeat(512 * KIB));
    let (_scope, mut sorter) = (task.enter(), task.sorter());
    (0..12).rev().for_each(|n| sorter.push(item(n)).unwrap());
    let firsts = sorter.finish().unwrap().map(|text| text.unwrap().as_bytes()[0]);
    assert!(firsts.eq(b'a'..b'a' + 12));
    assert!(task.peak_bytes() <= 4 * MIB, "{}", task.peak_bytes());
}

#[test]
fn an_open_merge_of_large_items_needs_no_more_memory() {
    let (rig, input) = (Rig::new(4 * MIB), vec!["x".repeat(200 * KIB); 12]);
    let task = rig.task();
    let items = filled(task.sorter(), &input).finish();
    let rest = task.tracker("rest");
    let fill = || std::iter::from_fn(|| rest.try_reserve(KIB).ok()).collect::<Vec<_>>();
    let mut held = Vec::new();
    let items = items.unwrap().map(Result::unwrap).inspect(|_| held.push(fill()));
    assert!(items.eq(input));
}

#[test]
fn a_reader_that_keeps_large_items_is_stopped_at_the_limit() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let sorter = filled(task.sorter(), &vec!["x".repeat(200 * KIB); 40]);
    let kept = task.in_scope(|| sorter.finish()?.collect::<Result<Vec<_>, _>>());
    let kept = kept.map(|items| items.len());
    assert!(matches!(kept, Err(Error::Memory(_))), "{kept:?}");
}

#[test]
fn more_sorters_than_full_workspaces_would_fit_all_finish() {
    let rig = Rig::new(8 * MIB);
    let (task, input) = (rig.task(), vec!["x".repeat(KIB); 300]);
    let sorters: Vec<_> = (0..50).map(|_| filled(task.sorter(), &input)).collect();
    sorters.into_iter().for_each(|sorter| assert!(all(sorter.finish()) == input));
    rig.assert_clean(task);
}
