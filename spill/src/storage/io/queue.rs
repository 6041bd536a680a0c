//! Jobs that wait for an I/O thread, and the rule for waking one.
//!
//! A transfer costs a wake-up and a system call whatever its size, on cores that queries want. So
//! writes linger until there is a batch of them, someone waits for one, or a millisecond has
//! passed. Reads never linger.
//!
//! A thread with nothing to do first *dozes*: it will look again by itself before a new write is
//! overdue, so only a batch or a read wakes it. If it then finds nothing, it *sleeps*.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, MutexGuard};

use super::Job;
use crate::lock::Mutex;
use crate::storage::faults::SpillFaults;

const BATCH_BYTES: usize = 256 << 10;
pub(super) const LINGER: Duration = Duration::from_millis(1);
/// Longer transfers are no cheaper per byte, and hold all their memory until the end.
const MAX_MERGED_BYTES: usize = 512 << 10;

pub(in crate::storage) struct Queue {
    state: Mutex<State>,
    work: Condvar,
    idle: Condvar,
    pub(super) faults: SpillFaults,
}

#[derive(Default)]
struct State {
    reads: VecDeque<Job>,
    writes: VecDeque<Job>,
    write_bytes: usize,
    /// Someone waits for a write that is in the queue.
    hurried: bool,
    /// Jobs queued or in flight.
    unfinished: usize,
    closed: bool,
    /// Blocking threads that doze on `work`.
    dozing: usize,
    /// The ring's thread while it rests, and the eventfd that wakes it.
    resting_ring: Option<(Rest, Arc<OwnedFd>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rest {
    Doze,
    Sleep,
}

/// What an I/O thread should do next.
pub(super) enum Next {
    /// Transfer these, which are neighbours in one file and go the same way.
    Run(Vec<Job>),
    Rest(Rest),
    Stop,
}

impl Queue {
    pub fn new(faults: SpillFaults) -> Self {
        Self { state: Mutex::default(), work: Condvar::new(), idle: Condvar::new(), faults }
    }

    pub fn push(&self, jobs: impl IntoIterator<Item = Job>) {
        let mut state = self.state.lock();
        for job in jobs {
            state.unfinished += 1;
            if job.is_write() {
                state.write_bytes += job.entry.disk_bytes();
                state.writes.push_back(job);
            } else {
                state.reads.push_back(job);
            }
        }
        self.wake_if_needed(state);
    }

    /// Stops the writes now queued from lingering.
    pub fn hurry(&self) {
        let mut state = self.state.lock();
        state.hurried = !state.writes.is_empty();
        self.wake_if_needed(state);
    }

    /// Tells the threads to end once every job has.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.wake_if_needed(state);
    }

    pub fn wait_idle(&self) {
        self.hurry();
        self.idle.wait_while(&mut self.state.lock(), |state| state.unfinished > 0);
    }

    /// Counts `jobs` as ended.
    pub(super) fn finished(&self, jobs: usize) {
        let mut state = self.state.lock();
        state.unfinished -= jobs;
        if state.unfinished == 0 {
            self.idle.notify_all();
        }
    }

    /// For a blocking thread: waits for jobs, or returns `None` when the thread should end.
    pub(super) fn next_blocking(&self) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        // This may be the ring's thread, after its ring failed.
        state.resting_ring = None;
        let mut has_dozed = false;
        loop {
            match self.next(&mut state, has_dozed) {
                Next::Run(jobs) => {
                    // This thread is about to block, so what is left needs another.
                    self.wake_if_needed(state);
                    return Some(jobs);
                }
                Next::Rest(Rest::Doze) if state.dozing == 0 => {
                    state.dozing += 1;
                    has_dozed = self.work.wait_for(&mut state, LINGER).timed_out();
                    state.dozing -= 1;
                }
                Next::Rest(_) => self.work.wait(&mut state),
                Next::Stop => {
                    self.work.notify_all();
                    return None;
                }
            }
        }
    }

    /// For the ring's thread. If it is told to rest, `bell` is rung when it is needed.
    pub(super) fn next_for_ring(&self, has_dozed: bool, bell: &Arc<OwnedFd>) -> Next {
        let mut state = self.state.lock();
        let next = self.next(&mut state, has_dozed);
        state.resting_ring = match next {
            Next::Rest(rest) => Some((rest, Arc::clone(bell))),
            _ => None,
        };
        next
    }

    fn next(&self, state: &mut State, has_dozed: bool) -> Next {
        let read = state.reads.front().map(|job| job.queued_at);
        let write = (state.writes.front().map(|job| job.queued_at))
            .filter(|since| state.writes_are_urgent() || since.elapsed() >= LINGER);
        match (read, write) {
            (None, None) if state.closed => Next::Stop,
            (None, None) if has_dozed && state.writes.is_empty() => Next::Rest(Rest::Sleep),
            (None, None) => Next::Rest(Rest::Doze),
            (Some(read), write) if write.is_none_or(|write| read <= write) => {
                Next::Run(self.take_neighbours(&mut state.reads).0)
            }
            _ => {
                let (jobs, bytes) = self.take_neighbours(&mut state.writes);
                state.write_bytes -= bytes;
                state.hurried &= !state.writes.is_empty();
                Next::Run(jobs)
            }
        }
    }

    /// The first of `jobs` and those that follow it on disk, with their total size.
    fn take_neighbours(&self, jobs: &mut VecDeque<Job>) -> (Vec<Job>, usize) {
        self.faults.on_dispatch(jobs);
        let (mut count, mut bytes) = (1, jobs[0].entry.disk_bytes());
        while let Some(next) = jobs.get(count)
            && jobs[count - 1].adjoins(next)
            && bytes + next.entry.disk_bytes() <= MAX_MERGED_BYTES
        {
            count += 1;
            bytes += next.entry.disk_bytes();
        }
        (jobs.drain(..count).collect(), bytes)
    }

    fn wake_if_needed(&self, mut state: MutexGuard<'_, State>) {
        let urgent = state.closed || !state.reads.is_empty() || state.writes_are_urgent();
        if !urgent && (state.writes.is_empty() || state.dozing > 0) {
            return;
        }
        let ring = state.resting_ring.take_if(|(rest, _)| urgent || *rest == Rest::Sleep);
        drop(state);
        match ring {
            // It fails only when the count is full, and then the bell is ringing anyway.
            Some((_, bell)) => drop(rustix::io::write(&bell, &1u64.to_ne_bytes())),
            // No system call unless a thread waits.
            None => drop(self.work.notify_one()),
        }
    }
}

impl State {
    fn writes_are_urgent(&self) -> bool {
        self.hurried || self.write_bytes >= BATCH_BYTES
    }
}
