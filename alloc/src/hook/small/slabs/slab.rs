//! One slab: a few pages from jemalloc cut into equal blocks, and a record of which are free.
//!
//! The record lies outside the pages, and has one state word that says who still needs the slab:
//!
//! - the number of words of the bitmap that have a block out. It is lowered only after a word's last
//!   bit is set, so it is never zero for a thread that has a block to give back;
//! - `HELD`, while one thread takes blocks from it;
//! - `SHELVED`, while a shelf links to the record.
//!
//! Whoever leaves it neither held nor with a block out frees the pages. The record goes with them,
//! or, if it is shelved, when it comes off the shelf.

use std::alloc::{GlobalAlloc, Layout};
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use memweir_tracker::hook::Owner;

use crate::address_map::AddressMap;
use crate::heap::Jemalloc;
use crate::hook::small::Class;
use crate::poison::{poison, unpoison};
use crate::prefetch::prefetch;

const PAGE_BYTES: usize = 4096;
/// One block that lives on keeps all of its slab resident.
pub(in crate::hook::small) const MOST_BYTES: usize = 2 * PAGE_BYTES;
const WORDS: usize = 6;
const WORD_BLOCKS: usize = u64::BITS as usize;

/// The error of rounding adds up to less than one over all blocks of a slab.
const RECIPROCAL_BITS: u32 = 16;
const _: () = assert!(MOST_BYTES < 1 << RECIPROCAL_BITS);

const HELD: u32 = 1 << 30;
const SHELVED: u32 = 1 << 31;

/// In place of an owner: the blocks may have several.
const MIXED: u32 = u32::MAX;

/// The record of the slab that each page is part of. Entries of other pages are stale.
static RECORDS: AddressMap<AtomicPtr<Record>, { PAGE_BYTES.ilog2() }> = AddressMap::new();

/// How many slabs have lost their pages while they were shelved, since the last sweep.
static EMPTIED: AtomicUsize = AtomicUsize::new(0);

/// Starts that count anew, if it has reached `least`.
pub(super) fn take_emptied_count(least: usize) -> bool {
    EMPTIED.try_update(Relaxed, Relaxed, |count| (count >= least).then_some(0)).is_ok()
}

/// What every free reads lies together, at the start.
#[repr(C)]
pub(super) struct Record {
    state: AtomicU32,
    /// The owner of every block that is out, until it becomes `MIXED` for good. Whatever
    /// hands a block to another thread orders the store that its tag called for.
    owner: AtomicU32,
    block_bytes: u16,
    blocks: u16,
    /// One over `block_bytes`, rounded up, since a division would cost as much as the rest of a free.
    reciprocal: u16,
    /// How many blocks are free, while the slab is neither held nor shelved. It is kept without an
    /// atomic addition: a lost count only leaves some free blocks unused for longer.
    about_free: AtomicU16,
    pages: NonNull<u8>,
    free: [AtomicU64; WORDS],
    /// The next on its shelf.
    pub(super) next: AtomicPtr<Record>,
}

/// A pointer to a record, which another thread may free as soon as this one has no more need of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slab(pub(super) NonNull<Record>);

/// Free blocks among 64 neighbours, in the order of their addresses.
pub(in crate::hook::small) struct Run {
    first: *mut u8,
    block_bytes: usize,
    bits: u64,
}

impl Iterator for Run {
    type Item = *mut u8;

