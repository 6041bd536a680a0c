//! The global allocator: every block carries its owner, so a free can credit it from anywhere.
//!
//! A block's layout decides where the owner is kept:
//!
//! | Block | Owner | Served by |
//! |---|---|---|
//! | on jemalloc, under 4 KiB | its last 4 bytes | the thread's lists, then slabs or the heap |
//! | on jemalloc, filling a size class from 512 bytes to 4 KiB | the owner map | the thread's lists unless zeroed, then the heap |
//! | otherwise under 512 bytes | 4 bytes after its data | the heap |
//! | otherwise, and from 512 bytes where a tag would need the next size class | the owner map | the heap |
//!
//! The first two rows need an alignment of at most 16, and at most the size.

#[cfg(feature = "jemalloc")]
mod small;
mod thread;

use std::alloc::{GlobalAlloc, Layout};

use memweir_tracker::hook::{self, Owner};
#[cfg(feature = "jemalloc")]
pub(crate) use small::sweep_shelves;
pub(crate) use thread::{empty_thread_caches, meter};

use crate::heap::{DefaultHeap, Heap};
use crate::owner_map::{LEAST_BLOCK_BYTES, OwnerMap};

const OWNER_BYTES: usize = size_of::<Owner>();

static OWNERS: OwnerMap = OwnerMap::new();

/// A global allocator that charges each block to the scope that its thread is in.
///
/// It only counts. It never locks, waits or panics, and never refuses because of a limit: limits
/// act at safe points.
///
/// ```
/// #[global_allocator]
/// static ALLOC: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
/// # fn main() {}
/// ```
#[derive(Debug, Default)]
pub struct TrackingAllocator<H: Heap = DefaultHeap> {
    heap: H,
}

impl TrackingAllocator {
    /// Tracks the default heap.
    pub const fn new() -> Self {
        #[cfg(feature = "jemalloc")]
        return Self::with_heap(crate::Jemalloc);
        #[cfg(not(feature = "jemalloc"))]
        return Self::with_heap(std::alloc::System);
    }
}

/// What the heap is asked for.
#[derive(Clone, Copy)]
enum Shape {
    /// The owner is in the last 4 bytes of this layout.
    Tagged(Layout),
    Mapped(Layout),
}

impl Shape {
    #[inline(always)]
    fn of(layout: Layout) -> Self {
        if layout.size() > LEAST_BLOCK_BYTES - OWNER_BYTES {
            let size = layout.size().max(LEAST_BLOCK_BYTES);
            // SAFETY: the layout's own size, or 512 bytes, which is valid as below.
            return Self::Mapped(unsafe {
                Layout::from_size_align_unchecked(size, layout.align())
            });
        }
        // SAFETY: at most 512 bytes, which fits every alignment that a layout of some bytes can have.
        Self::Tagged(unsafe {
            Layout::from_size_align_unchecked(layout.size() + OWNER_BYTES, layout.align())
        })
    }
}

/// The compiler knows what an allocator returns: the caller's bytes, and nothing around them. Where
/// a free is inlined and its allocation is not, it could otherwise take the tag for undefined.
#[inline(always)]
pub(crate) fn of_unknown_origin(mut block: *mut u8) -> *mut u8 {
    // SAFETY: it is no instruction, and leaves the pointer as it is.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) block, options(nostack, preserves_flags)) };
    block
}

/// # Safety
///
/// `block` is live, and `bytes` long.
#[inline(always)]
unsafe fn tag(block: *mut u8, bytes: usize) -> *mut Owner {
    // SAFETY: every tagged block is longer than its tag.
    unsafe { block.add(bytes - OWNER_BYTES).cast() }
}

impl<H: Heap> TrackingAllocator<H> {
    /// Tracks another heap, such as [`System`](std::alloc::System).
    pub const fn with_heap(heap: H) -> Self {
        Self { heap }
    }

    /// Each thread has one set of lists, so only one heap may fill them.
    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    fn has_lists() -> bool {
        std::any::TypeId::of::<H>() == std::any::TypeId::of::<crate::Jemalloc>()
    }

    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    fn small_class(layout: Layout) -> Option<small::Class> {
        if Self::has_lists() { small::Class::of(layout) } else { None }
    }

    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    fn filled_class(layout: Layout) -> Option<small::Class> {
        if Self::has_lists() { small::Class::filled_by(layout) } else { None }
    }

