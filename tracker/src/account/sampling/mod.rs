//! Samples of allocations, taken inside the hook with no lock and no allocation.
//!
//! Sample points fall on the bytes that a thread allocates as a Poisson process. A block that holds
//! one is sampled, and stands for its size divided by the chance of that, so estimates have no bias.
//!
//! A sampled block carries a *marked* owner: the index of its sample, which keeps the real owner.
//! No thread batches frees for such an id, so its free takes the counters' slow path by itself.

mod pool;
mod sites;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use pool::Pool;
use sites::MOST_FRAMES;
pub(crate) use sites::SiteRef;

use super::Account;
use super::table::account;

pub(crate) const MEAN_INTERVAL_BYTES: usize = 512 << 10;

/// Enough for 128 GiB of small blocks.
const MOST_SAMPLES: usize = 256 << 10;

/// No real owner's id is this large.
const MARK: u32 = 1 << 30;

static SAMPLES: Pool<Sample> = Pool::new();

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
    /// The unwinder may call a hooked `malloc`.
    static IS_SAMPLING: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Sample {
    owner: AtomicU32,
    /// From [`SiteRef::downgrade`], so that a block which outlives its task's profile keeps no site.
    site: AtomicU64,
    estimated_bytes: AtomicUsize,
}

#[cfg(not(memweir_loom))]
#[allow(unsafe_code)]
// SAFETY: each field is an atomic number.
unsafe impl crate::sync::AllAtomic for Sample {}

const INHERITED: u8 = 0;
const OFF: u8 = 1;
const ON: u8 = 2;

/// An account's part in sampling.
#[derive(Debug)]
pub(crate) struct Sampling {
    /// On a tracker: a hash of its labels. Zero on a task.
    pub(crate) operator_key: AtomicU64,
    /// On a task: its peak before its first sample.
    earlier_peak_bytes: AtomicUsize,
    high_water: AtomicUsize,
    /// On a task: the root of its tree of sites.
    first_site: AtomicU32,
    /// On a task and a root.
    switch: AtomicU8,
    /// A block of this very scope has been sampled.
    pub(crate) has_samples: AtomicBool,
}

impl Sampling {
    pub(super) const fn new() -> Self {
        Self {
            operator_key: AtomicU64::new(0),
            earlier_peak_bytes: AtomicUsize::new(0),
            high_water: AtomicUsize::new(0),
            first_site: AtomicU32::new(0),
            switch: AtomicU8::new(INHERITED),
            has_samples: AtomicBool::new(false),
        }
    }

    pub(super) fn reset(&self) {
        self.operator_key.store(0, Relaxed);
        self.high_water.store(0, Relaxed);
        self.switch.store(INHERITED, Relaxed);
        self.has_samples.store(false, Relaxed);
    }
}

impl Account {
    /// On a task or a root.
    pub(crate) fn set_sampling(&self, is_on: bool) {
        if is_on {
            SAMPLES.open(MOST_SAMPLES);
            sites::open();
            // The unwinder sets itself up at its first use, which must not be in the hook.
            unwind(&mut [0; MOST_FRAMES]);
        }
        self.sampling.switch.store(if is_on { ON } else { OFF }, Release);
    }

    /// On a task or a root.
    pub(crate) fn is_sampling(&'static self) -> bool {
        match self.sampling.switch.load(Acquire) {
            INHERITED => self.root().sampling.switch.load(Acquire) == ON,
            switch => switch == ON,
        }
    }

    /// On a task: whether a block of any of its scopes has been sampled.
    pub(crate) fn has_sites(&self) -> bool {
        self.sampling.first_site.load(Relaxed) != 0
    }

    /// On a task: the most that it is known to have used since its first sample.
    ///
    /// It follows the counted bytes, since the largest of many estimates would be too high.
    pub(crate) fn high_water(&self) -> usize {
        let Sampling { earlier_peak_bytes, high_water, .. } = &self.sampling;
        if !self.has_sites() {
            return 0;
        }
        let (peak_bytes, known) = (self.peak_bytes(), high_water.load(Relaxed));
        let is_new = peak_bytes > earlier_peak_bytes.load(Relaxed);
        let bytes = if is_new { peak_bytes } else { self.flushed_bytes() };
        if bytes > known { high_water.fetch_max(bytes, Relaxed).max(bytes) } else { known }
    }
}

