//! Wakes a future when its task is cancelled.
//!
//! A listener is not a worker: it says nothing of whether the task can go on, so a reservation that
//! can never fit still fails at once.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::push_weak;
use crate::account::untracked;
use crate::sync::Mutex;

/// The listeners of one task.
#[derive(Default)]
pub(crate) struct Listeners(Mutex<Vec<Weak<Slot>>>);

/// One future's place among them. It allocates nothing until it first listens.
#[derive(Default)]
pub(crate) struct Listener(Option<Arc<Slot>>);

struct Slot(Mutex<Option<Waker>>);

impl Listeners {
    /// Call it after the task is marked as cancelled. It runs no host code.
    pub(crate) fn wakers(&self) -> Vec<Waker> {
        self.0.lock().iter().filter_map(Weak::upgrade).map(Waker::from).collect()
    }
}

impl Listener {
    /// The caller checks for a cancellation after this. One that the check misses takes the same
    /// locks later, and so finds `waker`.
    pub(crate) fn listen(&mut self, listeners: &Listeners, waker: &Waker) {
        let slot = self.0.get_or_insert_with(|| {
            untracked(|| {
                let slot = Arc::new(Slot(Mutex::new(None)));
                push_weak(&mut listeners.0.lock(), &slot);
                slot
            })
        });
        if !slot.0.lock().as_ref().is_some_and(|known| known.will_wake(waker)) {
            // Cloning and dropping a waker run the host's code, so both happen outside the lock.
            let waker = waker.clone();
            let _previous = slot.0.lock().replace(waker);
        }
    }
}

impl Wake for Slot {
    fn wake(self: Arc<Self>) {
        let waker = self.0.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }
}
