//! One disk's requests that wait for an I/O thread, and the rule for waking one.
//!
//! A transfer costs a wake-up and a system call whatever its size. So writes linger until there is
//! a batch of them, someone waits for one, or a millisecond has passed. Reads never linger.
//!
//! While writes linger, and just after any work, one idle thread waits with a timeout. A new write
//! then needs no wake-up, since that thread looks at the queue again by itself.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar};
use std::task::Waker;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use memweir_tracker::Lock;

use super::request::{Direction, Request};
use crate::storage::disk::Pace;
use crate::storage::faults::SpillFaults;

const BATCH_BYTES: usize = 256 << 10;
const LINGER: Duration = Duration::from_millis(1);
/// Longer transfers are no cheaper per byte, and hold all their memory until the end.
const MAX_MERGED_BYTES: usize = 512 << 10;

pub(crate) struct Queue {
    state: Lock<State>,
    all_finished: Condvar,
    pub pace: Arc<Lock<Pace>>,
    pub(super) faults: SpillFaults,
}

#[derive(Default)]
struct State {
    reads: VecDeque<Request>,
    writes: VecDeque<Request>,
    write_bytes: usize,
    /// Someone waits for a write that is in the queue.
    hurried: bool,
    /// Requests queued or in flight.
    unfinished: usize,
    /// Someone waits on `all_finished`. Notifying costs a system call even if nobody does.
    is_awaited: bool,
    closed: bool,
    /// When a transfer last began or ended.
    active_at: Option<Instant>,
    /// The threads that were told to wait, each with its timeout.
    idle: Vec<(ThreadId, Option<Duration>, Waker)>,
}

/// What an I/O thread should do next.
pub(super) enum Next {
    /// Transfer these, which are neighbours in one file and have one direction.
    Transfer(Vec<Request>),
    /// Wait for the thread's waker, or for this timeout.
    Wait(Option<Duration>),
    /// End, once its transfers in flight have.
    Stop,
}

impl Queue {
    pub(super) fn new(faults: SpillFaults) -> Self {
        Self { state: Lock::default(), all_finished: Condvar::new(), pace: Arc::default(), faults }
    }

    pub fn push(&self, requests: impl IntoIterator<Item = Request>) {
        self.update(|state| {
            for request in requests {
                state.unfinished += 1;
                if request.direction == Direction::Write {
                    state.write_bytes += request.place.bytes;
                    state.writes.push_back(request);
                } else {
                    state.reads.push_back(request);
                }
            }
        });
    }

    /// Stops the writes now queued from lingering.
    pub fn hurry(&self) {
        self.update(|state| state.hurried = !state.writes.is_empty());
    }

    /// Tells the threads to end once every request has.
    pub(super) fn close(&self) {
        self.update(|state| state.closed = true);
    }

    pub fn wait_idle(&self) {
        self.hurry();
        drop(self.all_finished.wait_while(self.state.lock(), |state| {
            state.is_awaited |= state.unfinished > 0;
            state.unfinished > 0
        }));
    }

    /// Counts `requests` as ended.
    pub(super) fn finished(&self, requests: usize) {
        let mut state = self.state.lock();
        state.unfinished -= requests;
        state.active_at = Some(Instant::now());
        if state.unfinished == 0 && mem::take(&mut state.is_awaited) {
            self.all_finished.notify_all();
        }
    }

    /// Tells the calling I/O thread what to do. `waker` must end the wait that it may be given.
    pub(super) fn next(&self, waker: &Waker) -> Next {
        let this_thread = thread::current().id();
        // If this thread takes work or stops, `update` wakes another for what is left.
        self.update(|state| {
            state.idle.retain(|(thread, ..)| *thread != this_thread);
            let read = state.reads.front().map(|request| request.created_at);
            let write = (state.writes.front().map(|request| request.created_at))
                .filter(|since| state.writes_are_urgent() || since.elapsed() >= LINGER);
            let requests = match (read, write) {
                (None, None) if state.closed => return Next::Stop,
                (None, None) => {
                    let is_active = state.active_at.is_some_and(|at| at.elapsed() < LINGER);
                    let expects_work = is_active || !state.writes.is_empty();
                    let timeout = (expects_work && !state.has_timed_waiter()).then_some(LINGER);
                    state.idle.push((this_thread, timeout, waker.clone()));
                    return Next::Wait(timeout);
                }
                (Some(read), write) if write.is_none_or(|write| read <= write) => {
                    self.take_neighbours(&mut state.reads).0
                }
                _ => {
                    let (requests, bytes) = self.take_neighbours(&mut state.writes);
                    state.write_bytes -= bytes;
                    state.hurried &= !state.writes.is_empty();
                    requests
                }
            };
            state.active_at = Some(Instant::now());
            Next::Transfer(requests)
        })
    }

    /// The first of `requests` and those that follow it on disk, with their total size.
    fn take_neighbours(&self, requests: &mut VecDeque<Request>) -> (Vec<Request>, usize) {
        self.faults.on_dispatch(requests);
        let (mut count, mut bytes) = (1, requests[0].place.bytes);
        while let Some(next) = requests.get(count)
            && requests[count - 1].adjoins(next)
            && bytes + next.place.bytes <= MAX_MERGED_BYTES
        {
            count += 1;
            bytes += next.place.bytes;
        }
        (requests.drain(..count).collect(), bytes)
    }

    /// Changes the state, and then wakes one idle thread if the queue needs it.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_urgent = state.closed || !state.reads.is_empty() || state.writes_are_urgent();
        if (is_urgent || !(state.writes.is_empty() || state.has_timed_waiter()))
            && let Some((.., waker)) = state.idle.pop()
        {
            drop(state);
            waker.wake();
        }
        result
    }
}

impl State {
    fn writes_are_urgent(&self) -> bool {
        self.hurried || self.write_bytes >= BATCH_BYTES
    }

    fn has_timed_waiter(&self) -> bool {
        self.idle.iter().any(|(_, timeout, _)| timeout.is_some())
    }
}
