//! The tables of accounts and of owner ids, and when an entry of either may be used again.
//!
//! A block carries an owner id. The id's entry is one word: the account that it charges, and the bytes
//! of its live blocks. A free updates the bytes and learns the account in one atomic step.
//!
//! Handles, guards of scopes and child accounts pin an account. Only a pin holder can add bytes, and
//! it flushes them before it lets go. When the last pin goes, the account's *heir* adopts each of its
//! ids that still has bytes. So a block that outlives its scope keeps 12 bytes here, and no account.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::{SmallVec, smallvec};

use super::Account;
use super::slots::{FreeSet, Slots};
use crate::os::fork::hold_across_fork;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{Mutex, constructor, global};

/// Owns what is allocated outside any scope. It is both an owner id and an account's index.
pub(super) const PROCESS: u32 = 0;
/// Owns blocks whose bytes are counted some other way. Its figures are never shown.
const UNCOUNTED: u32 = 1;
const FIXED: u32 = 2;

/// An id's entry has an account's index in these low bits, and its bytes above, where they may wrap.
const INDEX_BITS: u32 = 26;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;
/// An account with this much or more is adopted only once it has less.
const MOST_ADOPTED_BYTES: usize = 1 << (u64::BITS - INDEX_BITS);

/// Retired accounts looked at for each one opened, so that reuse keeps pace with retirement.
const SWEEP_STEPS: usize = 4;
const TRIM_STEPS: usize = 1024;

struct Table {
    fixed: [Account; FIXED as usize],
    accounts: Slots<Account>,
    owners: Slots<AtomicU64>,
    books: Mutex<Books>,
}

struct Books {
    free_accounts: FreeSet,
    free_owners: FreeSet,
    /// The indexes of accounts whose first pin is gone, and which still have another, or a free on its way.
    retired: BTreeSet<u32>,
    /// The index from which the next sweep starts.
    sweep_from: u32,
    /// By the index of the account that adopted them.
    adopted: BTreeMap<u32, Adopted>,
}

#[derive(Default)]
struct Adopted {
    owners: Vec<u32>,
    /// The most that the account has been seen to use since the last search for dead ids.
    high_bytes: usize,
}

impl Table {
    constructor! {
        fn new() -> Self {
            Self {
                fixed: [Account::new(PROCESS), Account::new(UNCOUNTED)],
                accounts: Slots::new(),
                owners: Slots::new(),
                books: Mutex::new(Books {
                    free_accounts: FreeSet::starting_at(FIXED),
                    free_owners: FreeSet::starting_at(FIXED),
                    retired: BTreeSet::new(),
                    sweep_from: 0,
                    adopted: BTreeMap::new(),
                }),
            }
        }
    }
}

global! {
    static TABLE: Table = Table::new();
}

#[inline]
fn account_in(entry: u64) -> Option<&'static Account> {
    TABLE.accounts.get((entry & INDEX_MASK) as u32)
}

/// The account that an owner id charges now.
#[inline]
pub(super) fn account(owner: u32) -> Option<&'static Account> {
    TABLE.fixed.get(owner as usize).or_else(|| account_in(TABLE.owners.get(owner)?.load(Acquire)))
}

/// Records blocks of `owner` as allocated (positive) or freed (negative).
#[cold]
pub(super) fn add_used(owner: u32, bytes: isize) {
    let by_entry =
        || account_in(TABLE.owners.get(owner)?.fetch_add((bytes as u64) << INDEX_BITS, AcqRel));
    if let Some(account) = TABLE.fixed.get(owner as usize).or_else(by_entry) {
        account.add_used(bytes);
    }
}

#[inline]
pub(crate) fn process_account() -> &'static Account {
    &TABLE.fixed[PROCESS as usize]
}

#[inline]
pub(super) fn uncounted_account() -> &'static Account {
    &TABLE.fixed[UNCOUNTED as usize]
}

