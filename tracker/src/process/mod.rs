//! What the kernel says about this process and the machine, and the limit that follows from it.

mod cgroup;
mod probe;
mod watch;

pub(crate) use probe::{KernelProbe, Probe, Resident};
pub use probe::{SystemMemory, TotalSource};
pub(crate) use watch::Watch;
