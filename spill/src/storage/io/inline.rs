//! Transfers that the page cache can serve, made on the thread that asks for them.
//!
//! The copy is then all that they cost: no thread is woken, and the block is in the processor's cache
//! for its encryption or decryption. An attempt that fails in any way changes nothing. The request then
//! goes to its queue, where errors are handled.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{io, iter, ptr};

use super::request::{Direction, Request};
use crate::os::{self, Call};
use crate::storage::faults::SpillFaults;

impl Request {
    /// Completes the request now if that needs no wait for the disk, or else gives it back.
    pub fn try_inline(self, faults: &SpillFaults) -> Option<Self> {
        let Self { direction, place, forced, .. } = &self;
        if !place.file.is_cached || forced.is_some() || faults.holds_transfers_back() {
            return Some(self);
        }
        let is_done = place.file.open().is_ok_and(|file| match direction {
            Direction::Write => self.write_inline(file, faults),
            Direction::Read => self.read_inline(file, faults),
        });
        if !is_done {
            return Some(self);
        }
        let time = self.created_at.elapsed();
        // SAFETY: a read is done only if the kernel has filled all of its bytes.
        unsafe { self.complete(Duration::ZERO, time) };
        None
    }

    fn write_inline(&self, file: &File, faults: &SpillFaults) -> bool {
        let (Self { place, block, .. }, started) = (self, Instant::now());
        let is_done = file.write_all_at(&block[..place.bytes], place.offset).is_ok();
        let now = Instant::now();
        let time = faults.cached_write_time().unwrap_or(now - started);
        place.file.device.stalls.lock().note_write(place.bytes as u64, time, now);
        is_done
    }

    fn read_inline(&self, file: &File, faults: &SpillFaults) -> bool {
        let Self { place, block, .. } = self;
        let buffer = ptr::slice_from_raw_parts_mut(block.as_raw(), place.bytes);
        let call = Call::new(false, file.as_raw_fd(), place.offset, iter::once(buffer));
        let mut result = if faults.refuses_nowait_reads() {
            Err(io::Error::from_raw_os_error(os::EOPNOTSUPP))
        } else {
            // SAFETY: the request holds the file open, and owns a block with room for these bytes.
            unsafe { call.read_nowait() }
        };
        // macOS and overlayfs have no such read, so ask first whether a plain one would wait.
        if result.as_ref().is_err_and(|error| error.raw_os_error() == Some(os::EOPNOTSUPP))
            && os::is_resident(file, place.offset, place.bytes)
        {
            // SAFETY: as above.
            result = unsafe { call.run_blocking() };
        }
        result.is_ok_and(|bytes| bytes == place.bytes)
    }
}
