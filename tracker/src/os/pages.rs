//! Tables in anonymous mappings, whose idle pages can go back to the kernel while they stay readable.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};

use memmap2::{MmapMut, MmapRaw};

use super::{page_bytes, system};

/// # Safety
///
/// The type consists of atomics alone, for each of which zero bytes are a valid value. It is aligned
/// to at most a page.
pub(crate) unsafe trait AllAtomic: Sync {}

// SAFETY: zero is a number.
unsafe impl AllAtomic for std::sync::atomic::AtomicU64 {}

/// Zeroed items that are never unmapped. Only the pages that are written become resident.
pub(crate) struct Pages<T: 'static>(&'static [T]);

impl<T: AllAtomic> Pages<T> {
    pub(crate) fn new(len: usize) -> Self {
        let Ok(mapping) = MmapMut::map_anon(len.saturating_mul(size_of::<T>())) else {
            handle_alloc_error(Layout::array::<T>(len).unwrap_or(Layout::new::<T>()))
        };
        let mapping = std::mem::ManuallyDrop::new(MmapRaw::from(mapping));
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::NoHugePage);
        // SAFETY: the mapping is zeroed, aligned to a page, this long, and never unmapped.
        Self(unsafe { std::slice::from_raw_parts(mapping.as_mut_ptr().cast(), len) })
    }

    #[inline]
    pub(crate) fn items(&self) -> &'static [T] {
        self.0
    }

    /// Gives back the whole pages within `range`. Their items become zero.
    pub(crate) fn discard(&self, range: std::ops::Range<usize>) {
        let page_bytes = page_bytes();
        let items = self.0[range].as_ptr_range();
        let start = items.start.map_addr(|start| start.next_multiple_of(page_bytes));
        let len = (items.end.addr() / page_bytes * page_bytes).saturating_sub(start.addr());
        if len > 0 {
            // SAFETY: the pages are of this private mapping. To a reader it is a store to each atomic.
            unsafe { system::discard(start.cast_mut().cast(), len) };
        }
    }
}
