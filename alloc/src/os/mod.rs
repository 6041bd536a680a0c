//! All calls to the kernel and the C library. `linux` and `macos` define what differs.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(feature = "shared-library")]
mod shared_library;

use std::ops::Range;
use std::ptr::NonNull;

#[cfg(feature = "jemalloc")]
pub(crate) use libc::{EINVAL, ENOMEM};
#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(target_os = "macos")]
pub(crate) use macos::*;
use memmap2::{MmapMut, MmapRaw};

/// A zeroed anonymous mapping.
#[cold]
pub(crate) fn map(size: usize, huge_pages: bool) -> Option<MmapRaw> {
    let mapping = MmapRaw::from(MmapMut::map_anon(size).ok()?);
    // The hint covers the whole mapping, because `mremap` cannot move one that is split.
    advise_huge_pages(NonNull::new(mapping.as_mut_ptr())?, size, huge_pages);
    Some(mapping)
}

/// Lets the kernel take the pages of `mapping`. It stays usable.
///
/// # Safety
///
/// Nothing depends on its bytes.
#[cfg(feature = "jemalloc")]
pub(crate) unsafe fn discard(mapping: &MmapRaw) {
    // SAFETY: as for this function.
    _ = unsafe { mapping.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
}

/// The calling thread: its process's id in the high half, and its own in the low.
pub(crate) fn thread_id() -> u64 {
    u64::from(std::process::id()) << 32 | u64::from(current_thread())
}

pub(crate) fn is_of_this_process(thread_id: u64) -> bool {
    thread_id >> 32 == u64::from(std::process::id())
}

/// False for a thread of the parent of a `fork`, since it may be the one that forked.
pub(crate) fn has_ended(thread_id: u64) -> bool {
    is_of_this_process(thread_id) && is_gone(thread_id as u32)
}

/// How much of `range` lies in the page with this number, which it overlaps.
fn bytes_in_page(range: &Range<usize>, page: usize, page_bytes: usize) -> usize {
    range.end.min((page + 1) * page_bytes) - range.start.max(page * page_bytes)
}

pub(crate) fn page_bytes() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
