//! AddressSanitizer sees into the caches. `scripts/asan.sh` runs this.
#![cfg(memweir_asan)]

use std::alloc::Layout;
use std::process::Command;

use memweir_alloc::Allocator;

const CHILD: &str = "MEMWEIR_READ_CACHED_CHUNK";

#[test]
fn a_read_of_a_cached_chunk_is_caught() {
    if std::env::var_os(CHILD).is_some() {
        let start = Allocator.allocate_zeroed(Layout::new::<[u8; 8192]>()).unwrap().as_ptr();
        // SAFETY: none. This is the fault that the sanitizer has to stop, in a process of its own.
        unsafe { start.read_volatile() };
        return;
    }
    let child = Command::new(std::env::current_exe().unwrap()).env(CHILD, "1").output().unwrap();
    let report = String::from_utf8_lossy(&child.stderr);
    assert!(!child.status.success() && report.contains("use-after-poison"), "{report}");
}