    #[inline(always)]
    fn next(&mut self) -> Option<*mut u8> {
        let index = std::num::NonZero::new(self.bits)?.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        Some(self.first.wrapping_add(index * self.block_bytes))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.bits.count_ones() as usize;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Run {}

/// Blocks on their way back to one word of one slab.
#[derive(Clone, Copy)]
pub(in crate::hook::small) struct Returned {
    slab: Slab,
    bits: u64,
    word: u16,
    count: u16,
    class: Class,
}

/// A word of the bitmap of a slab of so many blocks, when none of them is out.
#[inline(always)]
fn all_free(blocks: u16, word: usize) -> u64 {
    let count = usize::from(blocks).saturating_sub(word * WORD_BLOCKS);
    !u64::MAX.unbounded_shl(count as u32)
}

fn pages_layout(block_bytes: usize) -> Layout {
    let bytes =
        if MOST_BYTES / block_bytes <= WORDS * WORD_BLOCKS { MOST_BYTES } else { PAGE_BYTES };
    // SAFETY: a small size and a power of two.
    unsafe { Layout::from_size_align_unchecked(bytes, PAGE_BYTES) }
}

/// Must be called when a block that is out passes to another owner than its slab knows.
///
/// # Safety
///
/// The caller has `block`, which came from a slab.
#[inline(always)]
pub(in crate::hook::small) unsafe fn forget_owner(block: *mut u8) {
    // SAFETY: as for this function, and a block that is out keeps the record.
    unsafe { Slab::of(block).0.as_ref() }.owner.store(MIXED, Relaxed);
}

impl Record {
    /// Notes how many blocks are free, and says whether that is enough to be worth shelving.
    #[inline(always)]
    fn note_free(&self, blocks: u16) -> bool {
        self.about_free.store(blocks, Relaxed);
        blocks >= self.blocks / 16
    }

    /// Marks the slab as shelved if it is due with so many more free blocks in this word.
    #[inline(always)]
    fn claim_shelving(&self, word: &AtomicU64, more_blocks: u16) -> bool {
        let shelved = |state| (state & (HELD | SHELVED) == 0).then_some(state | SHELVED);
        // Nobody counts blocks that arrive just as a holder lets go. This makes up for those in the word.
        let free = || self.about_free.load(Relaxed).max(word.load(Relaxed).count_ones() as u16);
        shelved(self.state.load(Relaxed)).is_some()
            && self.note_free(free().saturating_add(more_blocks))
            && self.state.try_update(Acquire, Relaxed, shelved).is_ok()
    }
}

impl Slab {
    /// # Safety
    ///
    /// The caller has `block`, which came from a slab.
    #[inline(always)]
    unsafe fn of(block: *mut u8) -> Self {
        // SAFETY: `create` entered the block's page.
        Self(unsafe { NonNull::new_unchecked(RECORDS.get_existing(block).load(Relaxed)) })
    }

    /// A new slab that the caller holds.
    pub(super) fn create(class: Class, owner: Owner) -> Option<Self> {
        let block_bytes = class.bytes();
        let layout = pages_layout(block_bytes);
        let blocks = (layout.size() / block_bytes) as u16;
        // SAFETY: neither layout is empty. The record is written before anything leads to it, and
        // on failure nothing has been handed out.
        unsafe {
            let pages = NonNull::new(Jemalloc.alloc(layout))?;
            let Some(record) = NonNull::new(Jemalloc.alloc(Layout::new::<Record>()).cast()) else {
                Jemalloc.dealloc(pages.as_ptr(), layout);
                return None;
            };
            record.write(Record {
                state: AtomicU32::new(HELD),
                owner: AtomicU32::new(owner.0),
                block_bytes: block_bytes as u16,
                blocks,
                reciprocal: (1u32 << RECIPROCAL_BITS).div_ceil(block_bytes as u32) as u16,
                about_free: AtomicU16::new(0),
                pages,
                free: std::array::from_fn(|word| AtomicU64::new(all_free(blocks, word))),
                next: AtomicPtr::default(),
            });
            poison(pages.as_ptr(), layout.size());
            for offset in (0..layout.size()).step_by(PAGE_BYTES) {
                let Some(entry) = RECORDS.get_or_create(pages.as_ptr().add(offset)) else {
                    let _ = Self(record).let_go();
                    return None;
                };
                // Whatever hands a block to another thread orders this store too.
                entry.store(record.as_ptr(), Relaxed);
            }
            Some(Self(record))
        }
    }

    /// Holds a slab that came off a shelf, unless its pages have gone meanwhile.
    ///
    /// # Safety
    ///
    /// The caller took it off a shelf.
    pub(super) unsafe fn hold(self) -> Option<Self> {
        // SAFETY: `SHELVED` keeps the record until this change, and `HELD` after it. If nothing
        // else was left, the thread that freed the pages is done with the record.
        unsafe {
            if (*self.0.as_ptr()).state.fetch_sub(SHELVED - HELD, AcqRel) == SHELVED {
                self.free_record();
                return None;
            }
        }
        Some(self)
    }

    /// Takes some free blocks, which are poisoned. The caller tags them for `owner`.
    ///
    /// # Safety
    ///
    /// The caller holds the slab.
    #[inline]
    pub(super) unsafe fn take(self, owner: Owner) -> Option<Run> {
        // SAFETY: `HELD` keeps the record.
        let record = unsafe { self.0.as_ref() };
        let word = record.free.iter().position(|bits| bits.load(Relaxed) != 0)?;
        // Acquires what the blocks' last users wrote. Only the holder clears bits, so some are set.
        let bits = record.free[word].swap(0, Acquire);
        if bits == all_free(record.blocks, word) {
            record.state.fetch_add(1, Relaxed);
        }
        if record.owner.load(Relaxed) != owner.0 {
            record.owner.store(MIXED, Relaxed);
        }
        let block_bytes = usize::from(record.block_bytes);
        let first = record.pages.as_ptr().wrapping_add(word * WORD_BLOCKS * block_bytes);
        Some(Run { first, block_bytes, bits })
    }

    /// Ends the hold. The caller must shelve the slab if it gets it back.
    ///
    /// # Safety
    ///
    /// The caller holds the slab.
    #[must_use]
    pub(super) unsafe fn let_go(self) -> Option<Self> {
        // SAFETY: `HELD` keeps the record.
        let record = unsafe { self.0.as_ref() };
        let free = record.free.iter().map(|bits| bits.load(Relaxed).count_ones() as u16).sum();
        let is_to_shelve = record.note_free(free) && free < record.blocks;
        if is_to_shelve {
            record.state.fetch_or(SHELVED, Relaxed);
        }
        // SAFETY: as for this function.
        unsafe { self.lower(HELD) };
        is_to_shelve.then_some(self)
    }

    /// # Safety
    ///
    /// `share` is a part of the state that is the caller's to give up.
    #[inline(never)]
    unsafe fn lower(self, share: u32) {
        // SAFETY: the caller's share keeps the record until the state changes. Only copies are used
        // after that, unless the new state leaves the record to this thread.
        unsafe {
            let Record { block_bytes, pages, .. } = *self.0.as_ptr();
            // Releases this thread's use of the slab to whoever frees it, and acquires the others'.
            let left = (*self.0.as_ptr()).state.fetch_sub(share, AcqRel) - share;
            if left & !SHELVED == 0 {
                let layout = pages_layout(block_bytes.into());
                unpoison(pages.as_ptr(), layout.size());
                Jemalloc.dealloc(pages.as_ptr(), layout);
            }
            match left {
                0 => self.free_record(),
                SHELVED => _ = EMPTIED.fetch_add(1, Relaxed),
                _ => {}
            }
        }
    }

    unsafe fn free_record(self) {
        // SAFETY: jemalloc gave it for this layout, and the callers are its last users.
        unsafe { Jemalloc.dealloc(self.0.as_ptr().cast(), Layout::new::<Record>()) }
    }
}

impl Returned {
    /// # Safety
    ///
    /// The caller has `block`, which is of this class and came from [`Slab::take`].
    #[inline(always)]
    pub(in crate::hook::small) unsafe fn of(block: *mut u8, class: Class) -> Self {
        // SAFETY: as for this function, and a block that is out keeps the record.
        let (slab, record) = unsafe {
            let slab = Slab::of(block);
            (slab, slab.0.as_ref())
        };
        let offset = (block.addr() - record.pages.addr().get()) as u32;
        let index = offset.wrapping_mul(record.reciprocal.into()) >> RECIPROCAL_BITS;
        let (word, bits) = ((index / u64::BITS) as u16, 1 << (index % u64::BITS));
        Self { slab, bits, word, count: 1, class }
    }

    /// What is left of `run`, if anything is.
    ///
    /// # Safety
    ///
    /// The caller has `run`, which is of this class.
    pub(super) unsafe fn of_run(mut run: Run, class: Class) -> Option<Self> {
        let (bits, count) = (run.bits, run.len() as u16);
        // SAFETY: as for this function. Any of its blocks leads to the word of them all.
        Some(Self { bits, count, ..unsafe { Self::of(run.next()?, class) } })
    }

    #[inline(always)]
    pub(in crate::hook::small) fn class(self) -> Class {
        self.class
    }

    /// The blocks' owner, if that is known without reading a tag.
    ///
    /// # Safety
    ///
    /// They are still out.
    #[inline(always)]
    pub(in crate::hook::small) unsafe fn sole_owner(self) -> Option<Owner> {
        // SAFETY: a block that is out keeps the record.
        let owner = unsafe { self.slab.0.as_ref() }.owner.load(Relaxed);
        (owner != MIXED).then_some(Owner(owner))
    }

    /// Both together, unless they go to different words.
    #[inline(always)]
    pub(in crate::hook::small) fn merged(self, other: Self) -> Option<Self> {
        let (bits, count) = (self.bits | other.bits, self.count + other.count);
        (self.slab == other.slab && self.word == other.word).then_some(Self { bits, count, ..self })
    }

    /// An atomic operation that misses the processor's cache holds up all that follow it.
    #[inline(always)]
    pub(in crate::hook::small) fn prefetch(self) {
        let words = self.slab.0.as_ptr().wrapping_byte_add(offset_of!(Record, free));
        prefetch(words.cast::<u64>().wrapping_add(self.word.into()).cast());
    }

    /// Marks the blocks as free. The caller must shelve the slab if it gets it back.
    ///
    /// # Safety
    ///
    /// The caller gives up the blocks, which are poisoned.
    #[inline]
    #[must_use]
    pub(super) unsafe fn finish(self) -> Option<Slab> {
        let (record, word) = (self.slab.0.as_ptr(), usize::from(self.word));
        // SAFETY: the blocks keep the record until their bits are set. After that the word keeps it for
        // the thread that set its last bit, and `SHELVED` for the one that claimed the shelving.
        unsafe {
            let is_to_shelve = (*record).claim_shelving(&(*record).free[word % WORDS], self.count);
            let all_free = all_free((*record).blocks, word);
            // The bits are clear, so adding sets them, and x86 can return the old word only for that.
            // Whoever sets the last bit passes the others' uses of the slab on to `lower`.
            if (*record).free[word % WORDS].fetch_add(self.bits, AcqRel) | self.bits == all_free {
                self.slab.lower(1);
            }
            is_to_shelve.then_some(self.slab)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hook::small::slabs::Shelf;

    const OWNER: Owner = Owner(7);

    fn class_of(block_bytes: usize) -> Class {
        Class::all().find(|class| class.bytes() == block_bytes).unwrap()
    }

    fn new_slab(block_bytes: usize) -> Slab {
        Slab::create(class_of(block_bytes), OWNER).unwrap()
    }

    /// # Safety
    ///
    /// The caller holds the slab.
    unsafe fn take_all(slab: Slab, owner: Owner) -> Vec<*mut u8> {
        // SAFETY: as for this function.
        std::iter::from_fn(|| unsafe { slab.take(owner) }).flatten().collect()
    }

    /// Gives them back one by one, and counts the times that it is told to shelve the slab.
    ///
    /// # Safety
    ///
    /// The blocks are out.
    unsafe fn give_back(blocks: &[*mut u8]) -> usize {
        // SAFETY: as for this function.
        blocks.iter().filter_map(|&block| unsafe { returned(block).finish() }).count()
    }

    /// # Safety
    ///
    /// The block is out.
    unsafe fn returned(block: *mut u8) -> Returned {
        // SAFETY: as for this function.
        unsafe { Returned::of(block, class_of(Slab::of(block).0.as_ref().block_bytes.into())) }
    }

    #[test]
    fn a_slab_gives_each_of_its_blocks_once_and_again_after_it_came_back() {
        for class in Class::all().filter(|class| class.has_slabs()) {
            let (slab, bytes) = (Slab::create(class, OWNER).unwrap(), class.bytes());
            // SAFETY: the slab is held throughout, and each block goes back once.
            unsafe {
                let blocks = take_all(slab, OWNER);
                assert_eq!(blocks.len(), pages_layout(bytes).size() / bytes);
                assert_eq!(blocks[0], slab.0.as_ref().pages.as_ptr());
                assert!(blocks.windows(2).all(|pair| pair[1].addr() - pair[0].addr() == bytes));
                let some: Vec<_> = blocks.iter().copied().step_by(3).collect();
                assert_eq!(give_back(&some), 0, "a held slab is not shelved");
                assert_eq!(take_all(slab, OWNER), some);
                assert_eq!(give_back(&blocks), 0);
                assert!(slab.let_go().is_none());
            }
        }
    }

    #[test]
    fn the_rest_of_a_run_goes_back_to_its_own_word() {
        let (slab, class) = (new_slab(12), class_of(12));
        // SAFETY: the slab is held throughout, and each block goes back once.
        unsafe {
            let mut blocks: Vec<_> = slab.take(OWNER).unwrap().collect();
            let mut run = slab.take(OWNER).unwrap();
            let kept = run.next().unwrap();
            assert!(Returned::of_run(run, class).unwrap().finish().is_none());
            let rest: Vec<_> = slab.take(OWNER).unwrap().collect();
            assert_eq!(rest, (1..64).map(|index| kept.add(12 * index)).collect::<Vec<_>>());
            blocks.extend(rest.into_iter().chain([kept]));
            give_back(&blocks);
            assert!(slab.let_go().is_none());
        }
    }

    #[test]
    fn a_slab_is_shelved_once_from_a_sixteenth_free_and_is_gone_with_its_last_block() {
        let (slab, shelf) = (new_slab(32), Shelf::new());
        // SAFETY: the slab is held for each take, and each block goes back once.
        unsafe {
            let blocks = take_all(slab, OWNER);
            assert!(slab.let_go().is_none());
            assert_eq!([give_back(&blocks[..15]), give_back(&blocks[15..16])], [0, 1]);
            shelf.push(slab);
            assert_eq!(give_back(&blocks[16..100]), 0);

            assert!(shelf.pop().unwrap().hold() == Some(slab));
            assert_eq!(take_all(slab, OWNER), blocks[..100]);
            assert_eq!(give_back(&blocks[1..]), 0);
            shelf.push(slab.let_go().unwrap());
            assert_eq!(give_back(&blocks[..1]), 0);
            assert!(shelf.take_all().pop().unwrap().hold().is_none());
            assert!(shelf.pop().is_none());
        }
    }

    #[test]
    fn blocks_that_nobody_counted_are_noticed_by_the_next_free_beside_them() {
        let slab = new_slab(128);
        // SAFETY: the slab is held for the take, and each block goes back once.
        unsafe {
            let blocks = take_all(slab, OWNER);
            assert!(slab.let_go().is_none());
            // What is left of a free of 61 blocks that saw the slab held, and came after the count.
            slab.0.as_ref().free[0].store(!0b111, Relaxed);
            assert_eq!([give_back(&blocks[..1]), give_back(&blocks[1..3])], [1, 0]);
            assert!(slab.hold().is_none());
        }
    }

    #[test]
    fn a_slab_knows_the_owner_only_until_there_is_a_second() {
        for by_taking in [false, true] {
            let slab = new_slab(16);
            // SAFETY: the slab is held throughout, and each block goes back once.
            unsafe {
                let mut blocks: Vec<_> = slab.take(OWNER).unwrap().collect();
                blocks.extend(slab.take(OWNER).unwrap());
                assert_eq!(returned(blocks[0]).sole_owner(), Some(OWNER));
                match by_taking {
                    true => blocks.extend(slab.take(Owner(8)).unwrap()),
                    false => forget_owner(blocks[1]),
                }
                blocks.extend(slab.take(OWNER).unwrap());
                assert_eq!(returned(blocks[0]).sole_owner(), None);
                give_back(&blocks);
                assert!(slab.let_go().is_none());
            }
        }
    }
}
