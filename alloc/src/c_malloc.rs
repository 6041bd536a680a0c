//! C's allocation functions on top of the hook. [`hook_c_malloc!`](crate::hook_c_malloc) exports them.
//!
//! C's `free` is given no size, so each block starts with a header that holds its layout.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::heap::Jemalloc;
use crate::hook::{IS_IN_OTHER_HEAP, TrackingAllocator, hide_provenance};
use crate::os::{EINVAL, ENOMEM, errno, page_bytes};

static HOOK: TrackingAllocator<Jemalloc> = TrackingAllocator::with_heap(Jemalloc);

/// What `malloc` must align to, and the room that the header takes.
const MALLOC_ALIGN: usize = 16;
const _: () = assert!(size_of::<Layout>() <= MALLOC_ALIGN);

/// Sends C libraries' allocations through the hook, so that they are charged like Rust's.
///
/// Use it once, at the top level of a binary. It replaces `malloc`, `free` and the related functions for the
/// whole process, and needs the `jemalloc` feature.
///
/// ```
/// #[global_allocator]
/// static ALLOC: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
/// memweir_alloc::hook_c_malloc!();
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! hook_c_malloc {
    () => {
        const _: () = {
            use ::core::ffi::{c_int, c_void};
            $crate::hook_c_malloc! { @export
                malloc(size: usize) -> *mut c_void;
                calloc(count: usize, size: usize) -> *mut c_void;
                realloc(block: *mut c_void, size: usize) -> *mut c_void;
                free(block: *mut c_void) -> ();
                aligned_alloc(align: usize, size: usize) -> *mut c_void;
                memalign(align: usize, size: usize) -> *mut c_void;
                posix_memalign(out: *mut *mut c_void, align: usize, size: usize) -> c_int;
                valloc(size: usize) -> *mut c_void;
                pvalloc(size: usize) -> *mut c_void;
                malloc_usable_size(block: *mut c_void) -> usize;
            }
        };
    };
    (@export $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::unused_unit)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the C function of this name has the same contract.
            unsafe { $crate::c_malloc::$name($($argument),*) }
        }
    )*};
}

fn fail(code: c_int) -> *mut c_void {
    // SAFETY: this thread's own variable.
    unsafe { errno().write(code) };
    null_mut()
}

/// The data starts one alignment into the block, with the header just before it.
fn outer_layout(size: usize, align: usize) -> Option<Layout> {
    let align = align.max(MALLOC_ALIGN);
    Layout::from_size_align(size.max(1).checked_add(align)?, align).ok()
}

/// # Safety
///
/// `outer` is null, or a block of this layout that the caller owns.
unsafe fn into_data(outer: *mut u8, layout: Layout) -> *mut c_void {
    if outer.is_null() {
        return fail(ENOMEM);
    }
    // SAFETY: the block is longer than its alignment, which has room for the header.
    unsafe {
        let data = outer.add(layout.align());
        data.cast::<Layout>().sub(1).write(layout);
        data.cast()
    }
}

/// # Safety
///
/// `data` came from `into_data`, and is live.
unsafe fn from_data(data: *mut c_void) -> (*mut u8, Layout) {
    let data = hide_provenance(data.cast());
    // SAFETY: `into_data` wrote the header, and stepped this far into the block.
    unsafe {
        let layout = data.cast::<Layout>().sub(1).read();
        (data.sub(layout.align()), layout)
    }
}

/// On the system's heap, Rust's hook gets its blocks from here, and charges them itself.
#[inline(always)]
fn counted_once<R>(allocate: impl FnOnce() -> R) -> R {
    if IS_IN_OTHER_HEAP.get() { memweir_tracker::hook::uncounted(allocate) } else { allocate() }
}

fn allocate(size: usize, align: usize, zeroed: bool) -> *mut c_void {
    let Some(layout) = outer_layout(size, align) else { return fail(ENOMEM) };
    // SAFETY: the layout is not empty, and the new block is ours.
    counted_once(|| unsafe {
        into_data(if zeroed { HOOK.alloc_zeroed(layout) } else { HOOK.alloc(layout) }, layout)
    })
}

pub fn malloc(size: usize) -> *mut c_void {
    allocate(size, MALLOC_ALIGN, false)
}

pub fn calloc(count: usize, size: usize) -> *mut c_void {
    allocate(count.saturating_mul(size), MALLOC_ALIGN, true)
}

pub fn aligned_alloc(align: usize, size: usize) -> *mut c_void {
    if align.is_power_of_two() { allocate(size, align, false) } else { fail(EINVAL) }
}

/// glibc rounds an alignment that is no power of two up to one.
pub fn memalign(align: usize, size: usize) -> *mut c_void {
    aligned_alloc(align.checked_next_power_of_two().unwrap_or(0), size)
}

pub fn valloc(size: usize) -> *mut c_void {
    allocate(size, page_bytes(), false)
}

pub fn pvalloc(size: usize) -> *mut c_void {
    valloc(size.checked_next_multiple_of(page_bytes()).unwrap_or(usize::MAX))
}

/// # Safety
///
/// `out` is valid to write.
pub unsafe fn posix_memalign(out: *mut *mut c_void, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return EINVAL;
    }
    let data = allocate(size, align, false);
    if data.is_null() {
        return ENOMEM;
    }
    // SAFETY: as for this function.
    unsafe { out.write(data) };
    0
}

/// # Safety
///
/// `data` is null, or a live block from this module, which the caller gives up.
pub unsafe fn free(data: *mut c_void) {
    if !data.is_null() {
        // SAFETY: as for this function. `free` must leave errno as it found it.
        unsafe {
            let saved = errno().read();
            let (outer, layout) = from_data(data);
            HOOK.dealloc(outer, layout);
            errno().write(saved);
        }
    }
}

/// # Safety
///
/// As for [`free`]. If null is returned for a size that is not zero, the block is still live.
pub unsafe fn realloc(data: *mut c_void, size: usize) -> *mut c_void {
    if data.is_null() {
        return malloc(size);
    }
    // SAFETY: as for this function. The alignment stays, and with it the data's place in the block.
    unsafe {
        if size == 0 {
            free(data);
            return null_mut();
        }
        let (outer, old) = from_data(data);
        let Some(new) = outer_layout(size, old.align()) else { return fail(ENOMEM) };
        into_data(counted_once(|| HOOK.realloc(outer, old, new.size())), new)
    }
}

/// # Safety
///
/// `data` is null, or a live block from this module.
pub unsafe fn malloc_usable_size(data: *mut c_void) -> usize {
    if data.is_null() {
        return 0;
    }
    // SAFETY: as for this function.
    let (_, layout) = unsafe { from_data(data) };
    layout.size() - layout.align()
}
