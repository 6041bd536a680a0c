//! Hash tables of 10M distinct keys, against hashbrown with its default hasher.
//!
//! Counting starts from an empty table and meets each key twice, in random order. Probing looks
//! up as many keys, half of them absent. The peer keeps its string keys in a bumpalo arena.

use std::alloc::Layout;
use std::cell::Cell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use bumpalo::Bump;
use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use memweir::containers::{BytesMap, IntMap, StringColumn};
use memweir::{Allocator, MemTracker, untracked};

use crate::board::{Board, Contender, Target, looped};

const KEYS: usize = 10_000_000;
const BATCH_ROWS: usize = 4096;
/// More than either table takes on its way.
const WARM_BYTES: usize = 1536 << 20;
const FITS: &str = "it is far under the limit";

/// The rows to count, and the rows to look up.
fn integer_keys() -> (Vec<u64>, Vec<u64>) {
    let mut rng = fastrand::Rng::with_seed(1);
    let distinct: Vec<u64> = (0..KEYS).map(|_| rng.u64(..)).collect();
    let probes = (0..KEYS)
        .map(|_| if rng.bool() { distinct[rng.usize(..KEYS)] } else { rng.u64(..) })
        .collect();
    let mut rows = distinct.repeat(2);
    rng.shuffle(&mut rows);
    (rows, probes)
}

/// Strings of 16 to 31 bytes, equal where the numbers are.
fn as_strings(numbers: &[u64]) -> StringColumn {
    let mut column = StringColumn::new();
    for number in numbers {
        let prefix = &"customer/orders"[..*number as usize % 16];
        column.try_push(format!("{prefix}{number:016x}").as_bytes()).expect(FITS);
    }
    column
}

fn batches(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).step_by(BATCH_ROWS).map(move |first| (first, BATCH_ROWS.min(rows - first)))
}

/// Compares twice: as it comes, and with free memory that was touched just before. A hypervisor can
/// take a guest's free huge pages, and then the first touch of one costs far more than any insert.
fn compare_growth<'a>(
    board: &mut Board,
    (work, operations, target): (&str, usize, Target),
    contenders: impl Fn() -> [Contender<'a>; 2],
) {
    let warmed = |(name, mut run): Contender<'a>| -> Contender<'a> {
        let touch_and_run = move |rounds| {
            let pages = untracked(|| Allocator.allocate(Layout::new::<[u8; WARM_BYTES]>()))
                .expect("the machine has room");
            // SAFETY: the block is ours, and this long.
            unsafe { pages.as_ptr().write_bytes(1, WARM_BYTES) };
            drop(pages);
            run(rounds)
        };
        (name, Box::new(touch_and_run))
    };
    board.compare(work, operations, target, contenders().into());
    let work = format!("{work}, on pages just freed");
    board.compare(&work, operations, target, contenders().map(warmed).into());
}

pub fn run(board: &mut Board, scope: &MemTracker) {
    if board.wants("tables") {
        let _entered = scope.enter();
        let (rows, probes) = integer_keys();
        integers(board, &rows, &probes);
        longest_insert(board, &probes);
        strings(board, &as_strings(&rows), &as_strings(&probes));
    }
}

fn integers(board: &mut Board, rows: &[u64], probes: &[u64]) {
    let (our_table, peer_table) = (Cell::new(IntMap::new()), Cell::new(HashMap::new()));
    let ours = || {
        drop(our_table.take());
        let mut counts = IntMap::<u64, u64>::new();
        rows.chunks(BATCH_ROWS)
            .for_each(|keys| counts.try_upsert_batch(keys, |_, count| *count += 1).expect(FITS));
        our_table.set(counts);
    };
    let peer = || {
        drop(peer_table.take());
        let mut counts = HashMap::<u64, u64>::new();
        rows.iter().for_each(|&key| *counts.entry(key).or_default() += 1);
        peer_table.set(counts);
    };
    compare_growth(board, ("count by integer key", rows.len(), Target::Faster(1.5)), || {
        [looped("memweir", ours), looped("hashbrown", peer)]
    });

    let (our_table, peer_table) = (our_table.take(), peer_table.take());
    assert_eq!(our_table.len(), peer_table.len());
    board.add_memory(
        "  its memory",
        our_table.allocated_bytes(),
        "hashbrown",
        peer_table.allocation_size(),
        Target::None,
    );
    let ours = looped("memweir", || {
        let mut sum = 0;
        probes
            .chunks(BATCH_ROWS)
            .for_each(|keys| our_table.get_batch(keys, |_, count| sum += count.unwrap_or(&0)));
        black_box(sum);
    });
    let peer = looped("hashbrown", || {
        black_box(probes.iter().filter_map(|key| peer_table.get(key)).sum::<u64>());
    });
    board.compare("probe by integer key", probes.len(), Target::Faster(1.5), vec![ours, peer]);
}

