//! Memory that its owner can give back on request, usually by spilling it.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::scope::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::tracker::Node;

pub(crate) struct RevocableState {
    pub(crate) node: Arc<Node>,
    pub(crate) bytes: AtomicUsize,
    /// Zero while there is no request.
    pub(crate) requested_bytes: AtomicUsize,
    pub(crate) is_last_resort: AtomicBool,
    pub(crate) waker: Mutex<Option<Waker>>,
}

/// Links a holder of revocable memory to the scheduler that decides who must give some up.
///
/// The holder publishes how much it could free, and watches for a request even while it waits for
/// something else. The scheduler only sets the request; when and how to free is the holder's
/// business. The driver does all of this for its operators.
pub struct Revocable {
    state: Arc<RevocableState>,
    id: u64,
}

impl Revocable {
    pub(crate) fn new(node: &Arc<Node>) -> Self {
        untracked(|| {
            let state = Arc::new(RevocableState {
                node: Arc::clone(node),
                bytes: AtomicUsize::new(0),
                requested_bytes: AtomicUsize::new(0),
                is_last_resort: AtomicBool::new(false),
                waker: Mutex::new(None),
            });
            let id = node.task.manager.next_id();
            node.task.manager.state.lock().revocables.insert(id, Arc::clone(&state));
            Self { state, id }
        })
    }

    /// Marks memory that saves more than it costs, such as a filter that keeps rows from being spilled.
    /// It is asked for last, and never for an optional reservation or ahead of need.
    pub fn set_last_resort(&self) {
        self.state.is_last_resort.store(true, SeqCst);
    }

    /// Publishes how many bytes a revocation could free now.
    pub fn set_bytes(&self, bytes: usize) {
        let bytes = bytes.min(crate::account::UNLIMITED >> 10);
        if self.state.bytes.load(SeqCst) != bytes && self.state.bytes.swap(bytes, SeqCst) < bytes {
            self.state.node.task.manager.notify();
        }
    }

    /// How many bytes the scheduler asks for, if it does. It stands until [`finish`](Self::finish).
    pub fn request(&self) -> Option<usize> {
        Some(self.state.requested_bytes.load(SeqCst)).filter(|&bytes| bytes > 0)
    }

    /// Like [`request`](Self::request), and wakes `cx` when one is made.
    pub fn poll_request(&self, cx: &mut Context<'_>) -> Poll<usize> {
        // The scheduler sets the request and then takes this lock, so one side sees the other.
        let _previous = self.state.waker.lock().replace(cx.waker().clone());
        self.request().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends a revocation, once its memory is really free, and serves whoever waits for it.
    pub fn finish(&self, still_revocable_bytes: usize) {
        let manager = &self.state.node.task.manager;
        let bytes = still_revocable_bytes.min(crate::account::UNLIMITED >> 10);
        // Under the lock, or a round could see neither the spill nor what is left to spill.
        manager.decide(|_, _| {
            self.state.bytes.store(bytes, SeqCst);
            self.state.requested_bytes.store(0, SeqCst);
        });
        manager.notify();
    }
}

impl Drop for Revocable {
    fn drop(&mut self) {
        let manager = &self.state.node.task.manager;
        untracked(|| manager.state.lock().revocables.remove(&self.id));
        manager.notify();
    }
}

impl fmt::Debug for Revocable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Revocable")
            .field("bytes", &self.state.bytes.load(SeqCst))
            .field("request", &self.request())
            .finish()
    }
}
