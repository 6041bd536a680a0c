//! Blocks of up to 64 KiB that have no tag. They share the free lists, and their caller counts them.

use std::alloc::GlobalAlloc;

use crate::heap::{BudgetedJemalloc, tcache_budget};
use crate::size_class::{Class, UNTAGGED_ALIGN};
use crate::thread_cache::Entered;

impl Class {
    /// A block from the thread's list, which is no longer counted as cached.
    #[inline(always)]
    pub(crate) fn take_listed(self) -> Option<*mut u8> {
        let cache = Entered::try_new()?;
        let block = cache.small.lists.of(self).pop()?;
        cache.counters().remove_cached(self.bytes());
        Some(block)
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which jemalloc gave for this class's size.
    #[inline(always)]
    pub(crate) unsafe fn list_or_free(self, block: *mut u8) {
        // The lists of large blocks hold as much as a cache of jemalloc's, so they follow its budget.
        let may_list = (tcache_budget::may_cache_frees() || !self.is_large())
            && block.addr().is_multiple_of(UNTAGGED_ALIGN);
        let cache = Entered::try_new().or_else(Entered::try_reopening);
        // SAFETY: as for this function.
        unsafe {
            match cache.filter(|cache| may_list && !cache.small.lists.of(self).is_full()) {
                Some(cache) => {
                    cache.small.lists.of(self).push(block);
                    cache.counters().add_cached(self.bytes());
                }
                None => BudgetedJemalloc.dealloc(block, self.layout()),
            }
        }
    }
}
