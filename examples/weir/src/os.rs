//! The only module that names the system's own interfaces.

use std::io;

use procfs::ProcResult;
use procfs::process::{MMapPath, Process};
use tokio::signal::unix::SignalKind;

/// The signal for a write past the limit on file size.
pub const FILE_TOO_LARGE: SignalKind = SignalKind::from_raw(libc::SIGXFSZ);

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

pub fn peak_resident_bytes() -> Option<usize> {
    let peak_kib = Process::myself().ok()?.status().ok()?.vmhwm?;
    Some((peak_kib as usize) << 10)
}

/// How much of the program and its libraries is mapped and not resident.
pub fn unloaded_code_bytes() -> ProcResult<usize> {
    let process = Process::myself()?;
    let files = process
        .maps()?
        .into_iter()
        .filter(|map| map.inode != 0 && matches!(map.pathname, MMapPath::Path(_)));
    let mapped_bytes: u64 = files.map(|map| map.address.1 - map.address.0).sum();
    let resident_bytes = process.status()?.rssfile.unwrap_or(0) << 10;
    Ok(mapped_bytes.saturating_sub(resident_bytes) as usize)
}
