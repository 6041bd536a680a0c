//! The profile counters of one operator instance.
//!
//! A thread counts in a batch of its own, and adds that to the instance's total when it needs the
//! batch for another instance or when the profile is read. Each thread has a fixed number of batches,
//! so an operator's counters take the same memory on any number of threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memweir_tracker::{Lock, OperatorProfile};
use thread_local::ThreadLocal;

use crate::per_thread::of_this_thread;

/// Enough for most drivers' operators. It is prime, so that evenly spaced instances do not collide.
const SLOTS: usize = 7;

/// A batch is locked before its total. Only a reader of the profile locks another thread's batch.
static BATCHES: ThreadLocal<[Lock<Option<Batch>>; SLOTS]> = ThreadLocal::new();

#[derive(Debug)]
pub(super) struct Counters {
    total: Arc<Lock<OperatorProfile>>,
    slot: usize,
}

struct Batch {
    total: Arc<Lock<OperatorProfile>>,
    counts: OperatorProfile,
}

impl Drop for Batch {
    fn drop(&mut self) {
        *self.total.lock() += &self.counts;
    }
}

impl Counters {
    pub fn new() -> Self {
        static INSTANCES: AtomicUsize = AtomicUsize::new(0);
        Self { total: Arc::default(), slot: INSTANCES.fetch_add(1, Relaxed) % SLOTS }
    }

    /// `add` sees only this thread's latest counts, and must not count again itself.
    pub fn count(&self, add: impl FnOnce(&mut OperatorProfile)) {
        let mut batch = of_this_thread(&BATCHES)[self.slot].lock();
        batch.take_if(|batch| !Arc::ptr_eq(&batch.total, &self.total));
        let new = || Batch { total: Arc::clone(&self.total), counts: OperatorProfile::default() };
        add(&mut batch.get_or_insert_with(new).counts);
    }

    pub fn add_to(&self, profile: &mut OperatorProfile) {
        // Each batch of this instance holds a reference, so the search ends with the last one.
        for batches in BATCHES.iter().take_while(|_| Arc::strong_count(&self.total) > 1) {
            // Dropped under the lock, so that a second reader cannot miss it.
            let mut batch = batches[self.slot].lock();
            batch.take_if(|batch| Arc::ptr_eq(&batch.total, &self.total));
        }
        *profile += &self.total.lock();
    }
}
