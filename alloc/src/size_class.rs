//! The size classes of blocks up to 64 KiB. Those above 256 bytes are also classes of jemalloc.
//!
//! Programs cast byte buffers to wider types and rely on what `malloc` gives: alignment for anything
//! that fits. So every block is aligned to 16, except that one for under 8 bytes may be aligned to 4.

use std::alloc::Layout;
use std::hint::cold_path;

use memweir_tracker::hook::Owner;

use crate::owner_map::{LEAST_BLOCK_BYTES, OWNER_BYTES};
use crate::poison::{GRANULE_BYTES, poison, unpoison};

const CLASS_BYTES: [usize; 46] = [
    12, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768,
    896, 1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 10240,
    12288, 14336, 16384, 20480, 24576, 28672, 32768, 40960, 49152, 57344, 65536,
];
const LARGEST_BYTES: usize = 64 << 10;
pub(crate) const LARGEST_TAGGED_BYTES: usize = 4096;
const ALIGN: usize = 16;
/// Every class from 512 bytes is a multiple of this. Up to a page, jemalloc cuts blocks from the start
/// of a run of pages, so each is aligned to it. A larger block is listed only if it is.
pub(crate) const UNTAGGED_ALIGN: usize = 128;
/// The least class is for sizes under this.
const TINY_BYTES: usize = 8;

/// Its index in the low half. The high half has its size in units of a tag, in which 64 KiB fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(u32);

/// The class for each size. From 512 bytes, a size that leaves no room for the tag in a class has none:
/// there the tag alone would cost a quarter more, so the owner map is used.
static TAGGED: [Class; LARGEST_TAGGED_BYTES - OWNER_BYTES + 1] = {
    let mut classes = [Class(0); _];
    let (mut size, mut index) = (0, 0);
    while size < classes.len() {
        index += (size == TINY_BYTES || size + OWNER_BYTES > CLASS_BYTES[index]) as usize;
        if size + OWNER_BYTES <= LEAST_BLOCK_BYTES || size > CLASS_BYTES[index - 1] {
            classes[size] = Class::at(index);
        }
        size += 1;
    }
    classes
};

/// The least class that holds each multiple of `UNTAGGED_ALIGN`.
static UNTAGGED: [Class; LARGEST_BYTES / UNTAGGED_ALIGN + 1] = {
    let mut classes = [Class::at(0); _];
    let (mut step, mut index) = (0, 0);
    while step < classes.len() {
        while CLASS_BYTES[index] < step * UNTAGGED_ALIGN {
            index += 1;
        }
        classes[step] = Class::at(index);
        step += 1;
    }
    classes
};

impl Class {
    pub(crate) const COUNT: usize = CLASS_BYTES.len();
    /// How many classes come from slabs: those up to 256 bytes.
    pub(crate) const WITH_SLABS: usize = 14;

    pub(crate) const fn at(index: usize) -> Self {
        Self(((CLASS_BYTES[index] / OWNER_BYTES) << u16::BITS | index) as u32)
    }

    /// The class that holds `layout` and a tag.
    #[inline(always)]
    pub(crate) fn tagged(layout: Layout) -> Option<Self> {
        let (size, align) = (layout.size(), layout.align());
        // The hints keep these as separate branches, which is cheaper than combining them.
        if align > size {
            // Such a layout is rare, and the least class may not be aligned for it.
            cold_path();
            return None;
        }
        if align > ALIGN {
            cold_path();
            return None;
        }
        let Some(&class) = TAGGED.get(size) else {
            cold_path();
            return None;
        };
        if class.0 == 0 {
            cold_path();
            return None;
        }
        Some(class)
    }

    /// For a layout with no tagged class: the one that holds it, if the owner map can list its blocks.
    #[inline(always)]
    pub(crate) fn untagged(layout: Layout) -> Option<Self> {
        if layout.size() + OWNER_BYTES <= LEAST_BLOCK_BYTES || layout.align() > UNTAGGED_ALIGN {
            return None;
        }
        UNTAGGED.get(layout.size().div_ceil(UNTAGGED_ALIGN)).copied()
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self::at)
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> usize {
        (self.0 >> u16::BITS) as usize * OWNER_BYTES
    }

