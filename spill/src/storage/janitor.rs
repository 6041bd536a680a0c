//! The thread that gives space back to the file system.
//!
//! Freeing disk blocks is slow on file systems mounted with `discard`, so neither queries nor I/O
//! threads do it. An empty file is closed at once. Holes are punched late and slowly: that locks
//! a file which is still in use, and most free space is soon reused or closed with its file.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memweir_tracker::untracked;

use super::disk::Disk;
use super::file::Files;
use super::{SpillError, io};

const TRIM_DELAY: Duration = Duration::from_secs(5);
/// The janitor rests this many times as long as each hole took.
const TRIM_REST: u32 = 9;

enum Chore {
    Close(File, Arc<Files>),
    Trim(Weak<Disk>),
    /// Do everything now, then drop the sender.
    Settle(Sender<()>),
}

/// Hands work to the janitor's thread, which ends with the last clone.
#[derive(Clone)]
pub(super) struct Janitor(Sender<Chore>);

impl Janitor {
    pub fn start() -> Result<Self, SpillError> {
        let (sender, chores) = mpsc::channel();
        io::spawn("memweir-janitor", move || run(&chores))?;
        Ok(Self(sender))
    }

    /// Closes `file`, which is one of `files`.
    pub fn close(&self, file: File, files: &Arc<Files>) {
        self.send(Chore::Close(file, Arc::clone(files)));
    }

    pub fn trim_later(&self, disk: &Arc<Disk>) {
        self.send(Chore::Trim(Arc::downgrade(disk)));
    }

    /// Blocks until all space that can go back to the file system has.
    pub fn settle(&self) {
        untracked(|| {
            let (done, wait) = mpsc::channel();
            self.send(Chore::Settle(done));
            let _ = wait.recv();
        });
    }

    fn send(&self, chore: Chore) {
        // The thread outlives every sender, so this cannot fail.
        untracked(|| drop(self.0.send(chore)));
    }
}

/// The body of the janitor's thread.
fn run(chores: &Receiver<Chore>) {
    let mut untrimmed = VecDeque::new();
    let mut trim_at: Option<Instant> = None;
    let mut settling = Vec::new();
    loop {
        let chore = match trim_at {
            _ if !settling.is_empty() => chores.recv_timeout(Duration::ZERO),
            Some(at) => chores.recv_timeout(at.saturating_duration_since(Instant::now())),
            None => chores.recv().map_err(RecvTimeoutError::from),
        };
        match chore {
            Ok(Chore::Close(file, files)) => {
                drop(file);
                files.open.fetch_sub(1, Relaxed);
            }
            Ok(Chore::Trim(disk)) => {
                untrimmed.push_back(disk);
                trim_at = trim_at.or(Some(Instant::now() + TRIM_DELAY));
            }
            Ok(Chore::Settle(done)) => settling.push(done),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => match untrimmed.pop_front() {
                Some(disk) => {
                    let started = Instant::now();
                    if disk.upgrade().is_some_and(|disk| disk.trim_step()) {
                        untrimmed.push_back(disk);
                    }
                    trim_at = Some(Instant::now() + started.elapsed() * TRIM_REST);
                }
                None => {
                    trim_at = None;
                    settling.clear();
                }
            },
        }
    }
}
