//! Asking the processor for a cache line before it is needed.
//!
//! A batch knows its next keys, so it requests their buckets a block of rows at a time and has
//! many cache misses in flight where a row-at-a-time loop has one or two.

/// Like [`prefetch`], for any address, valid or not. This saves callers a branch.
pub(crate) use memweir_alloc::prefetch as prefetch_address;

/// Starts loading the cache line that holds the first byte of `value`.
///
/// Only a hint. It does nothing on processors other than x86-64 and aarch64.
#[inline(always)]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_address(std::ptr::from_ref(value).cast());
}