fn count_with_peer<'a>(rows: &StringColumn, keys: &'a Bump) -> HashMap<&'a [u8], u64> {
    let mut counts = HashMap::<&[u8], u64>::new();
    for key in rows.iter() {
        match counts.entry_ref(&Borrowed(key)) {
            EntryRef::Occupied(mut count) => *count.get_mut() += 1,
            EntryRef::Vacant(place) => _ = place.insert_with_key(keys.alloc_slice_copy(key), 1),
        }
    }
    counts
}

/// Lets the peer look a key up before it copies it.
#[derive(Hash)]
struct Borrowed<'a>(&'a [u8]);

impl hashbrown::Equivalent<&[u8]> for Borrowed<'_> {
    fn equivalent(&self, key: &&[u8]) -> bool {
        self.0 == *key
    }
}

fn count_with_ours(rows: &StringColumn) -> BytesMap<u64> {
    let mut counts = BytesMap::<u64>::new();
    for (first, count) in batches(rows.len()) {
        counts
            .try_upsert_batch(count, |row| &rows[first + row], |_, count| *count += 1)
            .expect(FITS);
    }
    counts
}

fn strings(board: &mut Board, rows: &StringColumn, probes: &StringColumn) {
    let ours = looped("memweir", || drop(black_box(count_with_ours(rows))));
    let peer = looped("hashbrown", || drop(black_box(count_with_peer(rows, &Bump::new()))));
    board.compare("count by string key", rows.len(), Target::Faster(1.5), vec![ours, peer]);

    let keys = Bump::new();
    let (our_table, peer_table) = (count_with_ours(rows), count_with_peer(rows, &keys));
    assert_eq!(our_table.len(), peer_table.len());
    let peer_bytes = peer_table.allocation_size() + keys.allocated_bytes();
    board.add_memory(
        "  its memory",
        our_table.allocated_bytes(),
        "hashbrown",
        peer_bytes,
        Target::None,
    );
    let ours = looped("memweir", || {
        let mut sum = 0;
        for (first, count) in batches(probes.len()) {
            our_table.get_batch(
                count,
                |row| &probes[first + row],
                |_, count| sum += count.unwrap_or(&0),
            );
        }
        black_box(sum);
    });
    let peer = looped("hashbrown", || {
        black_box(probes.iter().filter_map(|key| peer_table.get(key)).sum::<u64>());
    });
    board.compare("probe by string key", probes.len(), Target::Faster(1.5), vec![ours, peer]);
}

/// Reads the clock around every 64 inserts, so each side's figure includes 63 ordinary ones.
fn longest_of<'a, T: 'a>(
    name: &'static str,
    keys: &'a [u64],
    new: fn() -> T,
    insert: fn(&mut T, u64),
) -> Contender<'a> {
    let longest = move || {
        let mut table = new();
        let times = keys.chunks(64).map(|keys| {
            let start = Instant::now();
            keys.iter().for_each(|&key| insert(&mut table, key));
            start.elapsed()
        });
        times.max().unwrap_or_default()
    };
    (name, Box::new(move |rounds| (0..rounds).map(|_| longest()).sum::<Duration>()))
}

fn longest_insert(board: &mut Board, numbers: &[u64]) {
    // Adding its place makes each one distinct.
    let keys: Vec<u64> =
        numbers.iter().zip(0..).map(|(number, place)| number.wrapping_add(place)).collect();
    let ours = |table: &mut IntMap<u64, u64>, key| _ = table.try_insert(key, 1).expect(FITS);
    let peer = |table: &mut HashMap<u64, u64>, key| _ = table.insert(key, 1);
    compare_growth(
        board,
        ("longest insert on the way to 10M keys", 1, Target::Faster(5.0)),
        || {
            [
                longest_of("memweir", &keys, IntMap::new, ours),
                longest_of("hashbrown", &keys, HashMap::new, peer),
            ]
        },
    );
}
