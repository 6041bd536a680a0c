//! The global allocator: every block carries its owner, so a free can credit it from anywhere.
//!
//! A block's layout decides where the owner is kept:
//!
//! | Block | Owner | Served by |
//! |---|---|---|
//! | on jemalloc, under 4 KiB, if a size class has room | its last 4 bytes | the thread cache, then slabs or the heap |
//! | otherwise under 509 bytes | 4 bytes after its data | the heap |
//! | otherwise on jemalloc, up to 64 KiB | the owner map | the thread cache unless zeroed, then the heap |
//! | otherwise | the owner map | the heap |
//!
//! The first row is for an alignment that is above neither 16 nor the block's size, and the third for
//! one of at most 128.

mod resize;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::hint::black_box;

use memweir_tracker::hook::{self, Owner};

use crate::heap::{DefaultHeap, Heap, note_in_use};
use crate::owner_map::{LEAST_BLOCK_BYTES, OWNER_BYTES, OwnerMap};
#[cfg(feature = "jemalloc")]
use crate::{heap::is_jemalloc, size_class::Class};
use crate::{thread_cache, untouched};

static OWNERS: OwnerMap = OwnerMap::new();

thread_local! {
    /// Set while the hook calls a heap other than jemalloc, which may call a hooked `malloc` in turn.
    pub(crate) static IS_IN_OTHER_HEAP: Cell<bool> = const { Cell::new(false) };
}

/// A panic cannot leave a function with the C ABI.
#[inline(always)]
#[allow(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn abort_on_panic<R>(work: impl FnOnce() -> R) -> R {
    work()
}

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
        Self::with_heap(DefaultHeap {})
    }
}

/// Where the owner of a block from the heap is kept, with the layout that the heap is asked for.
#[derive(Clone, Copy)]
enum OwnerIn {
    /// The last 4 bytes of this layout.
    Tag(Layout),
    Map(Layout),
}

impl OwnerIn {
    #[inline(always)]
    fn of(layout: Layout) -> Self {
        if layout.size() > LEAST_BLOCK_BYTES - OWNER_BYTES {
            let size = layout.size().max(LEAST_BLOCK_BYTES);
            // SAFETY: the layout's own size, or 512 bytes, which is valid as below.
            return Self::Map(unsafe { Layout::from_size_align_unchecked(size, layout.align()) });
        }
        // SAFETY: at most 512 bytes, which fits every alignment that a layout of some bytes can have.
        Self::Tag(unsafe {
            Layout::from_size_align_unchecked(layout.size() + OWNER_BYTES, layout.align())
        })
    }
}

