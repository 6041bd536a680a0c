//! A Bloom filter with one hash function, so that a lookup reads one word.

use memweir_tracker::MemoryError;

use crate::PodArray;

/// A window is the keys that differ only in this many low bits. They map to consecutive bits.
const WINDOW_BITS: u32 = 20;
const WINDOW_WORDS: usize = 1 << (WINDOW_BITS - 6);

/// [`shrink`](KeySieve::shrink) leaves at least this many bits for each one that is set.
const BITS_PER_KEY: usize = 32;

/// A Bloom filter with one bit for each 64-bit key, such as an integer or a hash.
///
/// Each aligned window of 2^20 keys maps to consecutive bits, at an offset that the window's hash
/// chooses. So clustered keys are read in sequence, and a filter of 128 KiB is exact for the keys of
/// one window. Otherwise the false positive rate is about its [`fill`](Self::fill).
///
/// ```
/// let mut filter = memweir_arena::KeySieve::try_new(128 << 10)?;
/// filter.extend([3, 900_000]);
/// assert!(filter.may_contain(3) && !filter.may_contain(4));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug)]
pub struct KeySieve {
    /// The length is a power of two.
    words: PodArray<u64>,
    /// The bits that are set in any key, and those that are set in all.
    any_bits: u64,
    all_bits: u64,
}

impl KeySieve {
    /// An empty filter of `bytes`, rounded down to a power of two of at least 8.
    pub fn try_new(bytes: usize) -> Result<Self, MemoryError> {
        let mut words = PodArray::new();
        words.try_resize(1 << (bytes / 8).max(1).ilog2(), 0)?;
        Ok(Self { words, any_bits: 0, all_bits: u64::MAX })
    }

    /// The size that gives `keys` about 32 bits each, and is at least one window.
    pub fn bytes_for(keys: usize) -> usize {
        let words = keys.div_ceil(64 / BITS_PER_KEY).clamp(WINDOW_WORDS, usize::MAX >> 5);
        8 * words.next_power_of_two()
    }

    /// The bytes that it is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.words.allocated_bytes()
    }

    /// What is added to each key of `window` to give its place.
    #[inline(always)]
    fn offset_of(window: u64) -> u64 {
        let mixed = window.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24
    }

    #[inline(always)]
    fn place_of(key: u64) -> u64 {
        key.wrapping_add(Self::offset_of(key >> WINDOW_BITS))
    }

    /// The word and the bit of `place`. Halving `words` drops the index's top bit, so filters fold.
    #[inline(always)]
    fn locate(place: u64, words: usize) -> (usize, u64) {
        ((place >> 6) as usize & words.wrapping_sub(1), 1 << (place & 63))
    }

    /// False only if `key` was never added.
    #[inline(always)]
    pub fn may_contain(&self, key: u64) -> bool {
        let (word, bit) = Self::locate(Self::place_of(key), self.words.len());
        self.words[word] & bit != 0
    }

    /// Keeps, in order, the `rows` whose keys may have been added. It has no branch that depends on
    /// a key, and hashes nothing if all added keys are in one window.
    #[inline]
    pub fn retain(&self, rows: &mut Vec<u32>, key_of: impl Fn(u32) -> u64) {
        #[inline(always)]
        fn compact(rows: &mut [u32], is_kept: impl Fn(u32) -> bool) -> usize {
            let mut kept = 0;
            for at in 0..rows.len() {
                let row = rows[at];
                rows[kept] = row;
                kept += usize::from(is_kept(row));
            }
            kept
        }
        let (words, window) = (&self.words[..], self.any_bits >> WINDOW_BITS);
        let is_set = |place| {
            let (word, bit) = Self::locate(place, words.len());
            words[word] & bit != 0
        };
        let kept = if window == self.all_bits >> WINDOW_BITS {
            let offset = Self::offset_of(window);
            compact(rows, |row| {
                let key = key_of(row);
                (key >> WINDOW_BITS == window) & is_set(key.wrapping_add(offset))
            })
        } else {
            compact(rows, |row| is_set(Self::place_of(key_of(row))))
        };
        rows.truncate(kept);
    }

    /// The share of its bits that are set.
    pub fn fill(&self) -> f64 {
        self.set_bits() as f64 / (64 * self.words.len()) as f64
    }

    fn set_bits(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Folds the filter to [`bytes_for`](Self::bytes_for) its keys, if that is smaller. The copy
    /// takes at most half of the present size.
    pub fn shrink(&mut self) -> Result<(), MemoryError> {
        let bytes = Self::bytes_for(self.set_bits());
        if bytes < 8 * self.words.len() {
            let mut folded = Self::try_new(bytes)?;
            for part in self.words.chunks(folded.words.len()) {
                folded.words.iter_mut().zip(part).for_each(|(word, more)| *word |= more);
            }
            self.words = folded.words;
        }
        Ok(())
    }
}

impl Extend<u64> for KeySieve {
    #[inline]
    fn extend<I: IntoIterator<Item = u64>>(&mut self, keys: I) {
        let words = &mut self.words[..];
        for key in keys {
            (self.any_bits, self.all_bits) = (self.any_bits | key, self.all_bits & key);
            let (word, bit) = Self::locate(Self::place_of(key), words.len());
            words[word] |= bit;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_every_key_and_rejects_most_others_however_they_are_spaced() {
        for step in [1, 3, 1 << 10, 1 << 20, 1 << 32, 0x1234_5678_9abc_def1] {
            let keys = || (0..400_000u64).map(move |number| (number, number.wrapping_mul(step)));
            let mut filter = KeySieve::try_new(4 << 20).unwrap();
            filter.extend(keys().filter(|(number, _)| number % 10 == 0).map(|(_, key)| key));
            filter.shrink().unwrap();
            assert_eq!(filter.allocated_bytes(), 256 << 10);

            assert!(keys().all(|(number, key)| number % 10 > 0 || filter.may_contain(key)));
            let wrong = keys().filter(|&(number, key)| number % 10 > 0 && filter.may_contain(key));
            assert!(wrong.count() < if step < 2 { 1 } else { 18_000 }, "step {step}");
        }
    }

    #[test]
    fn it_retains_the_rows_of_its_keys_in_one_window_or_in_several() {
        let key_of = |row: u32| (7 << 20) - 3000 + u64::from(row);
        for added in [0..0, 3000..6000, 0..3000, 2000..4000] {
            let mut filter = KeySieve::try_new(4 << 20).unwrap();
            filter.extend(added.clone().step_by(7).map(key_of));
            filter.shrink().unwrap();
            let mut rows = Vec::from_iter(0..6000);
            filter.retain(&mut rows, key_of);
            assert_eq!(rows, Vec::from_iter(added.step_by(7)));
        }
    }
}
