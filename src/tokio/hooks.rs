//! Carries scopes through plain `tokio::spawn`, by the runtime's task hooks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use memweir_tracker::{EnteredOwned, Lock, MemTracker, untracked};
use tokio::runtime::Builder;
use tokio::task::Id;

/// Every poll looks its task up, so the workers must not share one lock.
const SHARDS: usize = 64;

/// The scope in which each live tokio task was spawned, if there was one.
struct Scopes([Lock<BTreeMap<Id, MemTracker>>; SHARDS]);

thread_local! {
    /// The polls that this thread is in. They nest when a task blocks on another runtime.
    static POLLS: RefCell<Vec<(Id, EnteredOwned)>> = const { RefCell::new(Vec::new()) };
}

impl Scopes {
    fn shard(&self, id: Id) -> &Lock<BTreeMap<Id, MemTracker>> {
        &self.0[BuildHasherDefault::<DefaultHasher>::new().hash_one(id) as usize % SHARDS]
    }

    fn on_spawn(&self, id: Id) {
        if let Some(scope) = MemTracker::current() {
            untracked(|| self.shard(id).lock().insert(id, scope));
        }
    }

    fn before_poll(&self, id: Id) {
        let Some(scope) = self.shard(id).lock().get(&id).cloned() else { return };
        if scope.task().is_none() {
            // It has outlived its request, as a pooled connection does, and now serves others.
            return self.forget(id);
        }
        let entered = scope.enter_owned();
        // The list is gone if a thread-local's destructor runs the runtime.
        _ = untracked(|| POLLS.try_with(|polls| polls.borrow_mut().push((id, entered))));
    }

    fn forget(&self, id: Id) {
        let _scope = self.shard(id).lock().remove(&id);
    }
}

fn after_poll(id: Id) {
    let poll = POLLS.try_with(|polls| polls.borrow_mut().pop_if(|(polled, _)| *polled == id));
    if let Ok(Some((_, entered))) = poll {
        // A hook cannot stop this future. A cancellation reaches the rest of the task.
        _ = entered.tracker().checkpoint();
    }
}

/// Charges each future that is spawned on `builder`'s runtime to the scope that spawned it, until that
/// scope's task ends. It needs `--cfg tokio_unstable`.
///
/// Each poll ends with a [`checkpoint`](MemTracker::checkpoint), so the task fails if such a future takes
/// it past a limit. The future itself goes on until its owner aborts it. tokio has no hooks for
/// `spawn_blocking` or a `LocalSet`.
///
/// A shared connection is charged to the task that opened it, even while it serves others. Start shared
/// clients under [`untracked`].
///
/// It replaces the builder's `on_task_spawn`, `on_before_task_poll`, `on_after_task_poll` and
/// `on_task_terminate`.
pub fn track_spawns(builder: &mut Builder) -> &mut Builder {
    let scopes = untracked(|| Arc::new(Scopes(std::array::from_fn(|_| Lock::default()))));
    let [spawned, polled, ended] = [(); 3].map(|()| Arc::clone(&scopes));
    builder
        .on_task_spawn(move |task| spawned.on_spawn(task.id()))
        .on_before_task_poll(move |task| polled.before_poll(task.id()))
        .on_after_task_poll(|task| after_poll(task.id()))
        .on_task_terminate(move |task| ended.forget(task.id()))
}