    #[inline(never)]
    unsafe fn alloc_from_heap(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::filled_class(layout).filter(|_| !zeroed) {
            return class.alloc_untagged(&OWNERS, layout.size());
        }
        thread::attach::<H>();
        let shape = Shape::of(layout);
        let (Shape::Tagged(outer) | Shape::Mapped(outer)) = shape;
        // SAFETY: `outer` is at least as large as the caller's layout, so not empty.
        let block =
            unsafe { if zeroed { self.heap.alloc_zeroed(outer) } else { self.heap.alloc(outer) } };
        if !block.is_null() {
            let bytes = self.heap.block_bytes(outer);
            match shape {
                // SAFETY: the tag lies inside the new block, after the caller's part.
                Shape::Tagged(_) => unsafe {
                    tag(block, outer.size()).write_unaligned(hook::charge(bytes))
                },
                Shape::Mapped(_) => OWNERS.charge(block, outer.size(), bytes),
            }
        }
        block
    }

    #[inline(never)]
    unsafe fn dealloc_to_heap(&self, block: *mut u8, layout: Layout) {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::filled_class(layout)
            && let Some(owner) = OWNERS.owner(block, layout.size())
        {
            // SAFETY: a list or jemalloc gave the block, and the layout fills this class.
            return unsafe { class.dealloc_untagged(block, owner) };
        }
        thread::attach::<H>();
        let shape = Shape::of(layout);
        let (Shape::Tagged(outer) | Shape::Mapped(outer)) = shape;
        let bytes = self.heap.block_bytes(outer);
        match shape {
            Shape::Tagged(_) => {
                // SAFETY: the same layout gave the same shape when the tag was written.
                let owner = unsafe { tag(block, outer.size()).read_unaligned() };
                hook::credit(owner, bytes);
            }
            Shape::Mapped(_) => OWNERS.credit(block, outer.size(), bytes),
        }
        // SAFETY: the heap gave this block for `outer`.
        unsafe { self.heap.dealloc(block, outer) }
    }

    #[inline(always)]
    unsafe fn realloc_by_copy(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: two distinct live blocks, each at least as long as the copy.
        unsafe {
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(new.size()));
                self.dealloc(block, old);
            }
            moved
        }
    }

    /// Lets the heap resize a large block, which it can often do in place.
    unsafe fn realloc_mapped(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // Read first: once the block has moved, its address can be another thread's.
        let old_owner = OWNERS.owner(block, old.size());
        // SAFETY: the heap gave this block for `old`, and `new` has the same alignment.
        let moved = unsafe { self.heap.realloc(block, old, new.size()) };
        if !moved.is_null() {
            let (old_bytes, new_bytes) = (self.heap.block_bytes(old), self.heap.block_bytes(new));
            match old_owner {
                Some(owner) => OWNERS.recharge(moved, new.size(), owner, old_bytes, new_bytes),
                None => OWNERS.charge(moved, new.size(), new_bytes),
            }
        }
        moved
    }
}

// SAFETY: every block is at least as large and as aligned as asked, and goes back to the slab or the
// heap that it came from with the same size, since all of that follows from the caller's layout
// alone. While the caller has a block, its owner lies outside the caller's bytes.
unsafe impl<H: Heap> GlobalAlloc for TrackingAllocator<H> {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::small_class(layout) {
            return class.alloc();
        }
        // SAFETY: the caller's layout is not empty.
        unsafe { self.alloc_from_heap(layout, false) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::small_class(layout) {
            let block = class.alloc();
            if !block.is_null() {
                // SAFETY: the caller's part of the new block.
                unsafe { block.write_bytes(0, layout.size()) };
            }
            return block;
        }
        // SAFETY: the caller's layout is not empty.
        unsafe { self.alloc_from_heap(layout, true) }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let block = of_unknown_origin(block);
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::small_class(layout) {
            // SAFETY: the same layout gave the same class when the block was allocated.
            return unsafe { class.dealloc(block) };
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.dealloc_to_heap(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, new_size: usize) -> *mut u8 {
        let block = of_unknown_origin(block);
        // SAFETY: `GlobalAlloc` requires the new size to make a valid layout.
        let new = unsafe { Layout::from_size_align_unchecked(new_size, old.align()) };
        #[cfg(feature = "jemalloc")]
        match (Self::small_class(old), Self::small_class(new)) {
            (None, None) => {}
            (Some(class), Some(new_class)) if class == new_class => {
                // SAFETY: the caller owns the block, which has this class.
                unsafe { class.adopt(block) };
                return block;
            }
            // SAFETY: the caller owns the block, which has this layout.
            _ => return unsafe { self.realloc_by_copy(block, old, new) },
        }
        if let (Shape::Mapped(old), Shape::Mapped(new)) = (Shape::of(old), Shape::of(new)) {
            // SAFETY: the caller owns the block, which has this shape.
            return unsafe { self.realloc_mapped(block, old, new) };
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.realloc_by_copy(block, old, new) }
    }
}
