//! A filter that turns away most keys that were never added, with one bit of memory read.

use memweir_tracker::MemoryError;

use crate::PodArray;

/// Keys that differ only in this many low bits stay neighbours, and never share a bit.
const WINDOW_BITS: u32 = 20;
const WINDOW_WORDS: usize = 1 << (WINDOW_BITS - 6);

/// [`shrink`](KeySieve::shrink) leaves at least this many bits for each one that is set.
const SPARSENESS: usize = 32;

/// A Bloom filter with one bit for each 64-bit key, such as an integer or a hash.
///
/// Each window of a million consecutive keys lies in one piece, at a place that its hash chooses. So
/// clustered keys are read in sequence, and the filter is exact for keys of one window if it has
/// 128 KiB. Otherwise a wrong key passes about as often as a bit is set.
///
/// ```
/// let mut sieve = memweir_arena::KeySieve::try_new(128 << 10)?;
/// sieve.extend([3, 900_000]);
/// assert!(sieve.may_contain(3) && !sieve.may_contain(4));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug)]
pub struct KeySieve {
    /// A power of two of them.
    words: PodArray<u64>,
}

impl KeySieve {
    /// An empty sieve of `bytes`, rounded down to a power of two of at least 8.
    pub fn try_new(bytes: usize) -> Result<Self, MemoryError> {
        let mut words = PodArray::new();
        words.try_resize(1 << (bytes / 8).max(1).ilog2(), 0)?;
        Ok(Self { words })
    }

    /// The size that is worth having for so many keys.
    pub fn bytes_for(keys: usize) -> usize {
        let words = keys.div_ceil(64 / SPARSENESS).clamp(WINDOW_WORDS, usize::MAX >> 5);
        8 * words.next_power_of_two()
    }

    /// The bytes that it is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.words.allocated_bytes()
    }

    /// The word and the bit of `key`. The word of a smaller sieve is the low bits of this one's.
    #[inline(always)]
    fn locate(key: u64, words: usize) -> (usize, u64) {
        let window = (key >> WINDOW_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place =
            key.wrapping_add((window ^ window >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24);
        ((place >> 6) as usize & words.wrapping_sub(1), 1 << (place & 63))
    }

    /// False only if `key` was never added.
    #[inline(always)]
    pub fn may_contain(&self, key: u64) -> bool {
        let (word, bit) = Self::locate(key, self.words.len());
        self.words[word] & bit != 0
    }

    /// The share of its bits that are set.
    pub fn fill(&self) -> f64 {
        self.set_bits() as f64 / (64 * self.words.len()) as f64
    }

    fn set_bits(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Folds it to the size that is worth having for its keys, if that is smaller. It takes at most
    /// half of its size besides while it does.
    pub fn shrink(&mut self) -> Result<(), MemoryError> {
        let bytes = Self::bytes_for(self.set_bits());
        if bytes < 8 * self.words.len() {
            let mut folded = Self::try_new(bytes)?;
            for part in self.words.chunks(folded.words.len()) {
                folded.words.iter_mut().zip(part).for_each(|(word, more)| *word |= more);
            }
            *self = folded;
        }
        Ok(())
    }
}

impl Extend<u64> for KeySieve {
    #[inline]
    fn extend<I: IntoIterator<Item = u64>>(&mut self, keys: I) {
        let words = &mut self.words[..];
        for key in keys {
            let (word, bit) = Self::locate(key, words.len());
            words[word] |= bit;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_every_key_and_turns_most_others_away_however_they_are_spaced() {
        for step in [1, 3, 1 << 10, 1 << 20, 1 << 32, 0x1234_5678_9abc_def1] {
            let keys = || (0..400_000u64).map(move |number| (number, number.wrapping_mul(step)));
            let mut sieve = KeySieve::try_new(4 << 20).unwrap();
            sieve.extend(keys().filter(|(number, _)| number % 10 == 0).map(|(_, key)| key));
            sieve.shrink().unwrap();
            assert_eq!(sieve.allocated_bytes(), 256 << 10);

            assert!(keys().all(|(number, key)| number % 10 > 0 || sieve.may_contain(key)));
            let wrong = keys().filter(|&(number, key)| number % 10 > 0 && sieve.may_contain(key));
            assert!(wrong.count() < if step < 2 { 1 } else { 18_000 }, "step {step}");
        }
    }
}
