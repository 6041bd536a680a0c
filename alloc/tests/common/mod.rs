//! What several test binaries share.
#![allow(dead_code, reason = "each binary uses a part")]

use std::io::Write;

use memweir_tracker::{MemLimiter, MemoryManager, TaskKind};

pub const M: usize = 1 << 20;

pub fn manager(mib: usize) -> MemoryManager {
    MemoryManager::with_budget(mib * M).unwrap()
}

pub fn query(manager: &MemoryManager) -> MemLimiter {
    manager.task(TaskKind::Query, "q").start().unwrap()
}

/// The seed of a randomised test, printed so that `MEMWEIR_SEED` can replay it.
pub fn seed() -> u64 {
    let given = std::env::var("MEMWEIR_SEED").ok();
    let seed = given.map_or_else(|| fastrand::u64(..), |seed| seed.parse().expect("MEMWEIR_SEED"));
    // Past the harness's capture, which a crash would lose.
    let _ = writeln!(std::io::stderr(), "MEMWEIR_SEED={seed}");
    seed
}
