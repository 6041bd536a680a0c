//! The profile counters of one operator instance.
//!
//! A thread counts in a batch of its own, and adds that to the instance's total when it turns to
//! another instance or when the profile is read. With one batch for each thread, and not one for
//! each thread and instance, an operator's counters take the same memory on any number of threads.

use std::sync::Arc;

use memweir_tracker::{Lock, OperatorProfile};
use thread_local::ThreadLocal;

use crate::per_thread::of_this_thread;

/// A batch is locked before its total. Only a reader of the profile locks another thread's batch.
static BATCHES: ThreadLocal<Lock<Option<Batch>>> = ThreadLocal::new();

#[derive(Debug, Default)]
pub(super) struct Counters(Arc<Lock<OperatorProfile>>);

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
    /// `add` sees only this thread's latest counts, and must not count again itself.
    pub fn count(&self, add: impl FnOnce(&mut OperatorProfile)) {
        let mut batch = of_this_thread(&BATCHES).lock();
        batch.take_if(|batch| !Arc::ptr_eq(&batch.total, &self.0));
        let new = || Batch { total: Arc::clone(&self.0), counts: OperatorProfile::default() };
        add(&mut batch.get_or_insert_with(new).counts);
    }

    pub fn add_to(&self, profile: &mut OperatorProfile) {
        // Each batch of this instance holds a reference, so the search ends with the last one.
        for batch in BATCHES.iter().take_while(|_| Arc::strong_count(&self.0) > 1) {
            let mut batch = batch.lock();
            batch.take_if(|batch| Arc::ptr_eq(&batch.total, &self.0));
        }
        *profile += &self.0.lock();
    }
}
