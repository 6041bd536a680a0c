//! One slab: a few pages from jemalloc cut into equal blocks, and a record of which are free.
//!
//! The record lies outside the pages, and has one state word that says who still needs the slab:
//!
//! - the number of blocks that are out. It is lowered only after their bits are set, so it is
//!   never too low for a thread that has a block to give back;
//! - `HELD`, while one thread takes blocks from it;
//! - `SHELVED`, while a shelf links to the record.
//!
//! Whoever leaves it neither held nor with a block out frees the pages. The record goes with them,
//! or, if it is shelved, when it comes off the shelf.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use memweir_tracker::hook::Owner;

use crate::address_map::AddressMap;
use crate::heap::Jemalloc;
use crate::hook::small::Class;
use crate::poison::{poison, unpoison};

const PAGE_BYTES: usize = 4096;
/// One block that lives on keeps all of its slab resident.
const MOST_BYTES: usize = 2 * PAGE_BYTES;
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

pub(super) struct Record {
    state: AtomicU32,
    /// The owner of every block that is out, until it becomes `MIXED` for good. Whatever
    /// hands a block to another thread orders the store that its tag called for.
    owner: AtomicU32,
    block_bytes: u16,
    /// With at most this many blocks out, the slab has enough free ones to be worth shelving.
    shelve_at: u16,
    /// One over `block_bytes`, rounded up, since a division would cost as much as the rest of a free.
    reciprocal: u32,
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
pub(super) struct Returned {
    slab: Slab,
    word: u32,
    count: u32,
    bits: u64,
}

fn pages_layout(block_bytes: usize) -> Layout {
    let bytes =
        if MOST_BYTES / block_bytes <= WORDS * WORD_BLOCKS { MOST_BYTES } else { PAGE_BYTES };
    // SAFETY: a small size and a power of two.
    unsafe { Layout::from_size_align_unchecked(bytes, PAGE_BYTES) }
}

/// # Safety
///
/// `block` came from [`Slab::take`], and stays out while the reference is used.
#[inline(always)]
unsafe fn record_of<'a>(block: *mut u8) -> &'a Record {
    // SAFETY: `create` entered the block's page, and a block that is out keeps the record.
    unsafe { Slab::of(block).0.as_ref() }
}

/// The owner of `block`, if that is known without reading its tag.
///
/// # Safety
///
/// The caller has `block`, which came from a slab.
#[inline(always)]
pub(in crate::hook::small) unsafe fn sole_owner(block: *mut u8) -> Option<Owner> {
    // SAFETY: as for this function.
    let owner = unsafe { record_of(block) }.owner.load(Relaxed);
    (owner != MIXED).then_some(Owner(owner))
}

/// Must be called when a block that is out passes to another owner than its slab knows.
///
/// # Safety
///
/// The caller has `block`, which came from a slab.
#[inline(always)]
pub(in crate::hook::small) unsafe fn forget_owner(block: *mut u8) {
    // SAFETY: as for this function.
    unsafe { record_of(block) }.owner.store(MIXED, Relaxed);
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
        let blocks = layout.size() / block_bytes;
        let free = std::array::from_fn(|word| {
            let count = blocks.saturating_sub(word * WORD_BLOCKS).min(WORD_BLOCKS);
            AtomicU64::new(((1u128 << count) - 1) as u64)
        });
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
                shelve_at: (blocks - blocks / 16) as u16,
                reciprocal: (1u32 << RECIPROCAL_BITS).div_ceil(block_bytes as u32),
                pages,
                free,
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
        record.state.fetch_add(bits.count_ones(), Relaxed);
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
        // SAFETY: as for this function.
        unsafe { self.lower(HELD) }
    }

    /// # Safety
    ///
    /// `share` is a part of the state that is the caller's to give up.
    #[inline]
    unsafe fn lower(self, share: u32) -> Option<Self> {
        // SAFETY: the caller's share keeps the record until the state changes. Only copies are used
        // after that, unless the new state leaves the record to this thread.
        unsafe {
            let Record { block_bytes, shelve_at, pages, .. } = *self.0.as_ptr();
            let is_to_shelve = |state: u32| (1..=shelve_at.into()).contains(&state);
            // Releases this thread's use of the slab to whoever frees it, and acquires the others'.
            let left = (*self.0.as_ptr()).state.update(AcqRel, Relaxed, |old| {
                if is_to_shelve(old - share) { (old - share) | SHELVED } else { old - share }
            }) - share;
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
            is_to_shelve(left).then_some(self)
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
    /// The caller gives up `block`, which is poisoned and came from [`Slab::take`].
    #[inline(always)]
    pub(super) unsafe fn of(block: *mut u8) -> Self {
        // SAFETY: as for this function.
        let (slab, record) = unsafe { (Slab::of(block), record_of(block)) };
        let offset = (block.addr() - record.pages.addr().get()) as u32;
        let index = offset.wrapping_mul(record.reciprocal) >> RECIPROCAL_BITS;
        Self { slab, word: index / u64::BITS, count: 1, bits: 1 << (index % u64::BITS) }
    }

    /// Adds `other`, unless it goes to another word.
    #[inline(always)]
    pub(super) fn merge(&mut self, other: Self) -> Result<(), Self> {
        if (self.slab, self.word) != (other.slab, other.word) {
            return Err(other);
        }
        self.bits |= other.bits;
        self.count += other.count;
        Ok(())
    }

    /// Marks the blocks as free. The caller must shelve the slab if it gets it back.
    #[inline]
    #[must_use]
    pub(super) fn finish(self) -> Option<Slab> {
        // SAFETY: the blocks are still counted as out, and so are the share to give up.
        unsafe {
            (*self.slab.0.as_ptr()).free[self.word as usize % WORDS].fetch_or(self.bits, Release);
            self.slab.lower(self.count)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hook::small::slabs::Shelf;

    const OWNER: Owner = Owner(7);

    fn new_slab(block_bytes: usize) -> Slab {
        Slab::create(Class::all().find(|class| class.bytes() == block_bytes).unwrap(), OWNER)
            .unwrap()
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
        blocks.iter().filter_map(|&block| unsafe { Returned::of(block) }.finish()).count()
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
    fn a_slab_knows_the_owner_only_until_there_is_a_second() {
        for by_taking in [false, true] {
            let slab = new_slab(16);
            // SAFETY: the slab is held throughout, and each block goes back once.
            unsafe {
                let mut blocks: Vec<_> = slab.take(OWNER).unwrap().collect();
                blocks.extend(slab.take(OWNER).unwrap());
                assert_eq!(sole_owner(blocks[0]), Some(OWNER));
                match by_taking {
                    true => blocks.extend(slab.take(Owner(8)).unwrap()),
                    false => forget_owner(blocks[1]),
                }
                blocks.extend(slab.take(OWNER).unwrap());
                assert_eq!(sole_owner(blocks[0]), None);
                give_back(&blocks);
                assert!(slab.let_go().is_none());
            }
        }
    }
}
