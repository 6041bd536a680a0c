//! The sizes of small blocks. They are jemalloc's own from 16 bytes, and a block's real size.

use std::alloc::Layout;
use std::hint::cold_path;

use crate::hook::OWNER_BYTES;
use crate::owner_map::LEAST_BLOCK_BYTES;

/// The least has room for a list's link beside the tag.
const CLASS_BYTES: [u16; 28] = [
    16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024,
    1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096,
];
const LARGEST_BYTES: usize = 4096;
const STEP_BYTES: usize = 8;
/// Every class is a multiple of this, and so is the address of every block.
const ALIGN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::hook) struct Class {
    bytes: u16,
    index: u16,
}

/// The class for each 8 bytes that a block's tag can end in. From 512 bytes, the step just past a
/// class has none: there the tag alone would cost a quarter more, so the owner map is used.
static CLASSES: [Class; LARGEST_BYTES / STEP_BYTES] = {
    let mut classes = [Class { bytes: 0, index: 0 }; LARGEST_BYTES / STEP_BYTES];
    let (mut step, mut index) = (0, 0);
    while step < classes.len() {
        let is_past = step * STEP_BYTES == CLASS_BYTES[index] as usize;
        index += is_past as usize;
        if !is_past || step * STEP_BYTES < LEAST_BLOCK_BYTES {
            classes[step] = Class { bytes: CLASS_BYTES[index], index: index as u16 };
        }
        step += 1;
    }
    classes
};

impl Class {
    pub(super) const COUNT: usize = CLASS_BYTES.len();
    /// So many of the smallest, up to 256 bytes, come from slabs.
    pub(super) const WITH_SLABS: usize = 12;

    #[inline(always)]
    pub(in crate::hook) fn of(layout: Layout) -> Option<Self> {
        Self::holding(layout, OWNER_BYTES)
    }

    /// The class that a layout fills so far that the tag does not fit, such as a power of two.
    #[inline(always)]
    pub(in crate::hook) fn filled_by(layout: Layout) -> Option<Self> {
        Self::holding(layout, 0)
            .filter(|class| class.bytes() >= LEAST_BLOCK_BYTES)
            .filter(|class| class.bytes() < layout.size() + OWNER_BYTES)
    }

    #[inline(always)]
    fn holding(layout: Layout, more_bytes: usize) -> Option<Self> {
        // The hints keep these as separate branches, which is cheaper than combining them.
        if layout.align() > ALIGN {
            cold_path();
            return None;
        }
        let class = *CLASSES.get((layout.size() + more_bytes).wrapping_sub(1) / STEP_BYTES)?;
        if class.bytes == 0 {
            cold_path();
            return None;
        }
        Some(class)
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        CLASS_BYTES.into_iter().zip(0..).map(|(bytes, index)| Self { bytes, index })
    }

    #[inline(always)]
    pub(super) fn bytes(self) -> usize {
        self.bytes.into()
    }

    /// Always below [`COUNT`](Self::COUNT).
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.index.into()
    }

    #[inline(always)]
    pub(super) fn has_slabs(self) -> bool {
        self.index() < Self::WITH_SLABS
    }

    /// jemalloc aligns a block of 16 bytes or more to 16 unasked.
    #[inline(always)]
    pub(super) fn layout(self) -> Layout {
        // SAFETY: a small size and a power of two.
        unsafe { Layout::from_size_align_unchecked(self.bytes(), 1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{Heap, Jemalloc};

    #[test]
    fn a_class_is_the_size_that_jemalloc_really_gives() {
        let real_bytes =
            |size: usize| Jemalloc.block_bytes(Layout::from_size_align(size, ALIGN).unwrap());
        for size in 1..=LARGEST_BYTES {
            let layout = Layout::from_size_align(size, 1).unwrap();
            if let Some(class) = Class::filled_by(layout) {
                assert_eq!((class.bytes(), Class::of(layout)), (real_bytes(size), None));
            }
            match Class::of(layout) {
                Some(class) => {
                    assert_eq!(class.bytes(), real_bytes(size + OWNER_BYTES));
                    assert!(size < LEAST_BLOCK_BYTES || class.bytes() == real_bytes(size));
                }
                None => assert!(size + OWNER_BYTES > LEAST_BLOCK_BYTES, "{size}"),
            }
        }
    }
}
