//! The public interface, with bytes counted by hand and a real collector thread.

mod cgroups;
mod counting;
mod errors;
mod groups;
mod reservations;
mod settings;
mod threads;

use memweir_tracker::{MemoryManager, Task, TaskBuilder, TaskKind};

const M: usize = 1 << 20;

fn manager() -> MemoryManager {
    MemoryManager::with_budget(100 * M).unwrap()
}

fn query(manager: &MemoryManager, label: &str) -> TaskBuilder {
    manager.task(TaskKind::Query, label)
}

fn holding(builder: TaskBuilder, mib: usize) -> Task {
    let task = builder.start().unwrap();
    task.consume(mib * M);
    task
}
