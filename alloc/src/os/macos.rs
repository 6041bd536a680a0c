//! macOS. Each item has the contract of the same name in `linux.rs`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{NonNull, null_mut, without_provenance};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use memmap2::MmapRaw;

use super::{bytes_in_page, map, page_bytes};

/// A mapping that grows has this much resident twice. It is a multiple of any page size.
const COPY_STEP_BYTES: usize = 1 << 20;

/// There is no `mremap`, so it copies, and gives each part of the old mapping back as it goes.
///
/// # Safety
///
/// Nothing refers to its bytes across the call.
pub(crate) unsafe fn grow(mapping: &mut MmapRaw, size: usize) -> bool {
    let Some(grown) = map(size, true) else { return false };
    let kept_bytes = mapping.len().min(size);
    for offset in (0..kept_bytes).step_by(COPY_STEP_BYTES) {
        let len = COPY_STEP_BYTES.min(kept_bytes - offset);
        // SAFETY: the part lies within both mappings, and the old one's is not read again. It is
        // replaced and not unmapped, so that its addresses stay ours until `mapping` is dropped.
        unsafe {
            let part = mapping.as_mut_ptr().add(offset);
            part.copy_to_nonoverlapping(grown.as_mut_ptr().add(offset), len);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            libc::mmap(part.cast(), len, libc::PROT_NONE, flags, -1, 0);
        }
    }
    *mapping = grown;
    true
}

/// There are no transparent huge pages.
pub(crate) fn advise_huge_pages(_start: NonNull<u8>, _size: usize, _huge_pages: bool) {}

/// Tells which pages count towards the process's footprint.
pub(crate) struct PageTable;

impl PageTable {
    pub(crate) fn open() -> Option<Self> {
        Some(Self)
    }

    pub(crate) fn absent_bytes(&mut self, range: Range<usize>) -> usize {
        // A compressed page counts too. `libc` lacks that flag of <sys/mman.h>.
        const MINCORE_PAGED_OUT: c_int = 0x20;
        let (page_bytes, mut states, mut bytes) = (page_bytes(), [0; 1024], 0);
        let pages = range.start / page_bytes..range.end.div_ceil(page_bytes);
        for first in pages.clone().step_by(states.len()) {
            let count = states.len().min(pages.end - first);
            let start = without_provenance(first * page_bytes);
            // SAFETY: it reads none of the pages, and `states` has a byte for each.
            if unsafe { libc::mincore(start, count * page_bytes, states.as_mut_ptr()) } != 0 {
                break;
            }
            for (page, &state) in (first..).zip(&states[..count]) {
                if c_int::from(state) & (libc::MINCORE_INCORE | MINCORE_PAGED_OUT) == 0 {
                    bytes += bytes_in_page(&range, page, page_bytes);
                }
            }
        }
        bytes
    }
}

pub(crate) fn allow_fences() -> bool {
    true
}

/// There is no `membarrier`, so both sides pay for a full fence.
pub(crate) fn fence_all_threads() -> bool {
    fence(SeqCst);
    true
}

#[inline(always)]
pub(crate) fn light_fence() {
    fence(SeqCst);
}

/// The name of the thread's Mach port.
pub(super) fn current_thread() -> u32 {
    // SAFETY: the calling thread is alive.
    unsafe { libc::pthread_mach_thread_np(libc::pthread_self()) }
}

/// A name that is used again only makes an ended thread seem alive.
pub(super) fn is_gone(thread: u32) -> bool {
    // SAFETY: it looks the name up in the list of threads, and any name will do.
    unsafe { libc::pthread_from_mach_thread_np(thread) == 0 }
}

#[inline]
pub(crate) fn current_core() -> usize {
    let mut core = 0;
    // SAFETY: `core` is valid to write.
    unsafe { libc::pthread_cpu_number_np(&mut core) };
    core
}

#[cfg(feature = "jemalloc")]
pub(crate) fn errno() -> *mut c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::__error() }
}

#[inline]
pub(crate) fn system_block_bytes(size: usize) -> usize {
    // SAFETY: it only computes.
    unsafe { libc::malloc_good_size(size) }
}

pub(crate) fn trim_system_heap() {
    unsafe extern "C" {
        fn malloc_zone_pressure_relief(zone: *mut c_void, goal_bytes: usize) -> usize;
    }
    // SAFETY: null and zero ask every zone for all that it can give.
    unsafe { malloc_zone_pressure_relief(null_mut(), 0) };
}

/// A function that threads run as they exit. A process has one.
///
/// It is a Rust thread-local's destructor. A pthread key's could come too late: the loader frees
/// thread-locals through an older key, and they would then read as new.
#[derive(Clone, Copy)]
pub(crate) struct ThreadExit(extern "C" fn(*mut c_void));

struct Registered(Cell<Option<ThreadExit>>);

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(ThreadExit(destructor)) = self.0.get() {
            destructor(null_mut());
        }
    }
}

impl ThreadExit {
    pub(crate) const fn new(destructor: extern "C" fn(*mut c_void)) -> Self {
        Self(destructor)
    }

    /// `std` keeps its list of destructors on the system's heap, so this does not call the hook.
    pub(crate) fn register(&self) -> bool {
        thread_local!(static REGISTERED: Registered = const { Registered(Cell::new(None)) });
        REGISTERED.try_with(|registered| registered.0.set(Some(*self))).is_ok()
    }
}
