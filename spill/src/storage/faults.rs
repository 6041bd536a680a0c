//! Failures on demand, for one store.
//!
//! A fault replaces what the kernel answered, so the code that handles it is the code that handles
//! the real thing. Blocks are counted as they are requested, which makes "the nth write" the same
//! block every time, however the I/O threads merge and order them.
//!
//! Without the `fault-injection` feature there is never a plan, so the hooks compile to nothing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use memweir_tracker::{Lock, untracked};

use super::PAGE_BYTES;
use crate::os;

/// Makes the result that replaces the kernel's for one block. It is never a positive count.
pub(super) type ForcedResult = fn() -> io::Result<usize>;

const DISK_FULL: ForcedResult = || Err(io::Error::from_raw_os_error(os::ENOSPC));
const IO_ERROR: ForcedResult = || Err(io::Error::from_raw_os_error(os::EIO));

/// Makes a store's I/O fail in chosen ways. Clones control the same store.
///
/// Each `nth` counts blocks that are not empty from the time of the call, and 0 is the next one.
///
/// ```
/// # use memweir_spill::*;
/// let faults = SpillFaults::new();
/// let store = SpillStore::open_with_faults(SpillConfig::default(), &faults)?;
/// let space = store.quota(None).space();
/// faults.fail_write(0, WriteFault::DiskFull);
///
/// let mut block = Block::try_with_capacity(4096)?;
/// assert!(block.append([b"row"]));
/// SpillStream::default().append(&space, block)?;
/// let drained = futures::executor::block_on(space.drain(0));
/// assert!(matches!(drained, Err(SpillError::DiskFull { .. })));
/// # Ok::<(), SpillError>(())
/// ```
#[derive(Clone, Debug)]
pub struct SpillFaults(Arc<Inner>);

/// How [`SpillFaults::fail_write`] fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteFault {
    /// With `ENOSPC`.
    DiskFull,
    /// With `EIO`.
    Io,
}

/// Holds back a store's completions until it is dropped. See [`SpillFaults::pause`].
#[derive(Debug)]
#[must_use = "I/O resumes when this is dropped"]
pub struct IoPause(SpillFaults, PathBuf);

#[derive(Debug, Default)]
struct Inner {
    plan: Lock<Plan>,
    resumed: Condvar,
}

#[derive(Debug, Default)]
struct Plan {
    writes: usize,
    reads: usize,
    /// Each fault is keyed by the number of its block.
    write_faults: HashMap<usize, ForcedResult>,
    flipped_writes: HashSet<usize>,
    read_faults: HashMap<usize, ForcedResult>,
    disturbance: Option<fastrand::Rng>,
    free_bytes: Option<u64>,
    default_directories: Option<Vec<PathBuf>>,
    spare_bytes: Option<u64>,
    cached_write_time: Option<Duration>,
    refuses_nowait_reads: bool,
    /// Each holds back the directories under it.
    pauses: Vec<PathBuf>,
    /// Bytes a second, and when the transfers so far will have ended.
    throttle: Option<(u64, Instant)>,
    refuses_io_uring: bool,
    refuses_direct_io: bool,
}

impl SpillFaults {
    /// No faults yet. Pass it to [`open_with_faults`](super::SpillStore::open_with_faults).
    pub fn new() -> Self {
        Self(untracked(Arc::default))
    }

    /// Fails the write of the `nth` block.
    pub fn fail_write(&self, nth: usize, fault: WriteFault) {
        let result = if fault == WriteFault::DiskFull { DISK_FULL } else { IO_ERROR };
        self.edit(|p| p.write_faults.insert(p.writes.saturating_add(nth), result));
    }

    /// Flips one bit of the `nth` block written, on its way to disk.
    pub fn flip_bit(&self, nth: usize) {
        self.edit(|p| p.flipped_writes.insert(p.writes.saturating_add(nth)));
    }

