//! Memory that its owner can give back on request, usually by spilling it.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ScopeHandle;
use crate::account::{MAX_REPORTED_BYTES, untracked};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::task::RevocableCore;

/// Links a holder of revocable memory to the scheduler that decides who must give some up.
///
/// The holder publishes how much it could free, and watches for a request even while it waits for
/// something else. The scheduler only sets the request; when and how to free is the holder's
/// business. The driver does all of this for its operators.
pub struct Revocable {
    handle: Arc<ScopeHandle>,
    core: Arc<RevocableCore>,
    id: u64,
}

impl Revocable {
    pub(super) fn new(handle: &Arc<ScopeHandle>) -> Self {
        untracked(|| {
            let core = Arc::new(RevocableCore {
                scope: Arc::clone(&handle.scope),
                bytes: AtomicUsize::new(0),
                requested_bytes: AtomicUsize::new(0),
                freeing_bytes: AtomicUsize::new(0),
                is_last_resort: AtomicBool::new(false),
                waker: Mutex::new(None),
            });
            Self { handle: Arc::clone(handle), id: handle.arbiter.add_holder(&core), core }
        })
    }

    /// Marks memory that saves more than it costs, such as a filter that keeps rows from being spilled.
    /// It is asked for last, and never for an optional reservation or ahead of need.
    pub fn set_last_resort(&self) {
        self.core.is_last_resort.store(true, SeqCst);
    }

    /// Publishes how many bytes a revocation could free now.
    pub fn set_bytes(&self, bytes: usize) {
        let bytes = bytes.min(MAX_REPORTED_BYTES);
        if self.core.bytes.load(SeqCst) != bytes && self.core.bytes.swap(bytes, SeqCst) < bytes {
            self.handle.arbiter.notify(&self.core.scope.task);
        }
    }

    /// Publishes how many bytes are on their way to disk without a request. They count as freed, so
    /// set this before [`set_bytes`](Self::set_bytes) drops them, and clear it after they are gone.
    pub fn set_freeing_bytes(&self, bytes: usize) {
        let (freeing, bytes) = (&self.core.freeing_bytes, bytes.min(MAX_REPORTED_BYTES));
        if freeing.load(SeqCst) != bytes && freeing.swap(bytes, SeqCst) > bytes {
            self.handle.arbiter.notify(&self.core.scope.task);
        }
    }

    /// How many bytes the scheduler asks for, if it does. It stands until [`finish`](Self::finish).
    pub fn request(&self) -> Option<usize> {
        Some(self.core.requested_bytes.load(SeqCst)).filter(|&bytes| bytes > 0)
    }

    /// Like [`request`](Self::request), and wakes `cx` when one is made.
    pub fn poll_request(&self, cx: &mut Context<'_>) -> Poll<usize> {
        // The scheduler sets the request and then takes this lock, so one side sees the other.
        let _previous = self.core.waker.lock().replace(cx.waker().clone());
        self.request().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends a revocation, once its memory is really free, and serves whoever waits for it.
    pub fn finish(&self, still_revocable_bytes: usize) {
        let bytes = still_revocable_bytes.min(MAX_REPORTED_BYTES);
        self.handle.arbiter.finish_revocation(&self.core, bytes);
    }
}

impl Drop for Revocable {
    fn drop(&mut self) {
        self.handle.arbiter.remove_holder(&self.core.scope.task, self.id);
    }
}

impl fmt::Debug for Revocable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Revocable")
            .field("bytes", &self.core.bytes.load(SeqCst))
            .field("request", &self.request())
            .finish()
    }
}
