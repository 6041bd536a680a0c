//! The hash tables that operators use, and `IntMap`, against hashbrown.
//!
//! Both sides allocate through `Allocator`, and so get the same huge pages and the same chunk cache.
//! Where the caller supplies the hashes, both get the same ones, and making them is not timed.

use std::hint::black_box;

use hashbrown::{HashMap, HashTable};
use memweir::containers::{HashIndex, IntMap, KeyHasher, KeyIds, StringColumn};
use memweir::{Allocator, MemTracker, PodArray};

use crate::board::{Board, FITS, looped, repeated, timed};
use crate::keys::{ORDERS, keys};

const ROWS: usize = 4 << 20;
const BATCH_ROWS: usize = 4096;
const PREFETCHED_ROWS: usize = 16;

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("tables") {
        return;
    }
    let _entered = scope.enter();
    for (size, distinct) in [("1,000", 1000), ("4M", ROWS)] {
        for order in ORDERS {
            let (rows, input) = (keys(ROWS, distinct, order), format!("{size} keys, {order}"));
            let numbers = column(&rows, |number| number.to_le_bytes().into());
            key_ids(board, &format!("KeyIds, 8 bytes, {input}"), &numbers);
            let strings = column(&rows, |number| {
                format!("{}{number:016x}", &"customer/orders"[..number as usize % 16]).into()
            });
            key_ids(board, &format!("KeyIds, 16 to 31 bytes, {input}"), &strings);
            hash_index(board, &input, &keys(distinct, distinct, "shuffled"), &rows);
            int_map(board, &input, &rows);
        }
    }
    longest_insert(board, &keys(ROWS, usize::MAX, "shuffled"));
}

fn column(numbers: &[u64], bytes_of: fn(u64) -> Vec<u8>) -> StringColumn {
    let mut column = StringColumn::new();
    numbers.iter().for_each(|&number| column.try_push(&bytes_of(number)).expect(FITS));
    column
}

/// Numbers each row's key, as an aggregation does. The peer keeps its keys and their hashes in columns.
fn key_ids(board: &mut Board, work: &str, rows: &StringColumn) {
    let hasher = KeyHasher::default();
    let hashes: Vec<_> = rows.iter().map(|key| hasher.hash_bytes(key)).collect();
    let batches = || (0..).step_by(BATCH_ROWS).zip(hashes.chunks(BATCH_ROWS));
    let (mut our_figures, mut peer_figures) = ((0, 0), (0, 0));
    let ours = looped("memweir", || {
        let (mut table, mut ids) = (KeyIds::new(), PodArray::new());
        for (first, hashes) in batches() {
            table.try_intern_batch(hashes, |row| &rows[first + row], &mut ids).expect(FITS);
            black_box(&ids);
        }
        our_figures = (table.len(), table.allocated_bytes());
    });
    let peer = looped("hashbrown", || {
        let (mut table, mut keys) = (HashTable::<u32, _>::new_in(Allocator), StringColumn::new());
        let (mut key_hashes, mut ids) = (PodArray::<u64>::new(), [0; BATCH_ROWS]);
        for (first, hashes) in batches() {
            for ((row, &hash), id) in (first..).zip(hashes).zip(&mut ids) {
                let is_same = |&id: &u32| keys[id as usize] == rows[row];
                let entry = table.entry(hash, is_same, |&id| key_hashes[id as usize]);
                let add = || {
                    keys.try_push(&rows[row]).expect(FITS);
                    key_hashes.try_push(hash).expect(FITS);
                    keys.len() as u32 - 1
                };
                *id = *entry.or_insert_with(add).get();
            }
            black_box(&ids);
        }
        let bytes = table.allocation_size() + keys.allocated_bytes() + key_hashes.allocated_bytes();
        peer_figures = (table.len(), bytes);
    });
    board.compare_slow(work, rows.len(), vec![ours, peer]);
    assert_eq!(our_figures.0, peer_figures.0);
    board.add_memory("  its memory", our_figures.1, "hashbrown", peer_figures.1);
}

