//! The process's resident memory, from `/proc/self`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps, StatM};

use crate::lock::Lock;
use crate::os::{Resident, fork, kib_field, page_bytes};

/// `status` takes several times as long to read as `statm`, so it is read after a change of this much.
const SHARED_STEP_BYTES: usize = 128 << 10;

/// It keeps its files open: safe points read them, and must not depend on a free descriptor.
pub(super) struct ResidentReader {
    statm: File,
    status: File,
    /// In a forked child, the files describe the parent.
    generation: u32,
    mapped_code_bytes: usize,
    /// `statm`'s shared bytes when `status` was last read, and the part of them that is no file's.
    shared: Lock<Option<(usize, usize)>>,
}

impl ResidentReader {
    pub(super) fn open() -> io::Result<Self> {
        // Line by line, so that one oddly named file does not hide the program.
        let text = fs::read("/proc/self/maps")?;
        let maps: Vec<_> = (String::from_utf8_lossy(&text).lines())
            .filter_map(|line| MemoryMaps::from_read(line.as_bytes()).ok())
            .flatten()
            .collect();
        let is_code =
            |map: &&MemoryMap| map.inode != 0 && map.perms.contains(MMPermissions::EXECUTE);
        let programs: BTreeSet<_> =
            maps.iter().filter(is_code).map(|map| (map.dev, map.inode)).collect();
        let of_programs = maps.iter().filter(|map| programs.contains(&(map.dev, map.inode)));
        Ok(Self {
            statm: File::open("/proc/self/statm")?,
            status: File::open("/proc/self/status")?,
            generation: fork::generation(),
            mapped_code_bytes: of_programs
                .map(|map| (map.address.1 - map.address.0) as usize)
                .sum(),
            shared: Lock::default(),
        })
    }

    pub(super) fn read(&self) -> Option<Resident> {
        if self.generation != fork::generation() {
            return None;
        }
        let mut text = [0; 256];
        let length = self.statm.read_at(&mut text, 0).ok()?;
        let pages = StatM::from_read(&text[..length]).ok()?;
        let bytes = |pages: u64| pages as usize * page_bytes();
        let shared_bytes = bytes(pages.shared);
        let shmem_bytes = self.shmem_bytes(shared_bytes).min(shared_bytes);
        // File pages beyond the size of the code are mapped data.
        let code_bytes = (shared_bytes - shmem_bytes).min(self.mapped_code_bytes);
        let private_bytes = bytes(pages.resident.saturating_sub(pages.shared));
        Some(Resident { bytes: private_bytes + shmem_bytes + code_bytes, code_bytes })
    }

    /// Shared anonymous mappings, memfd and tmpfs, which the kernel cannot drop as it can a file's pages.
    fn shmem_bytes(&self, shared_bytes: usize) -> usize {
        let mut last = self.shared.lock();
        let is_fresh =
            |&(then, _): &(usize, usize)| then.abs_diff(shared_bytes) < SHARED_STEP_BYTES;
        let read = || {
            // On the stack, it would stay resident for every thread that ever took a sample.
            let mut text = vec![0; 8192];
            let length = self.status.read_at(&mut text, 0).unwrap_or(0);
            (shared_bytes, kib_field(&text[..length], "RssShmem:").unwrap_or(0))
        };
        let figures = last.filter(is_fresh).unwrap_or_else(read);
        last.insert(figures).1
    }
}
