//! A lock that is biased to one thread, which enters and leaves it with plain stores.
//!
//! The owner sets `is_busy` and then reads the state. Another thread changes the state, has the kernel
//! fence all threads, and then reads `is_busy`. So at least one of them sees the other. Neither waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicBool, AtomicU8, light_fence};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum State {
    /// The owner may enter.
    Open,
    /// One thread has locked it, and only that one changes the state.
    Locked,
    /// The cache is empty, and stays so until the owner opens it again.
    Emptied,
    /// It has no owner.
    Free,
}

#[repr(C)]
pub(super) struct Gate {
    state: AtomicU8,
    /// Some processors make a load wait for a store to a neighbouring byte.
    _apart: [u64; 0],
    is_busy: AtomicBool,
}

impl Gate {
    pub(super) fn locked() -> Self {
        Self {
            state: AtomicU8::new(State::Locked as u8),
            _apart: [],
            is_busy: AtomicBool::new(false),
        }
    }

    /// For the owner alone, which must [`leave`](Self::leave) before it enters again.
    #[inline(always)]
    pub(super) fn enter(&self) -> bool {
        debug_assert!(!self.is_busy.load(Relaxed));
        self.is_busy.store(true, Relaxed);
        light_fence();
        let is_open = self.state.load(Acquire) == State::Open as u8;
        if !is_open {
            std::hint::cold_path();
            self.leave();
        }
        is_open
    }

    #[inline(always)]
    pub(super) fn leave(&self) {
        self.is_busy.store(false, Release);
    }

    /// For the owner, after [`enter`](Self::enter) has failed.
    pub(super) fn reopen(&self) {
        if self.try_lock(State::Emptied) {
            self.unlock(State::Open);
        }
    }

    /// Keeps the owner from entering again. If the state was `Open`, it may still be inside.
    pub(super) fn try_lock(&self, from: State) -> bool {
        self.state.load(Relaxed) == from as u8
            && self
                .state
                .compare_exchange(from as u8, State::Locked as u8, Acquire, Relaxed)
                .is_ok()
    }

    /// The caller has locked it, and has fenced all threads since.
    pub(super) fn is_owner_inside(&self) -> bool {
        self.is_busy.load(Acquire)
    }

    pub(super) fn unlock(&self, to: State) {
        self.state.store(to as u8, Release);
    }
}
