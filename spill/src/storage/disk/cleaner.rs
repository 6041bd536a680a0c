//! The thread that gives one disk's space back to the file system, and page cache to the container.
//!
//! Freeing disk blocks is slow on file systems mounted with `discard`, so neither queries nor I/O
//! threads do it. Holes are punched late and slowly: that locks
//! a file which is still in use, and most free space is soon reused or closed with its file.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use memweir_tracker::untracked;

use super::cache::MEASURE_INTERVAL;
use crate::storage::{SpillError, thread};

const TRIM_DELAY: Duration = Duration::from_secs(5);
/// After each step of a trim, the thread pauses this many times as long as the step took.
const TRIM_PAUSE: u32 = 9;

/// Returns whether it is to be called again.
type Step = Box<dyn Fn() -> bool + Send>;
/// The same, and it is told whether a flush is waiting for space.
type WatchStep = Box<dyn Fn(bool) -> bool + Send>;

enum Job {
    Close(Box<dyn FnOnce() + Send>),
    Trim(Step),
    Watch(WatchStep),
    /// Finish all other jobs without pauses, then drop the sender.
    Flush(Sender<()>),
}

/// Sends jobs to the cleaner's thread, which ends with the last clone.
#[derive(Clone)]
pub(crate) struct Cleaner(Sender<Job>);

impl Cleaner {
    pub fn start() -> Result<Self, SpillError> {
        let (sender, jobs) = mpsc::channel();
        thread::spawn("memweir-cleaner", move || serve(&jobs)).map(|()| Self(sender))
    }

    pub(super) fn close_now(&self, close: impl FnOnce() + Send + 'static) {
        untracked(|| _ = self.0.send(Job::Close(Box::new(close))));
    }

    /// After a delay, calls `step` until it returns `false`.
    pub(super) fn trim_later(&self, step: impl Fn() -> bool + Send + 'static) {
        untracked(|| _ = self.0.send(Job::Trim(Box::new(step))));
    }

    /// Calls `step` whenever spare memory is due to be measured and at each flush, until it returns `false`.
    pub(super) fn watch(&self, step: impl Fn(bool) -> bool + Send + 'static) {
        untracked(|| _ = self.0.send(Job::Watch(Box::new(step))));
    }

    /// Blocks until all space that can go back to the file system has.
    pub fn flush(&self) {
        untracked(|| {
            let (done, wait) = mpsc::channel();
            _ = self.0.send(Job::Flush(done));
            _ = wait.recv();
        });
    }
}

fn serve(jobs: &Receiver<Job>) {
    let (mut trims, mut watches, mut flushes) =
        (VecDeque::new(), Vec::<WatchStep>::new(), Vec::new());
    let (mut trim_at, mut watch_at) = (None::<Instant>, Instant::now());
    loop {
        if Instant::now() >= watch_at {
            watches.retain(|step| step(!flushes.is_empty()));
            watch_at = Instant::now() + MEASURE_INTERVAL;
        }
        let due_at = trim_at.into_iter().chain(watches.first().map(|_| watch_at)).min();
        let job = match due_at {
            _ if !flushes.is_empty() => jobs.recv_timeout(Duration::ZERO),
            Some(at) => jobs.recv_timeout(at.saturating_duration_since(Instant::now())),
            None => jobs.recv().map_err(RecvTimeoutError::from),
        };
        match job {
            Ok(Job::Close(close)) => close(),
            Ok(Job::Trim(step)) => {
                trims.push_back(step);
                trim_at = trim_at.or(Some(Instant::now() + TRIM_DELAY));
            }
            Ok(Job::Watch(step)) => watches.push(step),
            Ok(Job::Flush(done)) => {
                flushes.push(done);
                watch_at = Instant::now();
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) if flushes.is_empty() && due_at != trim_at => {}
            Err(RecvTimeoutError::Timeout) => match trims.pop_front() {
                Some(step) => {
                    let started = Instant::now();
                    trims.extend(step().then_some(step));
                    trim_at = Some(Instant::now() + started.elapsed() * TRIM_PAUSE);
                }
                None => (trim_at, flushes) = (None, Vec::new()),
            },
        }
    }
}
