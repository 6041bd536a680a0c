//! A radix sort of 64-bit entries, most significant digit first.
//!
//! Each digit is scaled to the span of the entries that it splits, so clustered keys waste no pass.
//! There are about as many buckets as entries, and one insertion sort orders all the small ones.

/// So few entries are sorted by comparison.
const FEW_ENTRIES: usize = 32;
const FEW_BUCKETS: usize = 256;
/// Their counts take half of a core's first cache.
const MANY_BUCKETS: usize = 4096;

/// Sorts fewer than 2^32 entries, whose lowest `position_bits` ascend already. `scratch` is at least
/// as long as `entries`.
pub(super) fn sort(entries: &mut [u64], scratch: &mut [u64], position_bits: u32) {
    match entries.len() {
        ..=FEW_ENTRIES => entries.sort_unstable(),
        count if count < 2 * FEW_BUCKETS => split::<FEW_BUCKETS>(entries, scratch, position_bits),
        _ => split::<MANY_BUCKETS>(entries, scratch, position_bits),
    }
}

#[inline(never)]
fn split<const BUCKETS: usize>(entries: &mut [u64], scratch: &mut [u64], position_bits: u32) {
    let bounds = |(least, most): (u64, u64), &entry: &u64| (least.min(entry), most.max(entry));
    let (least, most) = entries.iter().fold((u64::MAX, 0), bounds);
    let base = least >> position_bits << position_bits;
    let Some(top_bit) = ((most - base) >> position_bits).checked_ilog2() else { return };
    let digit_bits = (entries.len().ilog2() + 1).min(BUCKETS.ilog2());
    let shift = position_bits + (top_bit + 1).saturating_sub(digit_bits);
    let digit = |entry: u64| ((entry - base) >> shift) as usize % BUCKETS;

    let (mut cursors, buckets) = ([0u32; BUCKETS], digit(most) + 1);
    entries.iter().for_each(|&entry| cursors[digit(entry)] += 1);
    let (mut total, mut largest) = (0, 0);
    for cursor in &mut cursors[..buckets] {
        largest = largest.max(*cursor);
        total += std::mem::replace(cursor, total);
    }
    let scratch = &mut scratch[..entries.len()];
    for &entry in entries.iter() {
        let cursor = &mut cursors[digit(entry)];
        scratch[*cursor as usize] = entry;
        *cursor += 1;
    }
    if largest as usize > FEW_ENTRIES / 4 && shift > position_bits {
        let mut start = 0;
        for end in cursors[..buckets].iter().map(|&end| end as usize) {
            if end - start > FEW_ENTRIES / 4 {
                sort(&mut scratch[start..end], entries, position_bits);
            }
            start = end;
        }
    }
    insert_all(scratch, entries);
}

/// An insertion sort that moves the entries of `from` into `to`. Most of them move one place or none,
/// and those take no branch.
fn insert_all(from: &[u64], to: &mut [u64]) {
    let mut largest = from[0];
    for (end, &entry) in from[1..].iter().enumerate() {
        let (smaller, mut at) = (entry.min(largest), end);
        largest = largest.max(entry);
        while at > 0 && to[at - 1] > smaller {
            to[at] = to[at - 1];
            at -= 1;
        }
        to[at] = smaller;
    }
    to[from.len() - 1] = largest;
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_distribution_is_sorted() {
        let mut rng = memweir_testing::seeded_rng();
        for round in 0..200 {
            let (count, mask) = (rng.u64(..1 << (round % 14)), rng.u64(..) >> rng.u32(..64));
            // Shifts make the keys cluster near zero at every scale.
            let shifts = [1, 48][rng.usize(..2)];
            let entry = |position| (rng.u64(..) & mask) >> rng.u32(..shifts) << 16 | position;
            let mut entries: Vec<u64> = (0..count).map(entry).collect();
            let (mut expected, mut scratch) = (entries.clone(), entries.clone());
            expected.sort_unstable();
            super::sort(&mut entries, &mut scratch, 16);
            assert_eq!(entries, expected);
        }
    }
}
