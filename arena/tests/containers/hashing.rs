use std::collections::HashSet;
use std::hash::BuildHasher;

use memweir_arena::{KeyHasher, bytes_equal};
use memweir_testing::seeded_rng;

#[test]
fn bytes_equal_sees_every_byte_at_every_length() {
    let zeros = [0; 70];
    for len in 0..zeros.len() {
        let mut key = vec![0; len];
        assert!(bytes_equal(&key, &zeros[..len]));
        assert!(!bytes_equal(&key, &zeros[..=len]));
        for at in 0..len {
            key[at] = 1;
            assert!(!bytes_equal(&key, &zeros[..len]), "byte {at} of {len}");
            key[at] = 0;
        }
    }
}

#[test]
fn a_hash_depends_on_every_byte_at_every_length() {
    let (hasher, mut hashes) = (KeyHasher::with_seed(seeded_rng().u64(..)), HashSet::new());
    for len in 0..70 {
        let mut key = vec![0; len];
        assert!(hashes.insert(hasher.hash_bytes(&key)), "{len} zeros");
        for at in 0..len {
            key[at] = 1;
            assert!(hashes.insert(hasher.hash_bytes(&key)), "byte {at} of {len}");
            key[at] = 0;
        }
    }
}

#[test]
fn every_bit_is_balanced_over_consecutive_keys() {
    let hasher = KeyHasher::with_seed(seeded_rng().u64(..));
    let of_bytes: Vec<_> = (0..8192_u32).map(|n| hasher.hash_bytes(&n.to_be_bytes())).collect();
    let of_ints: Vec<_> = (0..8192_u64).map(|n| hasher.hash_one(n << 40)).collect();
    for hashes in [of_bytes, of_ints] {
        for bit in 0..64 {
            let ones = hashes.iter().filter(|&&hash| hash >> bit & 1 == 1).count();
            // Nine standard deviations either way.
            assert!(ones.abs_diff(4096) < 410, "bit {bit} is set in {ones} of 8192");
        }
    }
}

#[test]
fn small_seeds_tell_apart_keys_that_differ_only_in_length() {
    let zeros = [0; 40];
    let hashes: HashSet<_> = (0..4)
        .flat_map(|seed| {
            (0..40).map(move |len| KeyHasher::with_seed(seed).hash_bytes(&zeros[..len]))
        })
        .collect();
    assert_eq!(hashes.len(), 4 * 40);
}

#[test]
fn the_default_is_the_same_on_every_thread() {
    let hash = || KeyHasher::default().hash_bytes(b"weir");
    assert_eq!(std::thread::spawn(hash).join().unwrap(), hash());
}
