use std::collections::{BTreeMap, HashMap};

use memweir_arena::{IntMap, IntMultiMap, SUB_TABLES};
use memweir_tracker::untracked;

use crate::trial::Trial;

/// A count, padded so that 512 keys make a table split.
type Count = [u32; 127];

fn keys(trial: &mut Trial, rows: usize) -> Vec<i32> {
    (0..rows).map(|_| if trial.rng.u8(..50) == 0 { 0 } else { trial.rng.i32(-700..700) }).collect()
}

fn counts(map: &IntMap<i32, Count>) -> BTreeMap<i32, u32> {
    let counts: BTreeMap<_, _> = map.iter().map(|(key, count)| (key, count[0])).collect();
    assert_eq!(counts.len(), map.len());
    counts
}

fn count_into(
    map: &mut IntMap<i32, Count>,
    twin: &mut BTreeMap<i32, u32>,
    keys: &[i32],
    trial: &Trial,
) {
    trial.grow(map.bytes_to_add(keys.len()), || {
        map.try_upsert_batch(keys, |row, count| {
            count[0] += 1;
            untracked(|| *twin.entry(keys[row]).or_default() += 1);
        })
    });
}

#[test]
fn int_map_behaves_like_a_std_map() {
    Trial::at_every_failure(|trial| {
        let (mut map, mut twin) = (IntMap::with_hasher(trial.hasher()), BTreeMap::new());
        while twin.len() < 800 {
            let rows = trial.size(1000);
            let batch = keys(trial, rows);
            count_into(&mut map, &mut twin, &batch, trial);

            let probes = keys(trial, 40);
            let mut found = Vec::new();
            map.get_batch(&probes, |row, count| found.push((row, count.map(|count| count[0]))));
            assert!(
                found.into_iter().eq(probes.iter().map(|key| twin.get(key).copied()).enumerate())
            );

            let key = probes[0];
            assert_eq!(map.get_mut(key).map(|count| &mut count[0]), twin.get_mut(&key));
            if let Some(old) = trial.grow(map.bytes_to_add(1), || map.try_insert(key, [9; 127])) {
                assert_eq!(old.map(|count| count[0]), twin.insert(key, 9));
            }
            trial.assert_charged(map.allocated_bytes());
        }
        assert_eq!(counts(&map), twin);

        map.clear();
        assert!(map.is_empty() && twin.keys().all(|&key| map.get(key).is_none()));
        trial.assert_charged(map.allocated_bytes());
    });
}

#[test]
fn taking_sub_tables_deals_out_every_key_and_byte() {
    for rows in [100, 1500] {
        Trial::at_every_failure(|trial| {
            let (mut map, mut twin) = (IntMap::with_hasher(trial.hasher()), BTreeMap::new());
            let batch = keys(trial, rows);
            count_into(&mut map, &mut twin, &batch, trial);
            for index in 0..SUB_TABLES {
                let Some(taken) = trial.grow(usize::MAX, || map.try_take_sub_table(index)) else {
                    continue;
                };
                let expected =
                    twin.extract_if(.., |&key, _| map.sub_table_of(key) == index).collect();
                assert_eq!(counts(&taken), expected);
                assert!(
                    expected.keys().all(|&key| taken.get(key).is_some() && map.get(key).is_none())
                );
                trial.assert_charged(map.allocated_bytes() + taken.allocated_bytes());
            }
            assert_eq!(counts(&map), twin);
        });
    }
}

#[test]
fn int_multi_map_behaves_like_a_map_of_vecs() {
    Trial::at_every_failure(|trial| {
        let mut map = IntMultiMap::with_hasher(trial.hasher());
        let mut twin = HashMap::<i32, Vec<u32>>::new();
        for _ in 0..5 {
            let (batch, first) = (keys(trial, 300), map.row_count() as u32);
            trial.grow(map.bytes_to_add(batch.len()), || map.try_push_batch(&batch));
            for (row, &key) in (first..map.row_count() as u32).zip(&batch) {
                twin.entry(key).or_default().insert(0, row);
            }
            trial.assert_charged(map.allocated_bytes());
        }
        assert!(map.row_count() >= 4 * 300 && map.key_count() == twin.len());
        let probes: Vec<_> = (-710..710).collect();
        map.get_batch(&probes, |probe, rows| {
            let expected = twin.remove(&probes[probe]).unwrap_or_default();
            assert_eq!((rows.len(), rows.collect()), (expected.len(), expected));
        });
        assert!(twin.is_empty());
    });
}

#[test]
fn batches_see_their_own_earlier_rows_while_sub_tables_grow() {
    Trial::once(|trial| {
        let mut map = IntMap::with_hasher(trial.hasher());
        // Tiny sub-tables, so that the rows of a block compete for slots and outgrow them.
        trial.grow(usize::MAX, || map.try_take_sub_table(0)).unwrap();
        let mut twin = BTreeMap::new();
        for rows in [0, 1, 255, 256, 257, 513, 3000] {
            let batch = keys(trial, rows);
            let mut found = Vec::new();
            map.get_batch(&batch, |row, count: Option<&Count>| {
                found.push((row, count.map(|count| count[0])))
            });
            assert!(
                found.into_iter().eq(batch.iter().map(|key| twin.get(key).copied()).enumerate())
            );

            count_into(&mut map, &mut twin, &batch, trial);
            assert_eq!(counts(&map), twin);
        }
    });
}
