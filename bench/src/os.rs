//! What the kernel says of this process.

use procfs::process::Process;
use procfs::{ProcError, ProcResult};

/// The most that has been resident.
pub fn peak_resident_bytes() -> ProcResult<u64> {
    Ok(Process::myself()?.status()?.vmhwm.ok_or(ProcError::Incomplete(None))? << 10)
}

/// User and system time of all threads so far.
pub fn processor_seconds() -> ProcResult<f64> {
    let stat = Process::myself()?.stat()?;
    Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
}
