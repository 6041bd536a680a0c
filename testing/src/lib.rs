//! What the tests of all memweir's crates share.

use std::io::Write;

/// The generator of a randomised test. It prints its seed, which `MEMWEIR_SEED` replays.
pub fn seeded_rng() -> fastrand::Rng {
    let seed = match std::env::var("MEMWEIR_SEED") {
        Ok(seed) => seed.parse().expect("MEMWEIR_SEED is a u64"),
        Err(_) => fastrand::u64(..),
    };
    // The harness captures `println!`, and a crash or a hang would lose that.
    let line = format!("MEMWEIR_SEED={seed} {}\n", std::thread::current().name().unwrap_or(""));
    _ = std::io::stderr().write_all(line.as_bytes());
    fastrand::Rng::with_seed(seed)
}
