//! Linux.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use memmap2::{MmapRaw, RemapOptions};

use super::{bytes_in_page, page_bytes};

/// Grows `mapping`, which may move. If that fails, it stays as it was.
///
/// # Safety
///
/// Nothing refers to its bytes across the call.
pub(crate) unsafe fn grow(mapping: &mut MmapRaw, size: usize) -> bool {
    // SAFETY: as for this function.
    unsafe { mapping.remap(size, RemapOptions::new().may_move(true)) }.is_ok()
}

/// Turns huge pages on or off for whole pages. A kernel without them refuses the hint.
pub(crate) fn advise_huge_pages(start: NonNull<u8>, size: usize, huge_pages: bool) {
    let advice: c_int = if huge_pages { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: neither advice changes any byte, whatever the range.
    unsafe { libc::madvise(start.as_ptr().cast(), size, advice) };
}

/// Tells which pages are resident. `mincore` would too, but systemd's usual filter kills for it.
pub(crate) struct PageTable {
    file: File,
    /// On the stack, they would stay resident for every thread that ever took a sample.
    entries: Vec<[u8; 8]>,
}

impl PageTable {
    pub(crate) fn open() -> Option<Self> {
        Some(Self { file: File::open("/proc/self/pagemap").ok()?, entries: vec![[0; 8]; 1024] })
    }

    /// How many bytes of `range` lie in pages that a write would have to make resident.
    pub(crate) fn absent_bytes(&mut self, range: Range<usize>) -> usize {
        // Present, and mapped only here, unlike the zero page that a read maps.
        const OWN: u64 = 1 << 63 | 1 << 56;
        let (Self { file, entries }, page_bytes, mut bytes) = (self, page_bytes(), 0);
        let pages = range.start / page_bytes..range.end.div_ceil(page_bytes);
        for first in pages.clone().step_by(entries.len()) {
            let count = entries.len().min(pages.end - first);
            if file.read_exact_at(entries[..count].as_flattened_mut(), first as u64 * 8).is_err() {
                break;
            }
            for (page, entry) in (first..).zip(&entries[..count]) {
                if u64::from_ne_bytes(*entry) & OWN != OWN {
                    bytes += bytes_in_page(&range, page, page_bytes);
                }
            }
        }
        bytes
    }
}

fn membarrier(command: c_int) -> bool {
    // SAFETY: no command takes a pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// With a second thread in the process, the first [`allow_fences`] sleeps for an RCU grace period of 5
/// to 30 ms. A program has one thread when it is loaded; a library's host may have many.
#[cfg(not(any(miri, feature = "shared-library")))]
#[unsafe(link_section = ".init_array")]
#[used]
static ALLOW_FENCES_AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        allow_fences();
    }
    at_load
};

/// Must come before [`fence_all_threads`].
pub(crate) fn allow_fences() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
}

/// Whether the kernel gives this process huge pages without advice. It does not allocate.
#[cfg(any(feature = "jemalloc", feature = "mimalloc"))]
pub(crate) fn gets_huge_pages_unasked() -> bool {
    use std::io::Read;
    let mut mode = [0; 8];
    let is_read = std::fs::File::open("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|mut file| file.read_exact(&mut mode).is_ok());
    is_read && mode == *b"[always]" && prctl(libc::PR_GET_THP_DISABLE, 0) == 0
}

/// While they are not allowed, advice has no effect either. Child processes inherit the setting.
#[cfg(any(feature = "jemalloc", feature = "mimalloc"))]
pub(crate) fn allow_huge_pages(allowed: bool) {
    prctl(libc::PR_SET_THP_DISABLE, (!allowed).into());
}

#[cfg(any(feature = "jemalloc", feature = "mimalloc"))]
fn prctl(option: c_int, value: usize) -> c_int {
    // SAFETY: the two options above take no pointer. They require the unused arguments to be zero.
    unsafe { libc::prctl(option, value, 0_usize, 0_usize, 0_usize) }
}

/// Has every running thread of the process execute a full fence. False if the kernel refuses.
pub(crate) fn fence_all_threads() -> bool {
    membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

/// Acts as a full fence towards a thread that calls [`fence_all_threads`].
#[inline(always)]
pub(crate) fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

pub(super) fn current_thread() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// For a thread of this process.
pub(super) fn is_gone(thread: u32) -> bool {
    // SAFETY: signal zero sends nothing.
    let code = unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, 0) };
    code != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
}

/// Any number can come back. A stale or failed answer only costs a little locality.
#[inline]
pub(crate) fn current_core() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sched_getcpu() as usize }
}

/// The calling thread's `errno`.
#[cfg(feature = "jemalloc")]
pub(crate) fn errno() -> *mut c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::__errno_location() }
}

/// glibc's rule: an 8-byte header, in steps of 16 from 32.
#[inline]
pub(crate) fn system_block_bytes(size: usize) -> usize {
    (size + 8).next_multiple_of(16).max(32)
}

/// Has the C library's heap return its unused pages. Only glibc has a call for that.
pub(crate) fn trim_system_heap() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// A function that threads run as they exit.
///
/// It is a pthread key's destructor. Registering a Rust thread-local's takes the loader's lock, and
/// key destructors run later, after the last thread-local has freed its memory.
pub(crate) struct ThreadExit {
    key: AtomicU64,
    destructor: extern "C" fn(*mut c_void),
}

impl ThreadExit {
    const NO_KEY: u64 = u64::MAX;

    pub(crate) const fn new(destructor: extern "C" fn(*mut c_void)) -> Self {
        Self { key: AtomicU64::new(Self::NO_KEY), destructor }
    }

    /// Has the calling thread run the function, and says whether it will. It may call `malloc`.
    pub(crate) fn register(&self) -> bool {
        // SAFETY: the key exists. Its destructor runs for any value but null.
        self.key()
            .is_some_and(|key| unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) } == 0)
    }

    /// A `OnceLock` would make the allocator wait.
    fn key(&self) -> Option<libc::pthread_key_t> {
        if self.key.load(Acquire) == Self::NO_KEY {
            let mut key = 0;
            // SAFETY: `key` is valid to write, and the destructor is a safe function.
            if unsafe { libc::pthread_key_create(&mut key, Some(self.destructor)) } != 0 {
                return None;
            }
            if self.key.compare_exchange(Self::NO_KEY, key.into(), AcqRel, Acquire).is_err() {
                // SAFETY: another thread's key won, so no thread has a value for this one.
                unsafe { libc::pthread_key_delete(key) };
            }
        }
        Some(self.key.load(Acquire) as libc::pthread_key_t)
    }
}
