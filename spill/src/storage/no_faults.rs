//! The places where `faults.rs` can interfere, for builds without it. All of this compiles away.

use std::collections::VecDeque;
use std::io;

use rustix::io::Errno;

use super::io::Job;

#[derive(Clone)]
pub(super) struct SpillFaults;

impl SpillFaults {
    pub fn new() -> Self {
        Self
    }

    pub fn refuses_ring(&self) -> bool {
        false
    }

    pub fn refuses_direct_io(&self) -> bool {
        false
    }

    pub fn on_write(&self, _stored: &mut [u8]) -> Option<Result<usize, Errno>> {
        None
    }

    pub fn on_free_space(&self, found_bytes: io::Result<u64>) -> io::Result<u64> {
        found_bytes
    }

    pub fn on_read(&self) -> Option<Result<usize, Errno>> {
        None
    }

    pub fn on_dispatch(&self, _jobs: &mut VecDeque<Job>) {}

    pub fn on_completion(&self, result: Result<usize, Errno>) -> Result<usize, Errno> {
        result
    }
}
