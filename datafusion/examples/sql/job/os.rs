//! The only module that names the system's own interfaces.

use std::io;

use procfs::ProcResult;
use tokio::signal::unix::{SignalKind, signal};

/// Makes a write past the limit on file size an error, where it would kill the process.
pub fn survive_file_size_limit() -> io::Result<()> {
    // tokio never removes a handler.
    signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop)
}

pub fn peak_resident_bytes() -> ProcResult<usize> {
    let peak_kib = procfs::process::Process::myself()?.status()?.vmhwm.unwrap_or(0);
    Ok((peak_kib << 10) as usize)
}
