//! Asking the processor for a cache line before it is needed.
//!
//! A batch knows its next keys, so it requests their buckets a fixed number of rows ahead and has
//! many cache misses in flight where a row-at-a-time loop has one or two.

/// How many rows ahead a batch prefetches: enough rows' work to cover one trip to memory.
pub(crate) const ROWS_AHEAD: usize = 16;

/// Starts loading the cache line that holds the first byte of `value`.
///
/// Only a hint. It does nothing on processors other than x86-64 and aarch64.
#[inline(always)]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_address(std::ptr::from_ref(value).cast());
}

/// Like [`prefetch`], for any address, valid or not. This saves callers a branch.
#[inline(always)]
pub(crate) fn prefetch_address(address: *const u8) {
    std::cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }
        all(target_arch = "aarch64", not(miri)) => {
            // SAFETY: PRFM changes no register or memory, and never faults.
            unsafe {
                std::arch::asm!(
                    "prfm pldl1keep, [{}]",
                    in(reg) address,
                    options(nostack, readonly, preserves_flags),
                );
            }
        }
        _ => {
            let _ = address;
        }
    }
}