    /// Fails the read of the `nth` block with `EIO`.
    pub fn fail_read(&self, nth: usize) {
        self.edit(|p| p.read_faults.insert(p.reads.saturating_add(nth), IO_ERROR));
    }

    /// Makes the read of the `nth` block meet the end of its file.
    pub fn truncate_read(&self, nth: usize) {
        self.edit(|p| p.read_faults.insert(p.reads.saturating_add(nth), || Ok(0)));
    }

    /// From now on, transfers come back short, interrupted and out of order, at random. A store
    /// must hide all three.
    pub fn disturb_completions(&self, seed: u64) {
        self.edit(|plan| plan.disturbance = Some(fastrand::Rng::with_seed(seed)));
    }

    /// Makes io_uring seem unavailable, for a store that is opened after this call.
    pub fn refuse_io_uring(&self) {
        self.edit(|plan| plan.refuses_io_uring = true);
    }

    /// Makes direct I/O seem unsupported, for a store that is opened after this call.
    pub fn refuse_direct_io(&self) {
        self.edit(|plan| plan.refuses_direct_io = true);
    }

    /// Makes each file system seem to have this much free, for the default quota.
    pub fn set_free_bytes(&self, free_bytes: u64) {
        self.edit(|plan| plan.free_bytes = Some(free_bytes));
    }

    /// Makes the container seem to have this much memory beyond the limit, for this store alone.
    /// Writes to the page cache then seem to take no time, unless [that is set](Self::set_cached_write_time).
    pub fn set_spare_bytes(&self, spare_bytes: u64) {
        self.edit(|plan| plan.spare_bytes = Some(spare_bytes));
    }

    /// Makes each write to the page cache seem to take this long, as when the kernel throttles it.
    pub fn set_cached_write_time(&self, time: Duration) {
        self.edit(|plan| plan.cached_write_time = Some(time));
    }

    /// Makes `RWF_NOWAIT` seem unsupported, as on overlayfs.
    pub fn refuse_nowait_reads(&self) {
        self.edit(|plan| plan.refuses_nowait_reads = true);
    }

    /// Slows the transfers of I/O threads to this rate in all, as on a slow disk.
    pub fn throttle(&self, bytes_per_second: u64) {
        self.edit(|plan| plan.throttle = Some((bytes_per_second.max(1), Instant::now())));
    }

    /// Replaces the places that a store searches when it is given no directory.
    pub fn set_default_directories(&self, directories: &[PathBuf]) {
        self.edit(|plan| plan.default_directories = Some(directories.to_vec()));
    }

    /// Keeps every block that is requested from now on in flight, until the guard is dropped.
    pub fn pause(&self) -> IoPause {
        self.pause_in(Path::new("/"))
    }

    /// As [`pause`](Self::pause), for the directories under a canonical `path`. Others on the same
    /// disk may have to wait behind them.
    pub fn pause_in(&self, path: &Path) -> IoPause {
        self.edit(|plan| plan.pauses.push(path.into()));
        untracked(|| IoPause(self.clone(), path.into()))
    }

    /// Cancels the faults that are set for blocks still to come.
    pub fn clear(&self) {
        self.edit(|p| (p.write_faults.clear(), p.flipped_writes.clear(), p.read_faults.clear()));
    }

    /// How many blocks have been given for writing.
    pub fn writes(&self) -> usize {
        self.0.plan.lock().writes
    }

    /// How many blocks have been requested for reading.
    pub fn reads(&self) -> usize {
        self.0.plan.lock().reads
    }

    fn edit<R>(&self, change: impl FnOnce(&mut Plan) -> R) {
        untracked(|| change(&mut self.0.plan.lock()));
    }

