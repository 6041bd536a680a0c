//! Each thread's remote-free batch: blocks that found their free list full, and go back to their
//! slabs together.
//!
//! Such blocks are seldom in the processor's cache, so the batch never touches their bytes.

use std::cell::Cell;

use crate::size_class::Class;
use crate::slab::Freed;

const ENTRIES: usize = 32;
pub(super) const MOST_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct FreeBatch {
    bytes: Cell<usize>,
    len: Cell<usize>,
    /// For each class, the entry of its last block, which the next often joins. The length is a
    /// power of two, so that a mask rules out a panic.
    newest: [Cell<u8>; Class::COUNT.next_power_of_two()],
    entries: [Cell<Option<Freed>>; ENTRIES],
}

impl FreeBatch {
    /// Adds one block, and says whether the batch must be emptied before the next.
    #[inline(always)]
    #[must_use]
    pub(super) fn push(&self, block: Freed) -> bool {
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
    pub(super) fn take_all(&self) -> (impl Iterator<Item = Freed>, usize) {
        (self.entries.iter().take(self.len.take()).filter_map(Cell::take), self.bytes.take())
    }
}
