//! The store: directories, files and threads, shared by all queries.
//!
//! Every quota, space, stream, reader and queued transfer holds a handle to the store. The threads
//! hold only its [`Shared`] state, so dropping the last handle tells them to end.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memweir_tracker::untracked;

use super::codec::Codec;
use super::disk::Disk;
use super::faults::SpillFaults;
use super::file::Files;
use super::io::{self, Queue};
use super::janitor::Janitor;
use super::quota::Meter;
use super::{IoChoice, IoMode, QuotaScope, SpillConfig, SpillError, SpillQuota, directory};

/// The files and I/O threads that queries spill through. Clones share them.
///
/// ```
/// # use memweir_spill::{Block, SpillConfig, SpillError, SpillStore, SpillStream};
/// # futures::executor::block_on(async {
/// let store = SpillStore::open(SpillConfig::default())?;
/// let space = store.quota(Some(1 << 30)).space();
///
/// let mut block = Block::try_with_capacity(64 << 10)?;
/// assert!(block.append([b"some rows"]));
/// let mut stream = SpillStream::default();
/// stream.append(&space, block)?;
/// space.drain(0).await?; // the block's memory is free again
///
/// let mut reader = stream.into_reader(&space, 2);
/// assert_eq!(reader.next_block().await?.as_deref(), Some(&b"some rows"[..]));
/// assert_eq!(store.used_bytes(), 0);
/// # Ok::<(), SpillError>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct SpillStore {
    owner: Arc<Owner>,
    io_mode: IoMode,
}

/// Ends the threads when dropped. It does not join them, since it may be dropped on one.
struct Owner(Arc<Shared>);

pub(super) struct Shared {
    pub disk: Disk,
    pub meter: Meter,
    pub codec: Codec,
    pub queue: Queue,
    pub faults: SpillFaults,
}

impl SpillStore {
    /// Checks the directories, learns which kind of I/O works, and starts the threads. No file
    /// stays open until something spills.
    ///
    /// # Errors
    ///
    /// When a directory is missing, unwritable or in RAM, or a thread cannot start.
    pub fn open(config: SpillConfig) -> Result<Self, SpillError> {
        untracked(|| Self::start(&config, SpillFaults::new()))
    }

    /// As [`open`](Self::open), for a store whose I/O fails as `faults` says, now or later.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    #[cfg(feature = "fault-injection")]
    pub fn open_with_faults(config: SpillConfig, faults: &SpillFaults) -> Result<Self, SpillError> {
        untracked(|| Self::start(&config, faults.clone()))
    }

    fn start(config: &SpillConfig, faults: SpillFaults) -> Result<Self, SpillError> {
        let directories = directory::resolve(config)?;
        let quota_bytes =
            config.quota_bytes.unwrap_or_else(|| directory::total_usable_bytes(&directories));
        let direct = directories.iter().all(|d| d.allows_direct) && !faults.refuses_direct_io();
        let (janitor, chores) = Janitor::new();
        let files = Files { direct, janitor, open: 0.into(), created: 0.into() };
        let shared = Arc::new(Shared {
            disk: Disk::new(files, directories, quota_bytes),
            meter: Meter::new(QuotaScope::Total, quota_bytes),
            codec: Codec::new(config.compression),
            queue: Queue::new(faults.clone()),
            faults,
        });

        // Made first, so that a thread that fails to start ends those before it.
        let owner = Arc::new(Owner(Arc::clone(&shared)));
        io::spawn("memweir-janitor", &shared, move |shared| chores.run(&shared.disk))?;
        let io_mode = io::start(&shared, direct && config.io == IoChoice::Auto)?;
        tracing::debug!(%io_mode, direct, quota_bytes, "opened the spill store");
        Ok(Self { owner, io_mode })
    }

    /// A quota for one query. With `None`, only the store's own quota limits it.
    pub fn quota(&self, limit_bytes: Option<u64>) -> SpillQuota {
        SpillQuota::new(self.clone(), limit_bytes)
    }

    /// The kind of I/O that the store settled on when it opened.
    pub fn io_mode(&self) -> IoMode {
        self.io_mode
    }

    /// Whether I/O bypasses the page cache.
    pub fn is_direct(&self) -> bool {
        self.shared().disk.files.direct
    }

    /// The directories in use, as absolute paths.
    pub fn directories(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.shared().disk.directories.iter().map(|directory| &*directory.path)
    }

    /// The file space that blocks hold now, over all queries.
    pub fn used_bytes(&self) -> u64 {
        self.shared().meter.used_bytes()
    }

    /// The limit on [`used_bytes`](Self::used_bytes).
    pub fn quota_bytes(&self) -> u64 {
        self.shared().meter.quota_bytes
    }

    /// Spill files open now: one for each directory that holds a block, and any still closing.
    pub fn open_files(&self) -> usize {
        self.shared().disk.files.open.load(Relaxed)
    }

    /// Spill files created since the store opened.
    pub fn created_files(&self) -> u64 {
        self.shared().disk.files.created.load(Relaxed)
    }

    /// Blocks until no I/O is queued or in flight, and all space that can go back to the file
    /// system has. For tests and orderly shutdown: it may never return while queries keep spilling.
    pub fn wait_idle(&self) {
        untracked(|| self.shared().queue.wait_idle());
        self.shared().disk.files.janitor.settle();
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.owner.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.queue.close();
        self.0.disk.files.janitor.stop();
    }
}

impl fmt::Debug for SpillStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillStore")
            .field("directories", &self.directories().collect::<Vec<_>>())
            .field("io_mode", &self.io_mode)
            .field("is_direct", &self.is_direct())
            .field("used_bytes", &self.used_bytes())
            .field("quota_bytes", &self.quota_bytes())
            .finish()
    }
}