    /// The last 4 bytes of a block, which are aligned because the block and its size are.
    #[inline(always)]
    pub(crate) fn tag(self, block: *mut u8) -> *mut Owner {
        block.wrapping_add(self.bytes() - OWNER_BYTES).cast()
    }

    /// Always below [`COUNT`](Self::COUNT).
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        (self.0 as u16).into()
    }

    #[inline(always)]
    pub(crate) fn has_slabs(self) -> bool {
        self.index() < Self::WITH_SLABS
    }

    #[inline(always)]
    pub(crate) fn is_large(self) -> bool {
        self.bytes() > LARGEST_TAGGED_BYTES
    }

    /// For a class without slabs. jemalloc aligns such a block to 16 without a flag.
    #[inline(always)]
    pub(crate) fn layout(self) -> Layout {
        // SAFETY: a small size and a power of two.
        unsafe { Layout::from_size_align_unchecked(self.bytes(), 1) }
    }

    /// Leaves out a granule that the block shares with a neighbour, which another thread may be using.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, which is of this class, and unpoisons it before its next use.
    #[inline(always)]
    pub(crate) unsafe fn poison(self, block: *mut u8) {
        let start = block.map_addr(|start| start.next_multiple_of(GRANULE_BYTES));
        // SAFETY: a part of the caller's block.
        unsafe { poison(start, self.bytes() / GRANULE_BYTES * GRANULE_BYTES) }
    }

    /// # Safety
    ///
    /// The caller owns `block`, which is of this class.
    #[inline(always)]
    pub(crate) unsafe fn unpoison(self, block: *mut u8) {
        let start = block.map_addr(|start| start / GRANULE_BYTES * GRANULE_BYTES);
        // SAFETY: the caller's block, and a few bytes of a neighbour that then go unwatched.
        unsafe { unpoison(start, self.bytes().next_multiple_of(GRANULE_BYTES)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{Heap, Jemalloc};

    fn layouts() -> impl Iterator<Item = Layout> {
        let of = |align| {
            (1..=LARGEST_TAGGED_BYTES).map(move |size| Layout::from_size_align(size, align))
        };
        [1, 2, 4, 8, 16].into_iter().flat_map(of).map(Result::unwrap)
    }

    fn real_bytes(size: usize) -> usize {
        Jemalloc.block_bytes(Layout::from_size_align(size, 16).unwrap())
    }

    #[test]
    fn a_layout_gets_the_least_aligned_class_that_has_room_for_the_tag() {
        for layout in layouts() {
            let size = layout.size();
            let align = if size < 8 { 4 } else { 16 };
            let least = Class::all()
                .find(|class| class.bytes() >= size + OWNER_BYTES && class.bytes() % align == 0);
            let tag_costs_a_class = size + OWNER_BYTES > LEAST_BLOCK_BYTES
                && real_bytes(size + OWNER_BYTES) > real_bytes(size);
            let expected = least.filter(|_| !tag_costs_a_class && layout.align() <= size);
            assert_eq!(Class::tagged(layout), expected, "{layout:?}");
        }
    }

    #[test]
    fn from_509_bytes_to_64_kib_a_layout_without_a_tag_gets_the_least_class_that_holds_it() {
        for size in 1..LARGEST_BYTES + 200 {
            let of = |align| Class::untagged(Layout::from_size_align(size, align).unwrap());
            let least = Class::all().find(|class| class.bytes() >= size).filter(|_| size >= 509);
            assert_eq!([of(1), of(128), of(256)], [least, least, None], "{size}");
        }
    }

    #[test]
    fn a_class_without_slabs_is_a_size_that_jemalloc_really_gives() {
        for class in Class::all() {
            assert_eq!(class.has_slabs(), class.bytes() <= 256);
            assert!(class.has_slabs() || class.bytes() == real_bytes(class.bytes()));
        }
    }
}
