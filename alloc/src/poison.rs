//! Tells AddressSanitizer about memory that is allocated but must not be touched.
//!
//! Both functions do nothing unless the build has `--cfg memweir_asan`.

/// The sanitizer has one mark for each so many bytes, and changes it without a lock.
#[cfg(feature = "jemalloc")]
pub(crate) const GRANULE_BYTES: usize = 8;

#[cfg(memweir_asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
}

/// Makes any access to the range an error.
///
/// # Safety
///
/// The caller owns the range, and unpoisons it before it is used again or freed.
#[inline(always)]
#[cfg_attr(not(memweir_asan), allow(unused_variables))]
pub unsafe fn poison(start: *const u8, len: usize) {
    #[cfg(memweir_asan)]
    // SAFETY: only the shadow of a range that the caller owns is written.
    unsafe {
        __asan_poison_memory_region(start, len);
    }
}

/// Allows access to the range again.
///
/// # Safety
///
/// The caller owns the range.
#[inline(always)]
#[cfg_attr(not(memweir_asan), allow(unused_variables))]
pub unsafe fn unpoison(start: *const u8, len: usize) {
    #[cfg(memweir_asan)]
    // SAFETY: only the shadow of a range that the caller owns is written.
    unsafe {
        __asan_unpoison_memory_region(start, len);
    }
}
