//! Keeps transparent huge pages out of a small process, on kernels that give them to every mapping.
//!
//! jemalloc's `thp:never` leaves out its metadata, which would then take 8 MiB from the start and 2 MiB
//! more for each arena. No purge gives that back, and only the switch for the whole process prevents it.
//! mimalloc has no such option, and would grow in steps of 2 MiB.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memweir_tracker::SystemMemory;

use crate::os;

/// From this limit up, huge pages for large tables are worth more than the metadata costs.
const LEAST_LIMIT_BYTES: usize = 1 << 30;

/// Whether this module turned them off. A choice that the host or its parent made is left alone.
static TURNED_OFF: AtomicBool = AtomicBool::new(false);

/// It must run before anything writes to a static, which may lie in a huge page. The standard
/// library's constructors do so at priority 99, and at 90 on aarch64.
#[unsafe(link_section = ".init_array.00050")]
#[used]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    // Reading the container's size allocates, so they must be off already.
    set_process_limit(0);
    if TURNED_OFF.load(Relaxed) {
        set_process_limit(SystemMemory::read().map_or(usize::MAX, |system| system.total_bytes));
    }
}

pub(crate) fn set_process_limit(limit_bytes: usize) {
    if limit_bytes >= LEAST_LIMIT_BYTES {
        if TURNED_OFF.swap(false, Relaxed) {
            os::allow_huge_pages(true);
        }
    } else if os::gets_huge_pages_unasked() {
        os::allow_huge_pages(false);
        TURNED_OFF.store(true, Relaxed);
    }
}

// The sanitizer's own constructors come first.
#[cfg(all(test, not(any(miri, memweir_asan))))]
mod tests {
    #[test]
    fn no_constructor_runs_earlier() {
        unsafe extern "C" {
            /// The linker's name for the first of the program's constructors.
            static __init_array_start: extern "C" fn();
        }
        // The optimiser takes it that two statics never share an address.
        assert_eq!(std::hint::black_box(&raw const __init_array_start), &raw const super::AT_LOAD);
    }
}
