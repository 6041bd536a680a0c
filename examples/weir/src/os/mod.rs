//! The only module that names the system's own interfaces.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;

use std::io;

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(target_os = "macos")]
pub use macos::*;
use tokio::signal::unix::SignalKind;

/// The signal for a write past the limit on file size.
pub const FILE_TOO_LARGE: SignalKind = SignalKind::from_raw(libc::SIGXFSZ);

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}
