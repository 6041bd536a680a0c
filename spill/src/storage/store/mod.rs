//! The store: a set of directories and their files, shared by queries.
//!
//! Every quota, space, stream, reader and queued write holds a handle to the store, so it closes
//! once the last of them is gone.

mod quota;
mod shared;
mod site;
mod total;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use memweir_tracker::{Lock, untracked};
pub use quota::SpillQuota;
use shared::Shared;
pub(crate) use site::Site;

use super::disk::{self, Directory};
use super::encoding::Cipher;
use super::faults::SpillFaults;
use super::{IoMode, SpillConfig, SpillError};

/// The stores that have one [`Shared`], by their directories. One that has none yet has the empty key.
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
    /// Empty until a default directory is found.
    site: OnceLock<Site>,
    pub cipher: Cipher,
    pub shared: Arc<Shared>,
    siblings: Arc<Siblings>,
}

impl Store {
    /// `None` while it has no directory, and so no block.
    pub fn site(&self) -> Option<&Site> {
        self.site.get()
    }

    /// Searches the default directories again if it has none.
    pub fn find_site(&self) -> Result<&Site, SpillError> {
        self.site().map_or_else(|| untracked(|| self.search_again()), Ok)
    }

    #[cold]
    fn search_again(&self) -> Result<&Site, SpillError> {
        let site = Site::open(&self.shared, check_directories(&self.shared, &[])?)?;
        let site = self.site.get_or_init(|| site);
        let mut open = self.siblings.lock();
        let is_taken = open.get(&site.paths()).is_some_and(|other| other.strong_count() > 0);
        if !is_taken && let Some(own) = open.remove(&BTreeSet::new()) {
            open.insert(site.paths(), own);
        }
        Ok(site)
    }
}

fn check_directories(shared: &Shared, paths: &[PathBuf]) -> Result<Vec<Directory>, SpillError> {
    disk::check_directories(paths, shared.config.allow_ram, &shared.faults)
}

impl SpillStore {
    /// Checks the directories, learns which kind of I/O works, and starts the threads. No file
    /// stays open until something spills.
    ///
    /// If no directory is named and no default one will do, the store opens without one. It searches
    /// again whenever something spills, which fails with [`SpillError::NoDirectory`] until it finds one.
    ///
    /// # Errors
    ///
    /// When a named directory is missing, unwritable or in RAM, or the system refuses a descriptor, a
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
        let shared = Arc::new(Shared::new(config, faults));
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
        let site = match check_directories(shared, paths) {
            Ok(directories) => Some(Site::open(shared, directories)?),
            Err(error @ SpillError::NoDirectory { .. }) => {
                tracing::warn!("a task that has to spill will fail: {error}");
                None
            }
            Err(error) => return Err(error),
        };
        let cipher = Cipher::new(shared.config.encryption)?;
        let key = site.as_ref().map(Site::paths).unwrap_or_default();
        let mut open = siblings.lock();
        if let Some(store) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(Self(store));
        }
        let site = site.map_or_else(OnceLock::new, OnceLock::from);
        let (shared, siblings) = (Arc::clone(shared), Arc::clone(siblings));
        let store = Arc::new(Store { site, cipher, shared, siblings });
        open.retain(|_, store| store.strong_count() > 0);
        open.insert(key, Arc::downgrade(&store));
        Ok(Self(store))
    }

    /// A store in other `directories`, with this one's settings. With none, it is this store.
    ///
    /// Siblings on one disk share their threads, so one that holds no block costs only a little memory. They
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

    /// The kind of I/O for blocks that are not cached. It is `Threads` while the store has no directory.
    pub fn io_mode(&self) -> IoMode {
        self.0.site().map_or(IoMode::Threads, |site| site.pools[0].mode)
    }

    /// Whether that I/O is direct.
    pub fn is_direct(&self) -> bool {
        self.0.site().is_some_and(|site| site.disk.files.is_direct)
    }

    /// The most page cache that its files may be holding now, in the container's spare memory.
    pub fn cached_bytes(&self) -> u64 {
        self.0.site().map_or(0, |site| site.disk.files.cached_bytes.load(Relaxed).cast_unsigned())
    }

    /// The bytes written to that cache since the store opened. All others were written as
    /// [`io_mode`](Self::io_mode) says.
    pub fn cache_written_bytes(&self) -> u64 {
        self.0.site().map_or(0, |site| site.disk.files.cache_written_bytes.load(Relaxed))
    }

    /// Whether blocks are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.0.cipher.encrypts()
    }

    /// The directories in use, as absolute paths. There are none until a default one is found.
    pub fn directories(&self) -> impl ExactSizeIterator<Item = &Path> {
        let directories = self.0.site().map_or(&[][..], |site| &site.disk.directories);
        directories.iter().map(|directory| &*directory.path)
    }

    /// The file space that blocks hold now in its directories, over all queries.
    pub fn used_bytes(&self) -> u64 {
        self.0.site().map_or(0, |site| site.disk.live_bytes())
    }

    /// The limit on [`used_bytes`](Self::used_bytes), together with that of its
    /// [siblings](Self::sibling_in). The default one is as last measured, and zero with no directory.
    pub fn quota_bytes(&self) -> u64 {
        let set_bytes = self.0.shared.config.quota_bytes.unwrap_or(0);
        self.0.site().map_or(set_bytes, |site| site.total.quota_bytes())
    }

    /// Spill files open now: those that hold a block, at most five in a directory, and empty ones yet to be closed.
    pub fn open_files(&self) -> usize {
        self.0.site().map_or(0, |site| site.disk.files.open.load(Relaxed))
    }

    /// Spill files created since the store opened.
    pub fn created_files(&self) -> u64 {
        self.0.site().map_or(0, |site| site.disk.files.created.load(Relaxed))
    }

    /// Blocks until no I/O is queued or in flight, and all space that can go back to the file
    /// system has. For tests and orderly shutdown: it may never return while queries keep
    /// spilling, to this store or to a sibling.
    pub fn wait_idle(&self) {
        if self.0.shared.check_process().is_ok()
            && let Some(site) = self.0.site()
        {
            untracked(|| site.pools.iter().for_each(|pool| pool.queue.wait_idle()));
            site.pools.iter().for_each(|pool| pool.device.cleaner.flush());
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
