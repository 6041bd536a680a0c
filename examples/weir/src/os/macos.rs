//! macOS: the process's physical footprint, which is what the limit holds there.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

pub fn peak_resident_bytes() -> Option<usize> {
    let mut usage = MaybeUninit::<libc::rusage_info_v4>::zeroed();
    // SAFETY: the kernel fills the structure of the version that is named. It holds only numbers.
    unsafe {
        let code =
            libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V4, usage.as_mut_ptr().cast());
        (code == 0).then(|| usage.assume_init().ri_lifetime_max_phys_footprint as usize)
    }
}

/// Code is no part of the footprint.
pub fn unloaded_code_bytes() -> io::Result<usize> {
    Ok(0)
}
