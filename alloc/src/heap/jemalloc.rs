//! jemalloc as a [`Heap`].

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_int;

use tikv_jemalloc_ctl::{epoch, raw};
use tikv_jemalloc_sys as ffi;

use super::{Heap, tcache_budget, trigger};

/// The jemalloc that memweir bundles, with no tracking of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Jemalloc;

/// Where huge pages are always on, each arena would grow in steps of 2 MiB that no purge gives back.
/// Large chunks ask for huge pages themselves.
///
/// A block over the threshold goes back to the kernel when it is freed. At the default of 8 MiB, a
/// decoder's buffers would be faulted in anew for each batch.
///
/// This name leaves `malloc_conf` and its other options to the host.
#[cfg(target_os = "linux")]
#[unsafe(export_name = "_rjem_malloc_conf_2_conf_harder")]
#[used]
static CONFIGURATION: &[u8; 38] = b"thp:never,oversize_threshold:67108864\0";

/// jemalloc as the hook calls it: through its thread cache only on threads that the budget allows one.
pub(crate) struct BudgetedJemalloc;

/// On 64-bit targets every block is aligned to 16, or to its size if that is smaller. Without
/// flags jemalloc takes its fast path.
#[inline(always)]
fn flags(align: usize, size: usize) -> c_int {
    if align <= 16 && align <= size { 0 } else { ffi::MALLOCX_ALIGN(align) }
}

#[inline(always)]
fn cache_flag(may_cache: bool) -> c_int {
    if may_cache { 0 } else { ffi::MALLOCX_TCACHE_NONE }
}

macro_rules! impl_global_alloc {
    ($heap:ty, $may_cache_allocations:expr, $may_cache_frees:expr) => {
        // SAFETY: each call goes to the matching jemalloc function, with flags that secure the alignment.
        // `GlobalAlloc`'s callers never pass a size of zero, which jemalloc leaves undefined.
        unsafe impl GlobalAlloc for $heap {
            #[inline(always)]
            unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
                // SAFETY: see above.
                unsafe {
                    match flags(layout.align(), layout.size()) | cache_flag($may_cache_allocations)
                    {
                        0 => ffi::malloc(layout.size()).cast(),
                        flags => ffi::mallocx(layout.size(), flags).cast(),
                    }
                }
            }

            #[inline]
            unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
                let flags = flags(layout.align(), layout.size())
                    | cache_flag($may_cache_allocations)
                    | ffi::MALLOCX_ZERO;
                // SAFETY: see above.
                unsafe { ffi::mallocx(layout.size(), flags).cast() }
            }

            #[inline(always)]
            unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
                let flags = flags(layout.align(), layout.size()) | cache_flag($may_cache_frees);
                // SAFETY: the block came from jemalloc, with this size and alignment.
                unsafe { ffi::sdallocx(block.cast(), layout.size(), flags) }
            }

            #[inline]
            unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
                let flags = flags(layout.align(), new_size) | cache_flag($may_cache_allocations);
                // SAFETY: the block came from jemalloc.
                unsafe { ffi::rallocx(block.cast(), new_size, flags).cast() }
            }
        }
    };
}

impl_global_alloc!(Jemalloc, true, true);
impl_global_alloc!(
    BudgetedJemalloc,
    tcache_budget::may_cache_allocations(),
    tcache_budget::may_cache_frees()
);

impl Heap for Jemalloc {
    #[inline]
    fn block_bytes(&self, layout: Layout) -> usize {
        let size = layout.size().max(1);
        // SAFETY: the size is not zero. It only computes.
        unsafe { ffi::nallocx(size, flags(layout.align(), size)) }
    }

    fn purge() {
        tcache_budget::flush();
        // 4096 is `MALLCTL_ARENAS_ALL`.
        trigger(c"arena.4096.purge");
    }

    /// jemalloc only decays when it is called, so an idle process would keep its pages for ever.
    fn decay() {
        trigger(c"arena.4096.decay");
    }

    fn unused_bytes() -> Option<usize> {
        // Statistics are stale until the epoch advances.
        epoch::advance().ok()?;
        // SAFETY: both controls give a `size_t`.
        let [pages, page_bytes] = [c"stats.arenas.4096.pdirty", c"arenas.page"]
            .map(|name| unsafe { raw::read::<usize>(name.to_bytes_with_nul()) }.ok());
        Some(pages? * page_bytes?)
    }
}
