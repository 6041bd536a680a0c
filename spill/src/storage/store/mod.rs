//! The store: a set of directories and their files, shared by queries.
//!
//! Every quota, space, stream, reader and queued write holds a handle to the store, so it closes
//! once the last of them is gone.

mod quota;
mod shared;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use memweir_tracker::{Lock, untracked};
pub use quota::SpillQuota;
use shared::Shared;
use usage::Usage;

use super::disk::{self, Disk, Files};
use super::encoding::Cipher;
use super::faults::SpillFaults;
use super::io::Pool;
use super::{IoMode, SpillConfig, SpillError};

/// The stores that have one [`Shared`], by their directories.
type Siblings = Lock<BTreeMap<BTreeSet<Arc<Path>>, Weak<Store>>>;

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
pub struct SpillStore(Arc<Store>);

pub(crate) struct Store {
    pub disk: Arc<Disk>,
    pub cipher: Cipher,
    pub pool: Arc<Pool>,
    pub shared: Arc<Shared>,
    total: Arc<Usage>,
    siblings: Arc<Siblings>,
}

impl SpillStore {
    /// Checks the directories, learns which kind of I/O works, and starts the threads. No file
    /// stays open until something spills.
    ///
    /// # Errors
    ///
    /// When a directory is missing, unwritable or in RAM, or the system refuses a descriptor, a
    /// thread or a random key.
    pub fn open(config: SpillConfig) -> Result<Self, SpillError> {
        untracked(|| Self::start(config, SpillFaults::new()))
    }

    /// As [`open`](Self::open), for a store whose I/O fails as `faults` says, now or later.
    #[cfg(feature = "fault-injection")]
    pub fn open_with_faults(config: SpillConfig, faults: &SpillFaults) -> Result<Self, SpillError> {
        untracked(|| Self::start(config, faults.clone()))
    }

    fn start(config: SpillConfig, faults: SpillFaults) -> Result<Self, SpillError> {
        let shared = Arc::new(Shared::start(config, faults)?);
        Self::find_or_open(&shared, &Arc::default(), &shared.config.directories)
    }

    fn find_or_open(
        shared: &Arc<Shared>,
        siblings: &Arc<Siblings>,
        paths: &[PathBuf],
    ) -> Result<Self, SpillError> {
        shared.check_process()?;
        // Checking a directory creates a file, so look for an open store first.
        let key: Option<BTreeSet<_>> =
            paths.iter().map(|path| path.canonicalize().ok().map(Arc::from)).collect();
        if let Some(store) = key.and_then(|key| siblings.lock().get(&key)?.upgrade()) {
            return Ok(Self(store));
        }
        let directories = disk::check_directories(paths, shared.config.allow_ram)?;
        let cipher = Cipher::new(shared.config.encryption)?;
        let key = directories.iter().map(|directory| Arc::clone(&directory.path)).collect();
        let mut open = siblings.lock();
        if let Some(store) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(Self(store));
        }

        let is_direct =
            directories.iter().all(|d| d.allows_direct) && !shared.faults.refuses_direct_io();
        let (pool, total) = (shared.pool(is_direct)?, shared.total(&directories));
        let (io_mode, quota_bytes) = (pool.mode, total.quota_bytes.load(Relaxed));
        let cleaner = shared.cleaner.clone();
        let files = Files { is_direct, cleaner, open: 0.into(), created: 0.into() };
        let disk = Arc::new(Disk::new(files, directories, quota_bytes));
        let (shared, siblings) = (Arc::clone(shared), Arc::clone(siblings));
        let store = Arc::new(Store { disk, cipher, pool, shared, total, siblings });
        open.retain(|_, store| store.strong_count() > 0);
        open.insert(key, Arc::downgrade(&store));
        drop(open);
        tracing::debug!(%io_mode, direct = is_direct, quota_bytes, "opened a spill store");
        Ok(Self(store))
    }

    /// A store in other `directories`, with this one's settings. With none, it is this store.
    ///
    /// Siblings share their threads, so one that holds no block costs only a little memory. They
    /// also share the total quota: one that was set holds across all of them, and the default one
    /// across those on the same file systems. The same directories give the same store for as
    /// long as any handle to it lives. It fails as [`open`](Self::open) does.
    pub fn sibling_in(&self, directories: &[PathBuf]) -> Result<Self, SpillError> {
        if directories.is_empty() {
            return Ok(self.clone());
        }
        untracked(|| Self::find_or_open(&self.0.shared, &self.0.siblings, directories))
    }

    /// The other open stores that share this one's threads.
    pub fn siblings(&self) -> Vec<Self> {
        let all = self.0.siblings.lock();
        let open = all.values().filter_map(Weak::upgrade);
        open.filter(|store| !Arc::ptr_eq(store, &self.0)).map(Self).collect()
    }

    /// The kind of I/O that the store settled on when it opened.
    pub fn io_mode(&self) -> IoMode {
        self.0.pool.mode
    }

    /// Whether I/O bypasses the page cache.
    pub fn is_direct(&self) -> bool {
        self.0.disk.files.is_direct
    }

    /// Whether blocks are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.0.cipher.encrypts()
    }

    /// The directories in use, as absolute paths.
    pub fn directories(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.0.disk.directories.iter().map(|directory| &*directory.path)
    }

    /// The file space that blocks hold now in its directories, over all queries.
    pub fn used_bytes(&self) -> u64 {
        self.0.disk.live_bytes()
    }

    /// The limit on [`used_bytes`](Self::used_bytes), together with that of its
    /// [siblings](Self::sibling_in).
    pub fn quota_bytes(&self) -> u64 {
        self.0.total.quota_bytes.load(Relaxed)
    }

    /// Spill files open now: one for each directory that holds a block, and any still closing.
    pub fn open_files(&self) -> usize {
        self.0.disk.files.open.load(Relaxed)
    }

    /// Spill files created since the store opened.
    pub fn created_files(&self) -> u64 {
        self.0.disk.files.created.load(Relaxed)
    }

    /// Blocks until no I/O is queued or in flight, and all space that can go back to the file
    /// system has. For tests and orderly shutdown: it may never return while queries keep
    /// spilling, to this store or to a sibling.
    pub fn wait_idle(&self) {
        if self.0.shared.check_process().is_ok() {
            untracked(|| self.0.pool.queue.wait_idle());
            self.0.shared.cleaner.flush();
        }
    }
}

debug_fields!(SpillStore, |store|
    directories: store.directories().collect::<Vec<_>>(),
    io_mode: store.io_mode(),
    is_direct: store.is_direct(),
    is_encrypted: store.is_encrypted(),
    used_bytes: store.used_bytes(),
    quota_bytes: store.quota_bytes()
);
