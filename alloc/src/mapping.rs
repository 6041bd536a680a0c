//! Anonymous mappings, which grow without a copy.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};

fn checked(start: *mut c_void) -> Option<NonNull<u8>> {
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

/// Its bytes are zero. `huge_pages` is `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE`.
#[cold]
pub(crate) fn map(size: usize, huge_pages: c_int) -> Option<NonNull<u8>> {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, at an address of the kernel's choosing.
    let start = checked(unsafe { libc::mmap(null_mut(), size, access, flags, -1, 0) })?;
    // SAFETY: only a hint, which a kernel without huge pages refuses. It covers the whole mapping,
    // because `mremap` cannot move one that is split.
    unsafe { libc::madvise(start.as_ptr().cast(), size, huge_pages) };
    Some(start)
}

/// On failure the mapping stays as it was.
///
/// # Safety
///
/// The caller owns this mapping, and nothing refers to its bytes across the call.
pub(crate) unsafe fn remap(
    start: NonNull<u8>,
    size: usize,
    new_size: usize,
) -> Option<NonNull<u8>> {
    // SAFETY: as for this function.
    checked(unsafe { libc::mremap(start.as_ptr().cast(), size, new_size, libc::MREMAP_MAYMOVE) })
}

/// # Safety
///
/// The caller gives up this mapping.
pub(crate) unsafe fn unmap(start: NonNull<u8>, size: usize) {
    // SAFETY: as for this function.
    unsafe { libc::munmap(start.as_ptr().cast(), size) };
}