/// Builds an index of known size and probes it, as a join does.
fn hash_index(board: &mut Board, input: &str, built: &[u64], probes: &[u64]) {
    let hasher = KeyHasher::default();
    let hashes_of = |keys: &[u64]| -> Vec<_> {
        keys.iter().map(|key| hasher.hash_bytes(&key.to_le_bytes())).collect()
    };
    let (built_hashes, probe_hashes) = (hashes_of(built), hashes_of(probes));
    let prefetch = |index: &HashIndex, hashes: &[u64], row: usize| {
        hashes.get(row + PREFETCHED_ROWS).into_iter().for_each(|&hash| index.prefetch(hash));
    };
    let build_ours = || {
        let mut index = HashIndex::try_with_capacity(built.len()).expect(FITS);
        for (row, (&hash, &key)) in built_hashes.iter().zip(built).enumerate() {
            prefetch(&index, &built_hashes, row);
            let is_same = |other: u32| built[other as usize] == key;
            index.try_find_or_insert(hash, is_same, row as u32).expect(FITS);
        }
        index
    };
    let build_peer = || {
        let mut table = HashTable::<u32, _>::with_capacity_in(built.len(), Allocator);
        for (row, (&hash, &key)) in built_hashes.iter().zip(built).enumerate() {
            let is_same = |&other: &u32| built[other as usize] == key;
            table.entry(hash, is_same, |&other| built_hashes[other as usize]).or_insert(row as u32);
        }
        table
    };
    let (index, table, times) = (build_ours(), build_peer(), ROWS / built.len());
    // The build side is the same for either order of the probes.
    if input.ends_with(ORDERS[0]) {
        let ours = looped("memweir", || (0..times).for_each(|_| drop(black_box(build_ours()))));
        let peer = looped("hashbrown", || (0..times).for_each(|_| drop(black_box(build_peer()))));
        let work = format!("HashIndex, building, {input}");
        board.compare_slow(&work, times * built.len(), vec![ours, peer]);
        let (our_bytes, peer_bytes) = (index.allocated_bytes(), table.allocation_size());
        board.add_memory("  its memory", our_bytes, "hashbrown", peer_bytes);
    }

    let (rows, mut our_matches, mut peer_matches) = (probe_hashes.iter().zip(probes), 0, 0);
    let ours = looped("memweir", || {
        let found = rows.clone().enumerate().filter_map(|(row, (&hash, &key))| {
            prefetch(&index, &probe_hashes, row);
            index.find(hash, |other| built[other as usize] == key)
        });
        our_matches = found.count();
    });
    let peer = looped("hashbrown", || {
        let find = |(&hash, &key)| table.find(hash, |&other| built[other as usize] == key);
        peer_matches = rows.clone().filter_map(find).count();
    });
    board.compare_slow(&format!("HashIndex, probing, {input}"), probes.len(), vec![ours, peer]);
    assert_eq!(our_matches, peer_matches);
}

fn peer_map() -> HashMap<u64, u64, hashbrown::DefaultHashBuilder, Allocator> {
    HashMap::new_in(Allocator)
}

fn int_map(board: &mut Board, input: &str, rows: &[u64]) {
    let ours = looped("memweir", || {
        let mut counts = IntMap::<u64, u64>::new();
        rows.chunks(BATCH_ROWS)
            .for_each(|keys| counts.try_upsert_batch(keys, |_, count| *count += 1).expect(FITS));
        black_box(counts);
    });
    let peer = looped("hashbrown", || {
        let mut counts = peer_map();
        rows.iter().for_each(|&key| *counts.entry(key).or_default() += 1);
        black_box(counts);
    });
    board.compare_slow(&format!("IntMap, counting, {input}"), rows.len(), vec![ours, peer]);
}

/// Reads the clock around every 64 inserts, so each side's figure includes 63 ordinary ones.
fn longest_insert(board: &mut Board, keys: &[u64]) {
    let longest = |insert: &mut dyn FnMut(u64)| {
        let times = keys.chunks(64).map(|keys| timed(|| keys.iter().for_each(|&key| insert(key))));
        times.max().unwrap_or_default()
    };
    let ours = repeated("memweir", || {
        let mut table = IntMap::<u64, u64>::new();
        longest(&mut |key| _ = table.try_insert(key, 1).expect(FITS))
    });
    let peer = repeated("hashbrown", || {
        let mut table = peer_map();
        longest(&mut |key| _ = table.insert(key, 1))
    });
    board.compare_slow("IntMap, longest insert on the way to 4M keys", 1, vec![ours, peer]);
}
