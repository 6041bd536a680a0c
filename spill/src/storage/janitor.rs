//! The thread that gives space back to the file system.
//!
//! Freeing disk blocks is slow on file systems mounted with `discard`, so neither queries nor I/O
//! threads do it. An empty file is closed at once. Holes are punched late and slowly: that locks
//! a file which is still in use, and most free space is soon reused or closed with its file.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use memweir_tracker::untracked;

use super::disk::Disk;

const TRIM_DELAY: Duration = Duration::from_secs(5);
/// The janitor rests this many times as long as each hole took.
const TRIM_REST: u32 = 9;

enum Chore {
    Close(File),
    Trim,
    /// Do everything now, then drop the sender.
    Settle(Sender<()>),
    Stop,
}

/// Hands work to the janitor's thread.
pub(super) struct Janitor(Sender<Chore>);

/// The work handed to the janitor's thread.
pub(super) struct Chores(Receiver<Chore>);

impl Janitor {
    pub fn new() -> (Self, Chores) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Chores(receiver))
    }

    pub fn close(&self, file: File) {
        self.send(Chore::Close(file));
    }

    pub fn trim_later(&self) {
        self.send(Chore::Trim);
    }

    /// Blocks until all space that can go back to the file system has.
    pub fn settle(&self) {
        untracked(|| {
            let (done, wait) = mpsc::channel();
            self.send(Chore::Settle(done));
            let _ = wait.recv();
        });
    }

    pub fn stop(&self) {
        self.send(Chore::Stop);
    }

    fn send(&self, chore: Chore) {
        // Once the thread has stopped, the chore comes back and is dropped, which closes its file.
        untracked(|| drop(self.0.send(chore)));
    }
}

impl Chores {
    /// The body of the janitor's thread.
    pub fn run(self, disk: &Disk) {
        let mut trim_at: Option<Instant> = None;
        let mut settling = Vec::new();
        loop {
            let chore = match trim_at {
                _ if !settling.is_empty() => self.0.try_recv().ok(),
                Some(at) => self.0.recv_timeout(at.saturating_duration_since(Instant::now())).ok(),
                None => self.0.recv().ok(),
            };
            match chore {
                Some(Chore::Close(file)) => {
                    drop(file);
                    disk.files.open.fetch_sub(1, Relaxed);
                }
                Some(Chore::Trim) => trim_at = trim_at.or(Some(Instant::now() + TRIM_DELAY)),
                Some(Chore::Settle(done)) => settling.push(done),
                Some(Chore::Stop) => return,
                None => {
                    let started = Instant::now();
                    if disk.trim_step() {
                        trim_at = Some(Instant::now() + started.elapsed() * TRIM_REST);
                    } else {
                        trim_at = None;
                        settling.clear();
                    }
                }
            }
        }
    }
}
