//! The programs that run on one thread.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Queries, log_uniform};

/// Parses documents of 20 orders into trees, and keeps the last 256.
pub(super) fn json(queries: &Queries) {
    let mut rng = Rng::with_seed(1);
    let mut order = || {
        let tags: Vec<_> = (0..rng.u32(..6)).map(|_| format!("tag-{}", rng.u16(..))).collect();
        json!({
            "id": rng.u32(..),
            "customer": { "name": format!("customer {}", rng.u32(..)), "is_active": rng.bool() },
            "note": "n".repeat(log_uniform(&mut rng, 2, 8)),
            "tags": tags,
        })
    };
    let texts: Vec<_> =
        (0..64).map(|_| Value::from_iter((0..20).map(|_| order())).to_string()).collect();
    queries.interleave(VecDeque::<Value>::new, 5000, |kept| {
        let text = &texts[rng.usize(..texts.len())];
        kept.push_front(serde_json::from_str(text).expect("serde_json wrote it"));
        kept.truncate(256 / queries.count());
    });
}

/// Inserts, replaces and removes random entries of a map of strings, which grows to about 60,000.
pub(super) fn btree(queries: &Queries) {
    let mut rng = Rng::with_seed(1);
    queries.interleave(BTreeMap::new, 2500, |map| {
        for _ in 0..128 {
            let key = format!("user-{}", rng.usize(..100_000 / queries.count()));
            match rng.u8(..3) {
                0 => drop(map.remove(&key)),
                _ => drop(map.insert(key, "v".repeat(log_uniform(&mut rng, 3, 8)))),
            }
        }
    });
}

/// Replaces random ones of 8,192 vectors by new ones, which grow by pushes to up to 1,024 numbers.
pub(super) fn vectors(queries: &Queries) {
    let (mut rng, count) = (Rng::with_seed(1), 8192 / queries.count());
    queries.interleave(
        || vec![Vec::new(); count],
        5000,
        |vectors| {
            for _ in 0..64 {
                let mut vector = Vec::new();
                (0..log_uniform(&mut rng, 0, 10) as u64).for_each(|item| vector.push(item));
                vectors[rng.usize(..count)] = vector;
            }
        },
    );
}

/// Replaces random ones of 1,024 buffers of 512 bytes to 64 KiB, and writes 256 bytes to each.
pub(super) fn buffers(queries: &Queries) {
    let (mut rng, count) = (Rng::with_seed(1), 1024 / queries.count());
    queries.interleave(
        || vec![Vec::new(); count],
        4000,
        |buffers| {
            for _ in 0..256 {
                let mut buffer = Vec::with_capacity(log_uniform(&mut rng, 9, 16));
                buffer.extend_from_slice(&[1u8; 256]);
                buffers[rng.usize(..count)] = buffer;
            }
        },
    );
}
