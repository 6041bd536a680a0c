//! What several test binaries share.
#![allow(dead_code, reason = "each binary uses a part")]

use memweir_tracker::{MemoryManager, Task, TaskKind};

pub const M: usize = 1 << 20;

pub fn manager(mib: usize) -> MemoryManager {
    MemoryManager::with_budget(mib * M).unwrap()
}

pub fn query(manager: &MemoryManager) -> Task {
    manager.task(TaskKind::Query, "q").start().unwrap()
}
