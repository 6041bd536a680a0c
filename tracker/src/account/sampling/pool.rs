//! A table of fixed size whose entries any thread takes and gives back without a lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::account::table::process_account;
use crate::sync::{AllAtomic, Pages};

const WORD_BITS: usize = u64::BITS as usize;

/// The lowest free entry is taken first, so only as many pages are resident as were once in use.
/// Those are charged to the process.
pub(super) struct Pool<T: 'static> {
    /// The entries, and a bit for each that is set while it is taken.
    pages: OnceLock<(Pages<T>, Pages<AtomicU64>)>,
    charged_len: AtomicUsize,
}

impl<T: AllAtomic> Pool<T> {
    pub(super) const fn new() -> Self {
        Self { pages: OnceLock::new(), charged_len: AtomicUsize::new(0) }
    }

    /// Maps the table. It may wait, so the hook must not call it.
    pub(super) fn open(&self, len: usize) {
        self.pages.get_or_init(|| (Pages::new(len), Pages::new(len / WORD_BITS)));
    }

    pub(super) fn get(&self, index: u32) -> Option<&'static T> {
        self.pages.get()?.0.items().get(index as usize)
    }

    /// One of the first `len` entries, as it was left or zeroed.
    pub(super) fn take(&self, len: usize) -> Option<(u32, &'static T)> {
        let words = self.pages.get()?.1.items().iter().take(len / WORD_BITS);
        let index = words.enumerate().find_map(|(at, word)| {
            let set_lowest = |bits: u64| Some(bits | bits.checked_add(1)?);
            let old = word.fetch_update(Acquire, Relaxed, set_lowest).ok()?;
            Some(at * WORD_BITS + old.trailing_ones() as usize)
        })?;
        if index >= self.charged_len.load(Relaxed) {
            let added = (index + 1).saturating_sub(self.charged_len.fetch_max(index + 1, Relaxed));
            process_account().add_used((added * size_of::<T>()) as isize);
        }
        Some((index as u32, self.get(index as u32)?))
    }

    pub(super) fn give_back(&self, index: u32) {
        let (at, bit) = (index as usize / WORD_BITS, index as usize % WORD_BITS);
        if let Some(word) = self.pages.get().and_then(|(_, taken)| taken.items().get(at)) {
            word.fetch_and(!(1 << bit), Release);
        }
    }
}