/// Draws the bytes from here to the calling thread's next sample point.
pub(super) fn next_interval() -> isize {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    // A model must take the same steps in each of its runs.
    if cfg!(memweir_loom) {
        return isize::MAX / 2;
    }
    // A model must take the same steps in each run.
    if cfg!(memweir_loom) {
        return MEAN_INTERVAL_BYTES as isize;
    }
    let mut rng = match SEED.get() {
        0 => fastrand::Rng::with_seed(THREADS.fetch_add(1, Relaxed)).fork(),
        seed => fastrand::Rng::with_seed(seed),
    };
    let interval = -(1.0 - rng.f64()).ln() * MEAN_INTERVAL_BYTES as f64;
    SEED.set(rng.get_seed());
    interval as isize
}

/// The owner for a new block that holds a sample point: marked if its task is being sampled.
///
/// Call it before the block's bytes reach the account, so that a peak that they set includes it.
#[cold]
pub(super) fn mark(owner: u32, bytes: usize) -> u32 {
    let scope = account(owner).filter(|scope| !scope.is_fixed() && scope.task().is_sampling());
    let Some(scope) = scope.filter(|_| !IS_SAMPLING.replace(true)) else { return owner };
    let index = record(scope, owner, bytes);
    IS_SAMPLING.set(false);
    index.map_or(owner, |index| MARK | index)
}

#[inline(never)]
fn record(scope: &'static Account, owner: u32, bytes: usize) -> Option<u32> {
    let (task, key) = (scope.task(), scope.sampling.operator_key.load(Relaxed));
    if !task.has_sites() {
        task.sampling.earlier_peak_bytes.store(task.peak_bytes(), Relaxed);
    }
    let mut frames = [0; MOST_FRAMES];
    let stack = unwind(&mut frames);
    let site = SiteRef::find(task, key, stack).or_else(|| SiteRef::find(task, key, &[]))?;
    scope.sampling.has_samples.store(true, Relaxed);
    let (index, sample) = SAMPLES.take(MOST_SAMPLES)?;
    let chance = -(-(bytes as f64) / MEAN_INTERVAL_BYTES as f64).exp_m1();
    let estimated_bytes = (bytes as f64 / chance) as usize;
    site.add_bytes(estimated_bytes as isize);
    // Another thread reads these only after the program has passed it the block.
    sample.owner.store(owner, Relaxed);
    sample.site.store(site.downgrade(), Relaxed);
    sample.estimated_bytes.store(estimated_bytes, Relaxed);
    Some(index)
}

#[inline]
fn sample_of(owner: u32) -> Option<&'static Sample> {
    SAMPLES.get(owner.checked_sub(MARK)?)
}

/// The real owner of a live block.
#[inline]
pub(super) fn real_owner(owner: u32) -> u32 {
    sample_of(owner).map_or(owner, |sample| sample.owner.load(Relaxed))
}

/// Ends the sample of a block that is freed or resized, if it has one, and returns its real owner.
#[inline]
pub(super) fn unmark(owner: u32) -> u32 {
    sample_of(owner).map_or(owner, |sample| end(sample, owner - MARK))
}

#[cold]
fn end(sample: &Sample, index: u32) -> u32 {
    if let Some(site) = SiteRef::upgrade(sample.site.load(Relaxed)) {
        site.add_bytes(-(sample.estimated_bytes.load(Relaxed) as isize));
    }
    let owner = sample.owner.load(Relaxed);
    SAMPLES.give_back(index);
    owner
}

/// The calling thread's return addresses, innermost first.
#[cfg(feature = "heap-profile")]
#[allow(unsafe_code)]
#[inline(always)]
fn unwind(frames: &mut [usize; MOST_FRAMES]) -> &[usize] {
    let mut depth = 0;
    // A panic's own unwinding may be the caller, and may hold the unwinder's lock on JIT code.
    if !std::thread::panicking() {
        // SAFETY: on Linux and macOS this is `_Unwind_Backtrace`, which any threads may call at once.
        // The crate's lock is for Windows and for its cache of symbols.
        unsafe {
            backtrace::trace_unsynchronized(|frame| {
                frames[depth] = frame.ip().addr();
                depth += usize::from(frames[depth] != 0);
                depth < MOST_FRAMES
            });
        }
    }
    &frames[..depth]
}

#[cfg(not(feature = "heap-profile"))]
fn unwind(_: &mut [usize; MOST_FRAMES]) -> &[usize] {
    &[]
}
