//! Each thread's freed blocks that found their list full, and wait to go back to their slabs together.
//!
//! Such blocks are seldom in the processor's cache, so the outbox never touches them.

use std::cell::Cell;

use super::Class;
use super::slabs::Returned;

const ENTRIES: usize = 32;
pub(super) const MOST_BYTES: usize = 16 << 10;

pub(super) struct Outbox {
    bytes: Cell<usize>,
    len: Cell<usize>,
    /// For each class, where its last block went. The next is often a neighbour. The length is a
    /// power of two, so that a mask rules out a panic.
    newest: [Cell<u8>; Class::COUNT.next_power_of_two()],
    entries: [Cell<Option<Returned>>; ENTRIES],
}

thread_local! {
    static OUTBOX: Outbox = const {
        Outbox {
            bytes: Cell::new(0),
            len: Cell::new(0),
            newest: [const { Cell::new(0) }; _],
            entries: [const { Cell::new(None) }; ENTRIES],
        }
    };
}

impl Outbox {
    #[inline(always)]
    pub(super) fn of_thread<'a>() -> &'a Self {
        // SAFETY: the outbox has no destructor, so it lasts as long as the thread, which an
        // `&Outbox` cannot leave.
        unsafe { &*OUTBOX.with(std::ptr::from_ref) }
    }

    /// Adds one block, and says whether the outbox must be emptied before the next.
    #[inline(always)]
    #[must_use]
    pub(super) fn push(&self, block: Returned) -> bool {
        let class = block.class();
        let newest = &self.newest[class.index() % self.newest.len()];
        self.bytes.set(self.bytes.get() + class.bytes());
        let entry = &self.entries[usize::from(newest.get()) % ENTRIES];
        if let Some(merged) = entry.get().and_then(|others| others.merged(block)) {
            entry.set(Some(merged));
        } else {
            block.prefetch();
            let place = self.len.replace(self.len.get() + 1) % ENTRIES;
            self.entries[place].set(Some(block));
            newest.set(place as u8);
        }
        self.len.get() == ENTRIES || self.bytes.get() >= MOST_BYTES
    }

    /// Its blocks, and their bytes.
    #[inline(always)]
    pub(super) fn take_all(&self) -> (impl Iterator<Item = Returned>, usize) {
        (self.entries.iter().take(self.len.take()).filter_map(Cell::take), self.bytes.take())
    }
}
