//! The generic tables and `HashIndex`, where the test chooses the hashes.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::thread;

use memweir_arena::{
    Bucket, Entry, HashIndex, HashTable, KeyHasher, MemoryError, PartitionedHashTable, SUB_TABLES,
    Zeroable,
};
use memweir_tracker::untracked;

use crate::trial::Trial;

/// A key that is its own hash, in a bucket so wide that few of them make a table split.
#[derive(Clone, Copy, Zeroable)]
struct Wide {
    hash: u64,
    count: u64,
    _ballast: [u64; 254],
}

impl Bucket for Wide {
    fn is_vacant(&self) -> bool {
        self.hash == 0
    }

    fn hash(&self, _: &KeyHasher) -> u64 {
        self.hash
    }
}

fn insert(entry: Entry<'_, Wide>, hash: u64) {
    match entry {
        Entry::Vacant(slot) => _ = slot.insert(Wide { hash, ..Wide::zeroed() }),
        Entry::Occupied(_) => panic!("{hash:x} is new"),
    }
}

#[test]
fn a_table_grows_by_the_rules_and_only_for_new_keys() {
    let mut table = HashTable::<Wide>::new();
    let mut sizes = Vec::new();
    for hash in 1..=2049 {
        insert(table.try_entry(hash, |bucket| bucket.hash == hash).unwrap(), hash);
        let size = (table.capacity(), table.allocated_bytes() >> 10);
        assert!(matches!(table.try_entry(1, |bucket| bucket.hash == 1), Ok(Entry::Occupied(_))));
        assert_eq!(table.capacity(), size.0);
        sizes.push(size);
    }
    sizes.dedup();
    assert_eq!(sizes, [(8, 32), (32, 128), (128, 512), (512, 2048), (2048, 8192), (4096, 16384)]);
}

#[test]
fn the_partitioned_bound_holds_however_keys_fall() {
    for sub_tables in [1, 3, 16] {
        Trial::at_every_failure(|trial| {
            let (mut table, mut twin) = (PartitionedHashTable::<Wide>::new(), Vec::new());
            while twin.len() < 300 {
                let hashes: Vec<_> = (0..trial.size(200))
                    .map(|_| trial.rng.u64(..sub_tables) << 60 | trial.rng.u64(1..1 << 60))
                    .collect();
                let presize = trial.rng.bool();
                trial.grow(table.bytes_to_add(hashes.len()), || {
                    if presize {
                        return table.try_reserve(hashes.len());
                    }
                    for hash in hashes {
                        insert(table.try_entry(hash, |bucket| bucket.hash == hash)?, hash);
                        untracked(|| twin.push(hash));
                    }
                    Ok(())
                });
                assert_eq!(table.len(), twin.len());
                trial.assert_charged(table.allocated_bytes());
            }
            assert!(
                twin.iter().all(|&hash| table.find(hash, |bucket| bucket.hash == hash).is_some())
            );
            assert_eq!(table.sub_tables().len(), SUB_TABLES);
        });
    }
}

#[test]
fn one_full_sub_table_is_priced_and_grown_alone() {
    let mut table = PartitionedHashTable::<Wide>::new();
    table.try_reserve(SUB_TABLES * 32).unwrap();
    for hash in 1..=32 {
        insert(table.try_entry(hash, |_| false).unwrap(), hash);
    }
    let (before, sub_table) = (table.allocated_bytes(), table.allocated_bytes() / SUB_TABLES);
    assert_eq!((table.bytes_to_add(0), table.bytes_to_add(1)), (0, 4 * sub_table));
    assert_eq!(table.bytes_to_add(32), 4 * sub_table);

    insert(table.try_entry(33, |_| false).unwrap(), 33);
    assert_eq!(table.allocated_bytes(), before + 3 * sub_table);
}

type Table = PartitionedHashTable<Wide>;

fn add(entry: Entry<'_, Wide>, bucket: &Wide) -> Result<(), MemoryError> {
    match entry {
        Entry::Occupied(ours) => ours.count += bucket.count,
        Entry::Vacant(slot) => _ = slot.insert(*bucket),
    }
    Ok(())
}

fn merge(target: &mut Table, source: &Table, index: usize) -> Result<(), MemoryError> {
    target.try_merge_sub_table(source, index, |ours, theirs| ours.hash == theirs.hash, add)
}

/// Tables that have split, have not, and are empty, with the counts of them all.
fn partial_counts(trial: &mut Trial) -> ([Table; 4], HashMap<u64, u64>) {
    let (hasher, mut twin) = (trial.hasher(), HashMap::new());
    let tables = [20, 400, 0, 100].map(|rows| {
        let mut table = Table::new();
        for _ in 0..rows {
            let hash = hasher.hash_one(trial.rng.u16(..500));
            let bucket = Wide { hash, count: 1, ..Wide::zeroed() };
            let count = || add(table.try_entry(hash, |ours| ours.hash == hash)?, &bucket);
            if trial.grow(usize::MAX, count).is_some() {
                *twin.entry(hash).or_default() += 1;
            }
        }
        table
    });
    (tables, twin)
}