/// An account with an owner id, which `open` prepares. It may allocate, so the caller must be outside
/// every task.
pub(super) fn take(open: impl FnOnce(&'static Account)) -> &'static Account {
    hold_across_fork!(std::sync::MutexGuard<'static, Books>, TABLE.books.lock());
    let mut books = TABLE.books.lock();
    books.sweep(SWEEP_STEPS);
    let (index, account) = TABLE.accounts.take(&mut books.free_accounts);
    assert!(u64::from(index) <= INDEX_MASK, "over 67 million tasks and trackers are alive");
    let (owner, entry) = TABLE.owners.take(&mut books.free_owners);
    drop(books);
    account.id.store(index, Relaxed);
    account.owner.store(owner, Relaxed);
    open(account);
    entry.store(index.into(), Release);
    account
}

/// Frees `account` now, or once it is idle. It may allocate, like [`take`].
pub(super) fn retire(account: &'static Account) {
    TABLE.books.lock().retire(account);
}

/// Runs `work` while no account or id can be retired.
pub(super) fn while_locked<R>(work: impl FnOnce() -> R) -> R {
    let _books = TABLE.books.lock();
    work()
}

/// What accounts take that only a child, or a task that names them as its heir, still keeps.
pub(crate) fn retired_bytes() -> usize {
    TABLE.books.lock().retired.len() * size_of::<Account>()
}

/// Gives back the pages of idle entries. It may allocate, like [`take`].
pub(crate) fn trim() {
    let books = &mut *TABLE.books.lock();
    books.sweep(TRIM_STEPS);
    books.free_dead_owners(|used_bytes, high_bytes| used_bytes <= high_bytes / 2);
    TABLE.accounts.trim(&mut books.free_accounts);
    TABLE.owners.trim(&mut books.free_owners);
}

/// How many ids are taken, once every one that can be reused has been. It may allocate.
pub(super) fn live_owners() -> usize {
    let mut books = TABLE.books.lock();
    while books.sweep(usize::MAX) {}
    books.free_dead_owners(|_, _| true);
    books.free_owners.taken
}

impl Adopted {
    /// Frees the ids whose last block has gone.
    fn free_dead(&mut self, free: &mut FreeSet) {
        self.owners.retain(|&owner| {
            let is_live = |entry: &AtomicU64| entry.load(Acquire) > INDEX_MASK;
            TABLE.owners.get(owner).is_some_and(is_live) || {
                free.insert(owner);
                false
            }
        });
    }

    fn push(&mut self, owner: u32, free: &mut FreeSet) {
        if self.owners.len() == self.owners.capacity() {
            self.free_dead(free);
            self.owners.reserve_exact(self.owners.len() / 4 + 4);
        }
        self.owners.push(owner);
    }
}

impl Books {
    /// Frees the idle ones among the next `steps` retired accounts, and says if there were any.
    fn sweep(&mut self, steps: usize) -> bool {
        let taken_before = self.free_accounts.taken;
        for _ in 0..steps.min(self.retired.len()) {
            let next = self.retired.range(self.sweep_from..).next().or(self.retired.first());
            let Some(&index) = next else { break };
            self.sweep_from = index + 1;
            if let Some(account) = TABLE.accounts.get(index).filter(|account| !account.is_pinned())
            {
                self.retired.remove(&index);
                self.retire(account);
            }
        }
        self.free_accounts.taken < taken_before
    }

    /// Searches the lists for which `is_due` holds, given their account's used bytes and `high_bytes`.
    fn free_dead_owners(&mut self, is_due: impl Fn(usize, usize) -> bool) {
        self.adopted.retain(|&index, adopted| {
            let used_bytes = TABLE.accounts.get(index).map_or(0, Account::flushed_bytes);
            adopted.high_bytes = adopted.high_bytes.max(used_bytes);
            if is_due(used_bytes, adopted.high_bytes) {
                adopted.free_dead(&mut self.free_owners);
                adopted.owners.shrink_to_fit();
                adopted.high_bytes = used_bytes;
            }
            !adopted.owners.is_empty()
        });
    }

    /// Also retires, in turn, each retired account that only this one still pinned.
    fn retire(&mut self, account: &'static Account) {
        let mut pending: SmallVec<[_; 4]> = smallvec![(account, None)];
        let first = account.id();
        while let Some((account, adopter)) = pending.pop() {
            // Pins are read first, because `used` is complete only once there are none.
            if account.is_pinned() {
                self.retired.insert(account.id());
                continue;
            }
            let (adopter, used_bytes) =
                (adopter.or_else(|| self.adopter_of(account)), account.flushed_bytes());
            if used_bytes == 0 || (adopter.is_some() && used_bytes < MOST_ADOPTED_BYTES) {
                self.hand_over(account, adopter);
            }
            // Anything that is left belongs to frees that read their id's entry before it changed.
            if account.used.load(Acquire) != 0 || account.owner() != PROCESS {
                self.retired.insert(account.id());
                if account.id() != first {
                    // The rest of a chain may wait for it, so the next sweep starts here.
                    self.sweep_from = account.id();
                }
                continue;
            }
            for (link, adopter) in [(account.parent(), None), (account.heir.load(), adopter)] {
                let Some(link) = link else { continue };
                link.unpin();
                if !link.is_pinned() && self.retired.remove(&link.id()) {
                    pending.push((link, adopter.filter(|adopter| adopter.id() != link.id())));
                }
            }
            self.free_accounts.insert(account.id());
        }
    }

    /// Its first heir that does not go with it, so that a chain of heirs moves each id only once.
    fn adopter_of(&self, account: &Account) -> Option<&'static Account> {
        let mut links =
            std::iter::successors(Some((account, account.heir.load()?)), |&(_, heir)| {
                Some((heir, heir.heir.load()?))
            });
        let stays = |(previous, heir): &(&Account, &Account)| {
            // A tracker pins the account above it twice, as its parent and as its heir.
            let is_parent = previous.parent().is_some_and(|parent| std::ptr::eq(parent, *heir));
            heir.heir.load().is_none()
                || heir.pins.load(Acquire) > 1 + usize::from(is_parent)
                || !self.retired.contains(&heir.id())
        };
        links.find(stays).map(|(_, heir)| heir)
    }

    /// Frees the ids of `account` that have no bytes, and has `heir` adopt the others.
    fn hand_over(&mut self, account: &'static Account, heir: Option<&'static Account>) {
        let own = Some(account.owner.swap(PROCESS, Relaxed)).filter(|&owner| owner != PROCESS);
        let adopted = self.adopted.remove(&account.id()).unwrap_or_default();
        let mut moved_bytes = 0;
        for owner in adopted.owners.into_iter().chain(own) {
            let moved = heir.zip(TABLE.owners.get(owner)).and_then(|(heir, entry)| {
                let point_to_heir =
                    |old| (old > INDEX_MASK).then(|| old & !INDEX_MASK | u64::from(heir.id()));
                Some((heir, entry.fetch_update(AcqRel, Acquire, point_to_heir).ok()? >> INDEX_BITS))
            });
            let Some((heir, bytes)) = moved else {
                self.free_owners.insert(owner);
                continue;
            };
            moved_bytes += bytes as usize;
            let adopted = self.adopted.entry(heir.id()).or_default();
            adopted.high_bytes = adopted.high_bytes.max(heir.flushed_bytes() + moved_bytes);
            adopted.push(owner, &mut self.free_owners);
        }
        if let Some(heir) = heir.filter(|_| moved_bytes > 0) {
            account.move_used(heir, moved_bytes);
        }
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
        self.id() < FIXED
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
