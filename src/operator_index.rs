//! Finds a running task's operators by its id. It keeps no task from ending.

use std::collections::HashMap;

use memweir_spill::{OperatorProfile, OperatorWatch, Task};
use memweir_tracker::{Lock, untracked};

#[derive(Debug, Default)]
pub(crate) struct OperatorIndex(Lock<HashMap<u64, OperatorWatch>>);

impl OperatorIndex {
    pub(crate) fn add(&self, task: Task) -> Task {
        untracked(|| {
            let mut watches = self.0.lock();
            // Ended tasks go whenever the table would have to grow, so a start costs O(1) on average.
            if watches.len() == watches.capacity() {
                watches.retain(|_, watch| !watch.is_over());
                let live = watches.len();
                watches.reserve(live);
            }
            watches.insert(task.id(), task.watch_operators());
        });
        task
    }

    pub(crate) fn profiles(&self, task_id: u64) -> Vec<OperatorProfile> {
        let watch = self.0.lock().get(&task_id).cloned();
        watch.map_or_else(Vec::new, |watch| watch.profiles())
    }
}

#[cfg(test)]
mod tests {
    use memweir_tracker::{MemoryManager, TaskKind};

    use super::*;

    #[test]
    fn ended_tasks_do_not_pile_up_and_a_running_one_stays() {
        let (manager, index) =
            (MemoryManager::with_budget(1 << 20).unwrap(), OperatorIndex::default());
        let start = || {
            let limiter = manager.task(TaskKind::Query, "q").start().unwrap();
            index.add(Task::new(limiter, None, false))
        };
        let running = start();
        running.stage("scan");
        (0..1000).for_each(|_| drop(start()));
        assert!(index.0.lock().len() < 10);
        assert_eq!(index.profiles(running.id())[0].label, "scan");
    }
}
