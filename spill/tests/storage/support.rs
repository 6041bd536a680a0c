//! A store in a folder of its own, and blocks to put in it.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};
use std::{fs, io, thread};

use fastrand::Rng;
use futures::executor::block_on;
use memweir_spill::{
    Block, Compression, IoChoice, IoMode, SpillConfig, SpillError, SpillFaults, SpillReader,
    SpillSpace, SpillStore, SpillStream,
};
use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, statx};
use tempfile::TempDir;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The ways a store can reach the disk. Where the system refuses one, a fixture asserts the
/// documented fallback.
#[derive(Clone, Copy, Debug)]
pub enum Mode {
    IoUring,
    Threads,
    Buffered,
    Cached,
}

pub const MODES: [Mode; 4] = [Mode::IoUring, Mode::Threads, Mode::Buffered, Mode::Cached];

pub struct Fixture {
    pub store: SpillStore,
    pub faults: SpillFaults,
    pub folder: TempDir,
}

impl Fixture {
    pub fn new(mode: Mode) -> Self {
        Self::with(mode, plain())
    }

    pub fn with(mode: Mode, settings: SpillConfig) -> Self {
        println!("{mode:?}, {:?}", settings.compression);
        let (folder, faults) = (folder(), SpillFaults::new());
        let directories = vec![folder.path().into()];
        let mut config = SpillConfig { directories, allow_ram: true, ..settings };
        match mode {
            Mode::IoUring => config.io = IoChoice::Direct,
            Mode::Threads => config.io = IoChoice::Threads,
            Mode::Buffered => faults.refuse_direct_io(),
            Mode::Cached => {
                config.io = IoChoice::Auto;
                faults.set_spare_bytes(1 << 40);
            }
        }
        let store = SpillStore::open_with_faults(config, &faults).unwrap();
        let is_direct = !matches!(mode, Mode::Buffered) && allows_direct_io(folder.path());
        // Closing the probe's ring interrupts the thread that used it, so it has a thread of its own.
        static IO_URING: LazyLock<bool> =
            LazyLock::new(|| thread::spawn(allows_io_uring).join().unwrap());
        let uses_io_uring = matches!(mode, Mode::IoUring | Mode::Cached) && is_direct && *IO_URING;
        let io_mode = if uses_io_uring { IoMode::IoUring } else { IoMode::Threads };
        assert_eq!((store.io_mode(), store.is_direct()), (io_mode, is_direct));
        Self { store, faults, folder }
    }

    pub fn space(&self) -> SpillSpace {
        self.store.quota(None).space()
    }

    /// Checks that no quota, descriptor or file is left.
    #[track_caller]
    pub fn assert_empty(&self) {
        self.store.wait_idle();
        assert_eq!((self.store.used_bytes(), self.store.open_files()), (0, 0));
        assert_eq!(open_files_in(self.folder.path()), [] as [PathBuf; 0]);
        assert_eq!(fs::read_dir(&self.folder).unwrap().count(), 0);
    }

    /// What the store's one open file holds, once all writes have ended.
    pub fn on_disk(&self) -> Vec<u8> {
        self.store.wait_idle();
        fs::read(self.file()).unwrap()
    }

    /// A path to the store's one open file.
    pub fn file(&self) -> PathBuf {
        let [file] = open_files_in(self.folder.path()).try_into().unwrap();
        file
    }
}

pub fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn folder_in_ram() -> TempDir {
    let folder = tempfile::tempdir_in("/dev/shm").expect("this test needs a writable /dev/shm");
    assert!(is_tmpfs(folder.path()), "this test needs /dev/shm to be a tmpfs");
    folder
}

/// Whether the system itself allows direct I/O in `folder`, found without the store.
fn allows_direct_io(folder: &Path) -> bool {
    let file = tempfile::tempfile_in(folder).unwrap();
    let found = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).unwrap();
    let is_only_emulated =
        found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 && found.stx_dio_offset_align == 0;
    !is_tmpfs(folder) && !is_only_emulated && fcntl_setfl(&file, OFlags::DIRECT).is_ok()
}

fn allows_io_uring() -> bool {
    io_uring::IoUring::new(2)
        .is_ok_and(|ring| ring.params().is_feature_ext_arg() && ring.submit().is_ok())
}

pub fn is_tmpfs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type == 0x0102_1994)
}

/// Settings under which no measurement decides where a block goes, or how large it is.
pub fn plain() -> SpillConfig {
    SpillConfig { io: IoChoice::Direct, compression: Compression::None, ..SpillConfig::default() }
}

pub fn config_for(folder: &Path) -> SpillConfig {
    SpillConfig { directories: vec![folder.into()], allow_ram: true, ..plain() }
}

/// This process's descriptors for files in `folder`, as paths under `/proc`.
pub fn open_files_in(folder: &Path) -> Vec<PathBuf> {
    let folder = folder.canonicalize().unwrap();
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    descriptors.filter(|fd| fs::read_link(fd).is_ok_and(|to| to.starts_with(&folder))).collect()
}

/// The bytes of `file` that are in the page cache, and those of them that are not on disk yet.
pub fn page_cache_bytes(file: &Path) -> (usize, usize) {
    const SYS_CACHESTAT: libc::c_long = 451;

    let file = fs::File::open(file).unwrap();
    let (whole_file, mut pages) = ([0u64; 2], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
    let status = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &raw const whole_file, &raw mut pages, 0)
    };
    assert_eq!(status, 0, "this test needs cachestat (Linux 6.5): {}", io::Error::last_os_error());
    let [cached, dirty, writing_back, ..] = pages.map(|n| n as usize * rustix::param::page_size());
    (cached, dirty + writing_back)
}

/// Bytes that do not compress.
pub fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Bytes that compress well, and are quick to make.
pub fn pattern(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = noise(rng, 251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub fn patterns(rng: &mut Rng, count: usize, len: usize) -> Vec<Vec<u8>> {
    (0..count).map(|_| pattern(rng, len)).collect()
}

pub fn block(bytes: &[u8]) -> Block {
    let mut block = Block::try_with_capacity(bytes.len()).unwrap();
    assert!(block.append([bytes]));
    block
}

pub fn write(space: &SpillSpace, blocks: &[Vec<u8>]) -> Result<SpillStream, SpillError> {
    let mut stream = SpillStream::default();
    blocks.iter().try_for_each(|bytes| stream.append(space, block(bytes)))?;
    Ok(stream)
}

/// Reads until the end or an error, checking each block. Returns how many there were.
#[track_caller]
pub fn read_prefix(reader: &mut SpillReader, expected: &[Vec<u8>]) -> (usize, Option<SpillError>) {
    let mut count = 0;
    loop {
        match block_on(reader.next_block()) {
            Ok(Some(block)) => assert!(*block == *expected[count], "block {count} differs"),
            end => return (count, end.err()),
        }
        count += 1;
    }
}

#[track_caller]
pub fn assert_reads(mut reader: SpillReader, expected: &[Vec<u8>]) {
    let (count, error) = read_prefix(&mut reader, expected);
    assert!(error.is_none(), "{error:?}");
    assert_eq!(count, expected.len());
}

#[track_caller]
pub fn assert_round_trip(space: &SpillSpace, blocks: &[Vec<u8>]) {
    assert_reads(write(space, blocks).unwrap().into_reader(space, 2), blocks);
}

/// Counts how often it is woken.
#[derive(Default)]
pub struct Wakes(AtomicUsize);

impl Wakes {
    pub fn new() -> (Arc<Self>, Waker) {
        let wakes = Arc::new(Self::default());
        (Arc::clone(&wakes), wakes.into())
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}