/// Makes `block` opaque to the optimiser, which assumes that an allocation holds the caller's bytes
/// alone. Where a free is inlined and its allocation is not, it would treat the tag as undefined.
#[inline(always)]
pub(crate) fn hide_provenance(mut block: *mut u8) -> *mut u8 {
    // SAFETY: the assembly is empty, and leaves the pointer as it is.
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

    /// Calls the heap. Unwinding out of an allocator is undefined, so a panic there aborts.
    #[inline(always)]
    fn call<R>(&self, call: impl FnOnce(&dyn GlobalAlloc) -> R) -> R {
        #[cfg(feature = "jemalloc")]
        if is_jemalloc::<H>() {
            return call(&crate::heap::BudgetedJemalloc);
        }
        IS_IN_OTHER_HEAP.with(|is_inside| {
            let was_inside = is_inside.replace(true);
            // The optimiser assumes that `malloc` reads no variable, and would drop both stores.
            black_box(is_inside);
            let result = abort_on_panic(|| call(&self.heap));
            black_box(is_inside).set(was_inside);
            result
        })
    }

    #[inline(always)]
    fn block_bytes(&self, layout: Layout) -> usize {
        abort_on_panic(|| self.heap.block_bytes(layout))
    }

    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    fn tagged_class(layout: Layout) -> Option<Class> {
        if is_jemalloc::<H>() { Class::tagged(layout) } else { None }
    }

    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    fn untagged_class(layout: Layout) -> Option<Class> {
        if is_jemalloc::<H>() { Class::untagged(layout) } else { None }
    }

    /// For a layout that has no tagged class.
    #[inline(never)]
    unsafe fn alloc_untagged(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::untagged_class(layout) {
            let Some(block) = (!zeroed).then(|| class.take_listed()).flatten() else {
                // SAFETY: a class is small and not empty, and the alignment is a layout's.
                return unsafe {
                    let whole = Layout::from_size_align_unchecked(class.bytes(), layout.align());
                    self.alloc_from_heap(whole, zeroed)
                };
            };
            OWNERS.charge(block, class.bytes(), class.bytes());
            untouched::insert(block, class.bytes());
            return block;
        }
        // SAFETY: the caller's layout is not empty.
        unsafe { self.alloc_from_heap(layout, zeroed) }
    }

    #[inline(never)]
    unsafe fn dealloc_untagged(&self, block: *mut u8, layout: Layout) {
        thread_cache::attach::<H>();
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::untagged_class(layout) {
            OWNERS.credit(block, class.bytes(), class.bytes());
            untouched::remove(block, class.bytes());
            // SAFETY: the same layout gave the same class when the block was allocated.
            return unsafe { class.list_or_free(block) };
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.dealloc_to_heap(block, layout) }
    }

    #[inline(never)]
    unsafe fn alloc_from_heap(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        note_in_use::<H>();
        thread_cache::attach::<H>();
        let place = OwnerIn::of(layout);
        let (OwnerIn::Tag(outer) | OwnerIn::Map(outer)) = place;
        // SAFETY: `outer` is at least as large as the caller's layout, so not empty.
        let block = self.call(|heap| unsafe {
            if zeroed { heap.alloc_zeroed(outer) } else { heap.alloc(outer) }
        });
        if !block.is_null() {
            let bytes = self.block_bytes(outer);
            match place {
                // SAFETY: the tag lies inside the new block, after the caller's part.
                OwnerIn::Tag(_) => unsafe {
                    tag(block, outer.size()).write_unaligned(hook::charge(bytes))
                },
                OwnerIn::Map(_) => OWNERS.charge(block, outer.size(), bytes),
            }
            untouched::insert(block, outer.size());
        }
        block
    }

    #[inline(never)]
    unsafe fn dealloc_to_heap(&self, block: *mut u8, layout: Layout) {
        let place = OwnerIn::of(layout);
        let (OwnerIn::Tag(outer) | OwnerIn::Map(outer)) = place;
        let bytes = self.block_bytes(outer);
        let owner = match place {
            // SAFETY: the same layout gave the same place when the tag was written.
            OwnerIn::Tag(_) => Some(unsafe { tag(block, outer.size()).read_unaligned() }),
            OwnerIn::Map(_) => OWNERS.owner(block, outer.size()),
        };
        untouched::remove(block, outer.size());
        // SAFETY: the heap gave this block for `outer`.
        self.call(|heap| unsafe { heap.dealloc(block, outer) });
        // Last, or a sample could take a large block that no purge can reach yet for overhead.
        if let Some(owner) = owner {
            hook::credit(owner, bytes);
        }
    }
}

// SAFETY: every block is at least as large and as aligned as asked, and goes back to the slab or the
// heap that it came from with the same size, since all of that follows from the caller's layout
// alone. While the caller has a block, its owner lies outside the caller's bytes.
unsafe impl<H: Heap> GlobalAlloc for TrackingAllocator<H> {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::tagged_class(layout) {
            return class.alloc();
        }
        // SAFETY: the caller's layout is not empty.
        unsafe { self.alloc_untagged(layout, false) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::tagged_class(layout) {
            let block = class.alloc();
            if !block.is_null() {
                // SAFETY: the caller's part of the new block.
                unsafe { block.write_bytes(0, layout.size()) };
            }
            return block;
        }
        // SAFETY: the caller's layout is not empty.
        unsafe { self.alloc_untagged(layout, true) }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let block = hide_provenance(block);
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::tagged_class(layout) {
            // SAFETY: the same layout gave the same class when the block was allocated.
            return unsafe { class.dealloc(block) };
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.dealloc_untagged(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, new_size: usize) -> *mut u8 {
        let block = hide_provenance(block);
        // SAFETY: `GlobalAlloc` requires the new size to make a valid layout.
        let new = unsafe { Layout::from_size_align_unchecked(new_size, old.align()) };
        #[cfg(feature = "jemalloc")]
        if let Some(class) = Self::tagged_class(old) {
            // SAFETY: the caller owns the block, which has this class.
            unsafe {
                if Self::tagged_class(new) != Some(class) {
                    return self.realloc_by_copy(block, old, new);
                }
                class.move_to_current_scope(block);
            }
            return block;
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.realloc_untagged(block, old, new) }
    }
}
