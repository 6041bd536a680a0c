//! Hashing and comparing keys.
//!
//! Hashes come from foldhash's quality variant, so any subset of the 64 bits can choose a bucket,
//! a sub-table or a spill partition. The default seed is drawn once per process: hashes agree
//! between threads and operators, and must never be stored for another process to read.

use std::fmt;
use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::LazyLock;

use foldhash::SharedSeed;
use foldhash::quality::{FixedState, FoldHasher};

/// A seeded hash function for keys. It is fast and well mixed, but not cryptographic.
///
/// ```
/// use memweir_arena::KeyHasher;
///
/// let hasher = KeyHasher::default();
/// assert_eq!(hasher.hash_bytes(b"weir"), KeyHasher::default().hash_bytes(b"weir"));
/// assert_ne!(hasher.hash_bytes(b"weir"), KeyHasher::with_seed(1).hash_bytes(b"weir"));
/// ```
#[derive(Clone, Copy)]
pub struct KeyHasher {
    seed: u64,
    shared: &'static SharedSeed,
}

impl KeyHasher {
    /// A hasher that gives the same hashes in every run of one build, for tests and benchmarks.
    /// Colliding keys can be worked out for it, so keep the default for untrusted data.
    pub fn with_seed(seed: u64) -> Self {
        // foldhash wants random-looking bits in its seed, and callers pass 0, 1, 2.
        Self { seed: FixedState::default().hash_one(seed), shared: SharedSeed::global_fixed() }
    }

    /// Hashes a byte string. A key of up to 16 bytes takes two multiplications.
    #[inline(always)]
    pub fn hash_bytes(&self, key: &[u8]) -> u64 {
        let mut hasher = self.build_hasher();
        match covering_words(key) {
            Some(words) => {
                words.into_iter().for_each(|(_, word)| hasher.write_u128(word));
                hasher.write_u8(key.len() as u8);
            }
            None => hasher.write(key),
        }
        hasher.finish()
    }
}

impl Default for KeyHasher {
    /// The hasher with this process's random seed.
    fn default() -> Self {
        static SEEDS: LazyLock<(u64, SharedSeed)> = LazyLock::new(|| {
            let random = RandomState::new();
            (random.hash_one(0), SharedSeed::from_u64(random.hash_one(1)))
        });
        let (seed, shared) = &*SEEDS;
        Self { seed: *seed, shared }
    }
}

impl BuildHasher for KeyHasher {
    type Hasher = FoldHasher<'static>;

    #[inline]
    fn build_hasher(&self) -> Self::Hasher {
        FoldHasher::with_seed(self.seed, self.shared)
    }
}

impl PartialEq for KeyHasher {
    fn eq(&self, other: &Self) -> bool {
        self.seed == other.seed
    }
}

impl Eq for KeyHasher {}

impl fmt::Debug for KeyHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The seed stays out of logs.
        f.debug_struct("KeyHasher").finish_non_exhaustive()
    }
}

/// A key of 17 to 64 bytes as four words, each with its offset, that overlap as needed to cover it.
///
/// The lengths of strings are unpredictable, and a branch on one costs more than the extra words.
#[inline(always)]
pub(crate) fn covering_words(key: &[u8]) -> Option<[(usize, u128); 4]> {
    const WORD: usize = size_of::<u128>();
    if key.len() <= WORD || key.len() > 4 * WORD {
        return None;
    }
    let last = key.len() - WORD;
    let word = |at: usize| Some((at, u128::from_ne_bytes(*key.get(at..)?.first_chunk()?)));
    Some([word(0)?, word(last.min(WORD))?, word(last.min(2 * WORD))?, word(last)?])
}

/// `a == b`, without a call to `memcmp` for keys of up to 64 bytes.
#[inline(always)]
pub fn bytes_equal(a: &[u8], b: &[u8]) -> bool {
    /// Compares all of two slices of `N` to `2 * N` bytes with two loads from each.
    #[inline(always)]
    fn ends_equal<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        (a.first_chunk::<N>() == b.first_chunk()) & (a.last_chunk::<N>() == b.last_chunk())
    }

    let len = a.len();
    if len != b.len() {
        return false;
    }
    if let (Some(a), Some(b)) = (covering_words(a), covering_words(b)) {
        return a.iter().zip(b).fold(0, |bits, ((_, a), (_, b))| bits | (a ^ b)) == 0;
    }
    match len {
        8..=16 => ends_equal::<8>(a, b),
        4..=7 => ends_equal::<4>(a, b),
        1..=3 => (a[0] == b[0]) & (a[len / 2] == b[len / 2]) & (a[len - 1] == b[len - 1]),
        0 => true,
        _ => a == b,
    }
}
