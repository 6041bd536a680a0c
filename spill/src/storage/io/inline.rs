//! Transfers that the page cache can serve, made on the thread that asks for them.
//!
//! The copy is then all that they cost: no thread is woken, and the block is in the processor's cache
//! for its encryption or decryption. An attempt that fails in any way changes nothing. The request then
//! goes to its queue, where errors are handled.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{iter, ptr};

use super::request::{Direction, Request};
use crate::os::Call;
use crate::storage::faults::SpillFaults;

impl Request {
    /// Completes the request now if that needs no wait for the disk, or else gives it back.
    pub fn try_inline(self, faults: &SpillFaults) -> Option<Self> {
        let Self { direction, place, block, forced, .. } = &self;
        if !place.file.is_cached || forced.is_some() || faults.holds_transfers_back() {
            return Some(self);
        }
        let is_done = place.file.open().is_ok_and(|file| match direction {
            Direction::Write => file.write_all_at(&block[..place.bytes], place.offset).is_ok(),
            Direction::Read => {
                let buffer = ptr::slice_from_raw_parts_mut(block.as_raw(), place.bytes);
                let call = Call::new(false, file.as_raw_fd(), place.offset, iter::once(buffer));
                // SAFETY: the request holds the file open, and owns a block with room for these bytes.
                unsafe { call.read_cached() }.is_ok_and(|bytes| bytes == place.bytes)
            }
        });
        if !is_done {
            return Some(self);
        }
        let time = self.created_at.elapsed();
        // SAFETY: a read is done only if the kernel has filled all of its bytes.
        unsafe { self.complete(Duration::ZERO, time) };
        None
    }
}