#[track_caller]
fn assert_counts(tables: &[Table], twin: &HashMap<u64, u64>) {
    let buckets = tables.iter().flat_map(Table::iter);
    assert_eq!(buckets.clone().count(), twin.len());
    assert_eq!(&buckets.map(|bucket| (bucket.hash, bucket.count)).collect::<HashMap<_, _>>(), twin);
}

#[test]
fn a_refused_merge_can_be_repeated() {
    Trial::at_every_failure(|trial| {
        let ([mut total, sources @ ..], twin) = partial_counts(trial);
        for source in &sources {
            for index in 0..SUB_TABLES {
                let bound = total.bytes_to_add(source.sub_table(index).count());
                while trial.grow(bound, || merge(&mut total, source, index)).is_none() {}
            }
        }
        assert_counts(&[total], &twin);
    });
}

#[test]
fn sub_tables_merge_side_by_side() {
    Trial::once(|trial| {
        let (sources, twin) = &partial_counts(trial);
        let mut targets = [(); SUB_TABLES].map(|()| Table::new());
        thread::scope(|scope| {
            for (index, target) in targets.iter_mut().enumerate() {
                scope.spawn(move || {
                    sources.iter().for_each(|source| merge(target, source, index).unwrap());
                });
            }
        });
        assert_counts(&targets, twin);
    });
}

#[test]
#[should_panic = "different hashers"]
fn tables_with_different_hashers_do_not_merge() {
    drop(merge(&mut Table::new(), &Table::with_hasher(KeyHasher::with_seed(1)), 0));
}

#[test]
fn hash_index_behaves_like_a_hash_map_with_any_hash() {
    for hash_mask in [u64::MAX, 0b11, 0b11 << 62, 0] {
        Trial::at_every_failure(|trial| {
            let hasher = trial.hasher();
            let hash = |key: u16| hasher.hash_one(key) & hash_mask;
            let rows: Vec<_> = (0..400).map(|_| trial.rng.u16(..300)).collect();
            let (mut index, mut twin) = (HashIndex::new(), HashMap::new());
            for (row, &key) in (0..).zip(&rows) {
                let replaced = trial.grow(index.bytes_to_add(1), || {
                    let found =
                        index.try_find_or_insert(hash(key), |at| rows[at as usize] == key, row)?;
                    Ok(found.map(|latest| std::mem::replace(latest, row)))
                });
                if let Some(replaced) = replaced {
                    assert_eq!(replaced, twin.insert(key, row));
                }
            }
            assert_eq!((index.len(), index.values().count()), (twin.len(), twin.len()));
            for key in 0..320 {
                index.prefetch(hash(key));
                let found = index.find(hash(key), |at| rows[at as usize] == key);
                assert_eq!(found, twin.get(&key).copied());
            }
            trial.assert_charged(index.allocated_bytes());
        });
    }
}

#[test]
fn a_presized_hash_index_costs_what_it_said_and_never_grows() {
    for rows in [0, 1, 8, 9, 4096, 4097] {
        Trial::once(|trial| {
            let bytes = HashIndex::bytes_for(rows);
            let mut index = trial.grow(bytes, || HashIndex::try_with_capacity(rows)).unwrap();
            index.prefetch(u64::MAX);
            trial.grow(0, || {
                (0..rows as u32).try_for_each(|row| {
                    index.try_find_or_insert(row.into(), |_| false, row).map(drop)
                })
            });
            assert_eq!((index.len(), index.allocated_bytes()), (rows, bytes));
            index.clear();
            assert_eq!((index.find(0, |_| true), index.allocated_bytes()), (None, bytes));
        });
    }
    assert_eq!(HashIndex::bytes_for(4096), 4096 * 2 * 8);
}

#[test]
fn an_index_offers_each_value_of_a_hash_once() {
    Trial::once(|trial| {
        let (mut index, hash) = (HashIndex::new(), trial.rng.u64(..));
        for len in 0..20 {
            let mut offered = Vec::new();
            let refuse = |value| {
                offered.push(value);
                false
            };
            assert_eq!(index.find(hash, refuse), None);
            offered.sort_unstable();
            assert!(offered.into_iter().eq(0..len));
            assert!((0..len).all(|value| index.find(hash, |other| other == value) == Some(value)));
            trial
                .grow(usize::MAX, || index.try_find_or_insert(hash, |_| false, len).map(drop))
                .unwrap();
        }
    });
}
