//! C's allocation functions on top of the hook. [`hook_c_malloc!`](crate::hook_c_malloc) exports them.
//!
//! C's `free` is given no size, so each block starts with a header that describes it.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::heap::{BudgetedJemalloc, Jemalloc, note_in_use};
use crate::hook::{IS_IN_OTHER_HEAP, TrackingAllocator, hide_provenance};
use crate::os::{EINVAL, ENOMEM, errno, page_bytes};

static HOOK: TrackingAllocator<Jemalloc> = TrackingAllocator::with_heap(Jemalloc);

/// What `malloc` must align to, and the room that the header takes.
const MALLOC_ALIGN: usize = 16;
const _: () = assert!(size_of::<Header>() <= MALLOC_ALIGN);

#[derive(Clone, Copy)]
struct Header {
    size: usize,
    align_bits: u8,
    /// On the system's heap, Rust's hook gets its blocks from here, and charges them itself.
    is_counted: bool,
}

impl Header {
    /// The data starts one alignment into the block, with the header just before it.
    fn new(size: usize, align: usize, is_counted: bool) -> Option<Self> {
        let align = align.max(MALLOC_ALIGN);
        let layout = Layout::from_size_align(size.max(1).checked_add(align)?, align).ok()?;
        Some(Self { size: layout.size(), align_bits: align.ilog2() as u8, is_counted })
    }

    fn layout(self) -> Layout {
        // SAFETY: `new` has checked it.
        unsafe { Layout::from_size_align_unchecked(self.size, 1 << self.align_bits) }
    }

    #[inline(always)]
    fn call<R>(self, call: impl Fn(&dyn GlobalAlloc, Layout) -> R) -> R {
        if self.is_counted {
            return call(&HOOK, self.layout());
        }
        note_in_use::<Jemalloc>();
        call(&BudgetedJemalloc, self.layout())
    }
}

/// Sends C libraries' allocations through the hook, so that they are charged like Rust's.
///
/// Use it once, at the top level of a binary. It replaces `malloc`, `free` and the related functions for the
/// whole process, and needs the `jemalloc` feature. It is not for a shared library.
///
/// On macOS it does nothing, since the system's libraries would keep their own `malloc`. What C code
/// allocates there counts against the process limit, and belongs to no task.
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
        #[cfg(target_os = "linux")]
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

/// # Safety
///
/// `outer` is null, or a block of the header's layout that the caller owns.
unsafe fn into_data(outer: *mut u8, header: Header) -> *mut c_void {
    if outer.is_null() {
        return fail(ENOMEM);
    }
    // SAFETY: the block is longer than its alignment, which has room for the header.
    unsafe {
        let data = outer.add(header.layout().align());
        data.cast::<Header>().sub(1).write(header);
        data.cast()
    }
}

/// # Safety
///
/// `data` came from `into_data`, and is live.
unsafe fn from_data(data: *mut c_void) -> (*mut u8, Header) {
    let data = hide_provenance(data.cast());
    // SAFETY: `into_data` wrote the header, and stepped this far into the block.
    unsafe {
        let header = data.cast::<Header>().sub(1).read();
        (data.sub(header.layout().align()), header)
    }
}

fn allocate(size: usize, align: usize, zeroed: bool) -> *mut c_void {
    let Some(header) = Header::new(size, align, !IS_IN_OTHER_HEAP.get()) else {
        return fail(ENOMEM);
    };
    // SAFETY: the layout is not empty, and the new block is ours.
    unsafe {
        let outer =
            header.call(
                |heap, layout| if zeroed { heap.alloc_zeroed(layout) } else { heap.alloc(layout) },
            );
        into_data(outer, header)
    }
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
            let (outer, header) = from_data(data);
            header.call(|heap, layout| heap.dealloc(outer, layout));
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
        let Some(new) = Header::new(size, old.layout().align(), old.is_counted) else {
            return fail(ENOMEM);
        };
        into_data(old.call(|heap, layout| heap.realloc(outer, layout, new.size)), new)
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
    let layout = unsafe { from_data(data) }.1.layout();
    layout.size() - layout.align()
}
