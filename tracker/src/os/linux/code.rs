//! Takes the program's own code out of resident memory. The page cache keeps it.
#![allow(unsafe_code)]

use std::fs;

use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};

/// Unmaps the pages that are as the program's file has them. Each comes back when it is touched.
pub(super) fn unload() {
    let text = fs::read("/proc/self/smaps").unwrap_or_default();
    let Ok(maps) = MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes()) else { return };
    let here = (unload as fn()) as usize as u64;
    let Some(own) = maps.iter().find(|map| (map.address.0..map.address.1).contains(&here)) else {
        return;
    };
    // Only the file that this code is in is sure to stay mapped. Its segments are adjacent.
    let is_ours = |map: &MemoryMap| own.inode != 0 && (map.dev, map.inode) == (own.dev, own.inode);
    let is_next = |one: &MemoryMap, next: &MemoryMap| {
        is_ours(one) && is_ours(next) && one.address.1 == next.address.0
    };
    let segments = maps.0.chunk_by(is_next).filter(|maps| maps.contains(own)).flatten();
    // Relocations and breakpoints are private copies, which would be lost.
    let is_unchanged = |map: &&MemoryMap| {
        let copied = ["Anonymous", "Swap"].map(|name| map.extension.map.get(name));
        is_ours(map) && !map.perms.contains(MMPermissions::WRITE) && copied == [Some(&0); 2]
    };
    for MemoryMap { address: (start, end), .. } in segments.filter(is_unchanged) {
        // SAFETY: nothing writes to this mapping, and it holds only its file's bytes, which the next
        // access maps again.
        unsafe { libc::madvise(*start as _, (end - start) as usize, libc::MADV_DONTNEED) };
    }
}
