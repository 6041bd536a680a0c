//! Gives accounts the small ids that blocks carry, and decides when an id may be used again.
//!
//! Accounts are never deallocated, so any id can be looked up without a lock. An id is reused
//! once nothing pins the account and its bytes are zero. Handles, guards of scopes and child
//! accounts hold pins. Only a pin holder can add bytes, and it flushes them before it lets go, so
//! from then on `used` is exactly the blocks whose free has not arrived yet.

use std::collections::VecDeque;
use std::sync::OnceLock;

use super::Account;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::sync::{Mutex, constructor, global};

/// Owns what is allocated outside any scope.
pub(super) const PROCESS: u32 = 0;
/// Owns blocks whose bytes are counted some other way. Its figures are never shown.
const UNCOUNTED: u32 = 1;
const FIXED_ACCOUNTS: usize = 2;

/// Segment `n` holds `FIRST_SEGMENT << n` accounts. The first is large enough for most hosts.
const FIRST_SEGMENT: usize = if cfg!(memweir_loom) { 4 } else { 64 };
const SEGMENTS: usize = 24;

/// Retired accounts looked at for each one opened, so that reuse keeps pace with retirement.
const SWEEP_STEPS: usize = 4;

struct Table {
    fixed: [Account; FIXED_ACCOUNTS],
    segments: [OnceLock<Box<[Account]>>; SEGMENTS],
    ids: Mutex<Ids>,
}

struct Ids {
    created: usize,
    free: Vec<&'static Account>,
    /// Accounts whose first pin is gone, and which may still have other pins or live blocks.
    retired: VecDeque<&'static Account>,
}

impl Table {
    constructor! {
        fn new() -> Self {
            Self {
                fixed: [Account::new(PROCESS), Account::new(UNCOUNTED)],
                segments: [const { OnceLock::new() }; SEGMENTS],
                ids: Mutex::new(Ids { created: 0, free: Vec::new(), retired: VecDeque::new() }),
            }
        }
    }
}

global! {
    static TABLE: Table = Table::new();
}

/// The segment and the offset in it of the `index`th account that is not fixed.
#[inline]
fn locate(index: usize) -> (usize, usize) {
    let position = index + FIRST_SEGMENT;
    let segment = (position.ilog2() - FIRST_SEGMENT.ilog2()) as usize;
    (segment, position - (FIRST_SEGMENT << segment))
}

#[inline]
pub(super) fn account(id: u32) -> Option<&'static Account> {
    let Some(index) = (id as usize).checked_sub(FIXED_ACCOUNTS) else {
        return TABLE.fixed.get(id as usize);
    };
    let (segment, offset) = locate(index);
    TABLE.segments.get(segment)?.get()?.get(offset)
}

#[inline]
pub(crate) fn process_account() -> &'static Account {
    &TABLE.fixed[PROCESS as usize]
}

#[inline]
pub(super) fn uncounted_account() -> &'static Account {
    &TABLE.fixed[UNCOUNTED as usize]
}

/// An idle account. It may allocate, so the caller must be outside every task.
pub(super) fn take() -> &'static Account {
    TABLE.ids.lock().take()
}

/// Frees `account`'s id now, or once it is idle. It may allocate, like [`take`].
pub(super) fn retire(account: &'static Account) {
    TABLE.ids.lock().retire(account);
}

/// How many ids are taken, once every one that can be reused has been. It may allocate.
pub(super) fn live_accounts() -> usize {
    let mut ids = TABLE.ids.lock();
    // Freeing a child unpins its parent, which the next sweep then frees.
    while ids.sweep(usize::MAX) {}
    ids.created - ids.free.len()
}

impl Ids {
    fn take(&mut self) -> &'static Account {
        self.sweep(SWEEP_STEPS);
        self.free.pop().unwrap_or_else(|| {
            let (segment, offset) = locate(self.created);
            let first_id = self.created - offset + FIXED_ACCOUNTS;
            self.created += 1;
            // The segments hold a billion accounts of 256 bytes; memory ends before they do.
            &TABLE.segments[segment].get_or_init(|| {
                (0..FIRST_SEGMENT << segment).map(|n| Account::new((first_id + n) as u32)).collect()
            })[offset]
        })
    }

    /// Frees the idle ones among the next `steps` retired accounts, and says if there were any.
    fn sweep(&mut self, steps: usize) -> bool {
        let free_before = self.free.len();
        for _ in 0..steps.min(self.retired.len()) {
            if let Some(account) = self.retired.pop_front() {
                self.retire(account);
            }
        }
        self.free.len() > free_before
    }

    fn retire(&mut self, account: &'static Account) {
        // Pins are read first, because `used` is complete only once there are none.
        if account.is_pinned() || account.used.load(Acquire) != 0 {
            return self.retired.push_back(account);
        }
        *account.handle.lock() = None;
        if let Some(parent) = account.parent() {
            parent.unpin();
        }
        self.free.push(account);
    }
}

/// Where a scope's guard is counted.
#[derive(Clone, Copy, Debug)]
pub(super) enum GuardPin {
    /// In `first_thread_guards`, which needs no read-modify-write.
    FirstThread,
    Shared,
}

impl Account {
    #[inline]
    pub(super) fn is_fixed(&self) -> bool {
        (self.id() as usize) < FIXED_ACCOUNTS
    }

    /// A guard borrows a handle, so its writes to either count happen before the handle's unpin.
    fn is_pinned(&self) -> bool {
        self.pins.load(Acquire) != 0 || self.first_thread_guards.load(Relaxed) != 0
    }

    /// `thread` is not zero, and is unique among living threads. The caller holds a pin.
    #[inline]
    pub(super) fn pin_guard(&self, thread: usize) -> GuardPin {
        let first = self.first_thread.load(Relaxed);
        let become_first = || self.first_thread.compare_exchange(0, thread, Relaxed, Relaxed);
        if first == thread || (first == 0 && become_first().is_ok()) {
            self.first_thread_guards.store(self.first_thread_guards.load(Relaxed) + 1, Relaxed);
            return GuardPin::FirstThread;
        }
        self.pin();
        GuardPin::Shared
    }

    /// Only the thread that got `pin` may give it back.
    #[inline]
    pub(super) fn unpin_guard(&self, pin: GuardPin) {
        match pin {
            GuardPin::FirstThread => {
                self.first_thread_guards.store(self.first_thread_guards.load(Relaxed) - 1, Relaxed)
            }
            GuardPin::Shared => self.unpin(),
        }
    }

    /// The caller holds a pin already, so the account cannot be in the middle of reuse.
    #[inline]
    pub(super) fn pin(&self) {
        self.pins.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn unpin(&self) {
        self.pins.fetch_sub(1, AcqRel);
    }
}
