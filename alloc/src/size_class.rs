//! The size classes of blocks up to 4 KiB. Those above 256 bytes are also classes of jemalloc.
//!
//! Programs cast byte buffers to wider types and rely on what `malloc` gives: alignment for anything
//! that fits. So every block is aligned to 16, except that one for under 8 bytes may be aligned to 4.

use std::alloc::Layout;
use std::hint::cold_path;

use crate::owner_map::{LEAST_BLOCK_BYTES, OWNER_BYTES};
use crate::poison::{GRANULE_BYTES, poison, unpoison};

/// The smallest has room for a free list's link and a tag.
const CLASS_BYTES: [u16; 30] = [
    12, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768,
    896, 1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096,
];
const LARGEST_BYTES: usize = 4096;
const ALIGN: usize = 16;
/// The least class is for sizes under this.
const TINY_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    bytes: u16,
    index: u16,
}

/// The class for each size. From 512 bytes, a size that leaves no room for the tag in a class has none:
/// there the tag alone would cost a quarter more, so the owner map is used.
static CLASSES: [Class; LARGEST_BYTES - OWNER_BYTES + 1] = {
    let mut classes = [Class { bytes: 0, index: 0 }; _];
    let (mut size, mut index) = (0, 0);
    while size < classes.len() {
        index += (size == TINY_BYTES || size + OWNER_BYTES > CLASS_BYTES[index] as usize) as usize;
        if size + OWNER_BYTES <= LEAST_BLOCK_BYTES || size > CLASS_BYTES[index - 1] as usize {
            classes[size] = Class { bytes: CLASS_BYTES[index], index: index as u16 };
        }
        size += 1;
    }
    classes
};

impl Class {
    pub(crate) const COUNT: usize = CLASS_BYTES.len();
    /// How many classes come from slabs: those up to 256 bytes.
    pub(crate) const WITH_SLABS: usize = 14;

    #[inline(always)]
    pub(crate) fn of(layout: Layout) -> Option<Self> {
        Self::holding(layout.size(), layout.align())
    }

    /// The class that holds `layout` with no room left for a tag, as for a power of two.
    #[inline(always)]
    pub(crate) fn filled_by(layout: Layout) -> Option<Self> {
        Self::holding(layout.size().wrapping_sub(OWNER_BYTES), layout.align())
            .filter(|class| class.bytes() >= LEAST_BLOCK_BYTES)
            .filter(|class| class.bytes() < layout.size() + OWNER_BYTES)
    }

    #[inline(always)]
    fn holding(size: usize, align: usize) -> Option<Self> {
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
        let Some(&class) = CLASSES.get(size) else {
            cold_path();
            return None;
        };
        if class.bytes == 0 {
            cold_path();
            return None;
        }
        Some(class)
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        CLASS_BYTES.into_iter().zip(0..).map(|(bytes, index)| Self { bytes, index })
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> usize {
        self.bytes.into()
    }

    /// Always below [`COUNT`](Self::COUNT).
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.index.into()
    }

    #[inline(always)]
    pub(crate) fn has_slabs(self) -> bool {
        self.index() < Self::WITH_SLABS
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
        let of = |align| (1..=LARGEST_BYTES).map(move |size| Layout::from_size_align(size, align));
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
            assert_eq!(Class::of(layout), expected, "{layout:?}");
            let filled_bytes = Class::filled_by(layout).map(Class::bytes);
            assert_eq!(filled_bytes, tag_costs_a_class.then(|| real_bytes(size)), "{layout:?}");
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
