use std::collections::{HashMap, HashSet};

use memweir_arena::{BytesMap, KeyHasher, KeyIds, PodArray, SUB_TABLES};
use memweir_testing::seeded_rng;
use memweir_tracker::untracked;

use crate::trial::Trial;

/// More keys than a table of 8-byte buckets holds before it splits.
const PAST_SPLIT: usize = 34_000;

fn batch(trial: &mut Trial, rows: usize) -> (Vec<Vec<u8>>, usize) {
    let keys: Vec<_> = (0..rows).map(|_| trial.key()).collect();
    let bytes = keys.iter().map(Vec::len).sum();
    (keys, bytes)
}

/// Distinct keys of 1 to 28 bytes.
fn numbered_keys(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|n| format!("{n:_<width$}", width = n % 29).into_bytes()).collect()
}

#[test]
fn key_ids_number_keys_by_first_appearance_with_any_hash() {
    for (hash_mask, max_rows) in [(u64::MAX, 600), (0b11, 60), (0, 60)] {
        Trial::at_every_failure(|trial| {
            let hasher = trial.hasher();
            let (mut groups, mut twin) = (KeyIds::new(), HashMap::new());
            let mut ids = PodArray::new();
            while trial.grow(usize::MAX, || ids.try_reserve(max_rows)).is_none() {}
            for round in 0..20 {
                let rows = trial.size(max_rows);
                let (keys, bytes) = batch(trial, rows);
                let hashes: Vec<_> =
                    keys.iter().map(|key| hasher.hash_bytes(key) & hash_mask).collect();
                if round % 7 == 3 {
                    trial
                        .grow(groups.bytes_to_add(rows, bytes), || groups.try_reserve(rows, bytes));
                }
                let done = trial.grow(groups.bytes_to_add(rows, bytes), || {
                    groups.try_intern_batch(&hashes, |row| &keys[row], &mut ids)
                });
                assert_eq!(done.is_some(), ids.len() == rows);
                for (key, &id) in keys.iter().zip(&ids) {
                    let next = twin.len() as u32;
                    assert_eq!(id, *twin.entry(key.clone()).or_insert(next));
                }
                for (key, &hash) in keys.iter().zip(&hashes) {
                    assert_eq!(groups.find(hash, key), twin.get(key).copied());
                }
                assert_eq!(groups.len(), twin.len());
                assert_eq!(groups.key_bytes(), twin.keys().map(Vec::len).sum());
                assert!(twin.iter().all(|(key, &id)| groups.key(id) == key));
                if round == 10 {
                    groups.clear();
                    twin.clear();
                }
                trial.assert_charged(groups.allocated_bytes() + ids.allocated_bytes());
            }
        });
    }
}

#[test]
fn key_ids_survive_a_refusal_at_every_point_of_the_split() {
    let keys = numbered_keys(PAST_SPLIT);
    let hasher = KeyHasher::with_seed(seeded_rng().u64(..));
    let hashes: Vec<_> = keys.iter().map(|key| hasher.hash_bytes(key)).collect();
    Trial::at_every_failure(|trial| {
        let (mut groups, mut ids) = (KeyIds::new(), PodArray::new());
        for (keys, hashes) in keys.chunks(4000).zip(hashes.chunks(4000)) {
            let (first, bytes) = (groups.len() as u32, keys.iter().map(Vec::len).sum());
            loop {
                ids.clear();
                let bound = groups.bytes_to_add(keys.len(), bytes) + ids.bytes_to_add(keys.len());
                let intern = || groups.try_intern_batch(hashes, |row| &keys[row], &mut ids);
                if trial.grow(bound, intern).is_some() {
                    break;
                }
            }
            assert!(ids.iter().copied().eq(first..first + keys.len() as u32));
        }
        for id in (0..PAST_SPLIT).step_by(97) {
            assert_eq!(groups.find(hashes[id], &keys[id]), Some(id as u32));
        }
        trial.assert_charged(groups.allocated_bytes() + ids.allocated_bytes());
    });
}

#[test]
fn large_key_ids_are_read_from_many_threads_and_refilled_in_place() {
    let keys = numbered_keys(2 * PAST_SPLIT);
    let hashes: Vec<_> = keys.iter().map(|key| KeyHasher::default().hash_bytes(key)).collect();
    let (mut groups, mut ids) = (KeyIds::new(), PodArray::new());
    groups.try_reserve(PAST_SPLIT, 20 * PAST_SPLIT).unwrap();
    let presized = groups.allocated_bytes();
    for _ in 0..2 {
        groups.clear();
        groups.try_intern_batch(&hashes[..PAST_SPLIT], |row| &keys[row], &mut ids).unwrap();
        assert_eq!(groups.allocated_bytes(), presized);
    }
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(groups.iter().eq(&keys[..PAST_SPLIT])));
        scope.spawn(|| {
            let mut found = Vec::new();
            groups.find_batch(&hashes, |row| &keys[row], |_, id| found.push(id));
            let expected = (0..2 * PAST_SPLIT).map(|row| (row < PAST_SPLIT).then_some(row as u32));
            assert!(found.into_iter().eq(expected));
        });
    });
}