    fn plan(&self) -> Option<MutexGuard<'_, Plan>> {
        cfg!(feature = "fault-injection").then(|| self.0.plan.lock())
    }

    pub(super) fn refuses_io_uring(&self) -> bool {
        self.plan().is_some_and(|plan| plan.refuses_io_uring)
    }

    pub(super) fn refuses_direct_io(&self) -> bool {
        self.plan().is_some_and(|plan| plan.refuses_direct_io)
    }

    pub(super) fn free_bytes(&self) -> Option<u64> {
        self.plan()?.free_bytes
    }

    pub(super) fn spare_bytes(&self) -> Option<u64> {
        self.plan()?.spare_bytes
    }

    pub(super) fn cached_write_time(&self) -> Option<Duration> {
        let plan = self.plan()?;
        plan.cached_write_time.or(plan.spare_bytes.map(|_| Duration::ZERO))
    }

    pub(super) fn refuses_nowait_reads(&self) -> bool {
        self.plan().is_some_and(|plan| plan.refuses_nowait_reads)
    }

    /// Whether the next transfer must go to an I/O thread, where it can be paused or disturbed.
    pub(super) fn holds_transfers_back(&self) -> bool {
        self.plan().is_some_and(|mut plan| {
            !plan.pauses.is_empty() || plan.disturbance.as_mut().is_some_and(fastrand::Rng::bool)
        })
    }

    pub(super) fn default_directories(&self) -> Option<Vec<PathBuf>> {
        self.plan()?.default_directories.clone()
    }

    pub(super) fn on_write(&self, encoded: &mut [u8]) -> Option<ForcedResult> {
        let plan = &mut *self.plan()?;
        plan.writes += 1;
        if plan.flipped_writes.remove(&(plan.writes - 1)) {
            encoded[encoded.len() / 2] ^= 1;
        }
        plan.write_faults.remove(&(plan.writes - 1))
    }

    pub(super) fn on_read(&self) -> Option<ForcedResult> {
        let plan = &mut *self.plan()?;
        plan.reads += 1;
        plan.read_faults.remove(&(plan.reads - 1))
    }

    /// May move another of `requests`, which is not empty, to the front.
    pub(super) fn on_dispatch<T>(&self, requests: &mut VecDeque<T>) {
        if let Some(Plan { disturbance: Some(rng), .. }) = self.plan().as_deref_mut()
            && rng.bool()
        {
            requests.swap(0, rng.usize(..requests.len()));
        }
    }

    /// Never raises a count: a read's buffer is taken to be initialised up to it.
    pub(super) fn on_completion(
        &self,
        directory: &Path,
        result: io::Result<usize>,
    ) -> io::Result<usize> {
        self.wait_for_throttle(*result.as_ref().unwrap_or(&0));
        let Some(plan) = self.plan() else { return result };
        let is_paused =
            |plan: &mut Plan| plan.pauses.iter().any(|path| directory.starts_with(path));
        let resumed = self.0.resumed.wait_while(plan, is_paused);
        let mut plan = resumed.unwrap_or_else(PoisonError::into_inner);
        let (Some(rng), &Ok(bytes)) = (&mut plan.disturbance, &result) else { return result };
        match rng.u8(..4) {
            0 => Err(io::ErrorKind::Interrupted.into()),
            1 if bytes >= 2 * PAGE_BYTES => Ok(rng.usize(1..bytes / PAGE_BYTES) * PAGE_BYTES),
            _ => result,
        }
    }

    fn wait_for_throttle(&self, bytes: usize) {
        let end = self.plan().and_then(|mut plan| {
            let (bytes_per_second, end) = plan.throttle.as_mut()?;
            // A sleep overshoots, so a disk that has only just fallen idle makes up for it.
            *end = (*end).max(Instant::now() - Duration::from_millis(1));
            *end += Duration::from_secs_f64(bytes as f64 / *bytes_per_second as f64);
            Some(*end)
        });
        if let Some(end) = end {
            thread::sleep(end.saturating_duration_since(Instant::now()));
        }
    }
}

impl Default for SpillFaults {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for IoPause {
    fn drop(&mut self) {
        self.0.edit(|plan| drop(plan.pauses.extract_if(.., |path| *path == self.1).next()));
        self.0.0.resumed.notify_all();
    }
}
