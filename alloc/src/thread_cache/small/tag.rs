//! The last 4 bytes of a small block: its owner, and a flag for "my slab may record this owner".
//!
//! When a flagged block changes owner, its slab is marked as mixed and the flag is cleared. Later
//! changes of owner then leave the slab's metadata alone, and stay on the fast path.

use memweir_tracker::hook::Owner;

use crate::size_class::Class;

/// No owner's id is this large.
const KNOWN_TO_SLAB: u32 = 1 << 31;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Tag(u32);

impl Tag {
    #[inline(always)]
    pub(super) fn new(owner: Owner, is_known_to_slab: bool) -> Self {
        Self(owner.0 | if is_known_to_slab { KNOWN_TO_SLAB } else { 0 })
    }

    /// # Safety
    ///
    /// The caller owns `block`, which is of this class and has a tag.
    #[inline(always)]
    pub(super) unsafe fn read(block: *mut u8, class: Class) -> Self {
        // SAFETY: as for this function. It is aligned because the block and its size are.
        unsafe { block.add(class.bytes()).cast::<Self>().sub(1).read() }
    }

    /// # Safety
    ///
    /// The caller owns `block`, which is of this class.
    #[inline(always)]
    pub(super) unsafe fn write(self, block: *mut u8, class: Class) {
        // SAFETY: as in `read`.
        unsafe { block.add(class.bytes()).cast::<Self>().sub(1).write(self) }
    }

    #[inline(always)]
    pub(super) fn owner(self) -> Owner {
        Owner(self.0 & !KNOWN_TO_SLAB)
    }

    /// The tag for the block's next owner, or `None` if its slab must be marked as mixed first.
    #[inline(always)]
    pub(super) fn passed_to(self, owner: Owner) -> Option<Self> {
        // One comparison for "flagged, and of another owner".
        (self.0 ^ owner.0 <= KNOWN_TO_SLAB).then_some(Self(self.0 & KNOWN_TO_SLAB | owner.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_marked_block_that_changes_hands_must_tell_its_slab() {
        let (own, others) = (Owner(5), [0, 4, KNOWN_TO_SLAB - 1].map(Owner));
        let passed = |is_marked, to| Tag::new(own, is_marked).passed_to(to).map(|tag| tag.0);
        assert_eq!([passed(true, own), passed(false, own)], [Some(5 | KNOWN_TO_SLAB), Some(5)]);
        for other in others {
            assert_eq!([passed(true, other), passed(false, other)], [None, Some(other.0)]);
        }
    }
}