#[test]
fn bytes_map_behaves_like_a_hash_map() {
    Trial::at_every_failure(|trial| {
        let mut map = BytesMap::<u64>::with_hasher(trial.hasher());
        let mut twin = HashMap::new();
        for _ in 0..8 {
            let rows = trial.size(1500) + 1;
            let (keys, bytes) = batch(trial, rows);
            let mut visited = 0;
            map.get_batch(
                rows,
                |row| &keys[row],
                |row, count| {
                    assert_eq!((row, count), (visited, twin.get(&keys[row])));
                    visited += 1;
                },
            );
            assert_eq!(visited, rows);

            let key = trial.key();
            assert_eq!(map.get_mut(&key), twin.get_mut(&key));
            if let Some(old) =
                trial.grow(map.bytes_to_add(1, key.len()), || map.try_insert(&key, 9))
            {
                assert_eq!(old, twin.insert(key, 9));
            }
            trial.grow(map.bytes_to_add(rows, bytes), || {
                map.try_upsert_batch(
                    rows,
                    |row| &keys[row],
                    |row, count| {
                        *count += 1;
                        untracked(|| *twin.entry(keys[row].clone()).or_default() += 1);
                    },
                )
            });
            assert_eq!((map.len(), map.values().len()), (twin.len(), twin.len()));
            trial.assert_charged(map.allocated_bytes());
        }
        assert!(map.iter().all(|(key, count)| twin.get(key) == Some(count)));
    });
}

#[test]
fn a_large_bytes_map_counts_every_row_of_one_long_batch() {
    let keys = numbered_keys(PAST_SPLIT);
    let mut map = BytesMap::<u8>::new();
    let key_at = |row: usize| &*keys[row % PAST_SPLIT];
    map.try_upsert_batch(2 * PAST_SPLIT, key_at, |_, count| *count += 1).unwrap();
    assert!(map.iter().eq(keys.iter().map(|key| (&**key, &2))));
}

#[test]
fn key_ids_merge_by_sub_table_with_any_hash() {
    for hash_mask in [u64::MAX, 0b11] {
        Trial::at_every_failure(|trial| {
            let hasher = trial.hasher();
            let sources = [(200, true), (0, false), (60, false)].map(|(rows, is_split)| {
                let mut source = KeyIds::new();
                for key in batch(trial, rows).0 {
                    let hash = hasher.hash_bytes(&key) & hash_mask;
                    let bound = source.bytes_to_add(1, key.len());
                    while trial.grow(bound, || source.try_intern(hash, &key)).is_none() {}
                }
                let bound = source.bytes_to_split();
                while is_split && trial.grow(bound, || source.try_split()).is_none() {}
                source
            });
            let mut merged = Vec::new();
            for index in 0..SUB_TABLES {
                let mut target = KeyIds::new();
                for source in &sources {
                    let ids: Vec<u32> = source.sub_table(index).collect();
                    let bytes = ids.iter().map(|&id| source.key(id).len()).sum();
                    let mut pairs = Vec::with_capacity(ids.len());
                    while trial
                        .grow(target.bytes_to_add(ids.len(), bytes), || {
                            pairs.clear();
                            target.try_merge_sub_table(source, index, |from, to| {
                                pairs.push((from, to))
                            })
                        })
                        .is_none()
                    {}
                    assert!(pairs.iter().map(|&(from, _)| from).eq(ids));
                    assert!(pairs.iter().all(|&(from, to)| source.key(from) == target.key(to)));
                }
                merged.extend(target.iter().map(<[u8]>::to_vec));
            }
            let expected: HashSet<_> = sources.iter().flat_map(KeyIds::iter).collect();
            assert_eq!(merged.len(), expected.len());
            assert_eq!(merged.iter().map(Vec::as_slice).collect::<HashSet<_>>(), expected);
        });
    }
}

#[test]
fn batches_tell_apart_many_keys_that_share_hashes() {
    Trial::once(|trial| {
        let (mut groups, mut ids, mut twin) = (KeyIds::new(), PodArray::new(), HashMap::new());
        while twin.len() < 12_000 {
            let numbers: Vec<u64> =
                (0..trial.size(2000)).map(|_| trial.rng.u64(..20_000)).collect();
            let hashes: Vec<u64> = numbers.iter().map(|number| number / 3).collect();
            let keys: Vec<String> = numbers
                .iter()
                .map(|&number| format!("{number:0$}", number as usize % 20))
                .collect();
            let key_at = |row: usize| keys[row].as_bytes();

            let mut found = Vec::new();
            groups.find_batch(&hashes, key_at, |row, id| found.push((row, id)));
            assert!(
                found
                    .into_iter()
                    .eq(numbers.iter().map(|number| twin.get(number).copied()).enumerate())
            );

            trial.grow(usize::MAX, || groups.try_intern_batch(&hashes, key_at, &mut ids)).unwrap();
            assert_eq!(ids.len(), numbers.len());
            for (&number, &id) in numbers.iter().zip(&ids) {
                let next = twin.len() as u32;
                assert_eq!(id, *twin.entry(number).or_insert(next));
            }
        }
    });
}
