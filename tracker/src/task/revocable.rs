//! A holder of revocable memory: what it could free, and what it has been asked to.

use std::sync::Arc;
use std::task::Waker;

use super::scope::Scope;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicBool, AtomicUsize};

pub(crate) struct RevocableCore {
    pub(crate) scope: Arc<Scope>,
    pub(crate) bytes: AtomicUsize,
    /// Zero while there is no request.
    pub(crate) requested_bytes: AtomicUsize,
    /// What it is writing to disk unasked.
    pub(crate) freeing_bytes: AtomicUsize,
    pub(crate) is_last_resort: AtomicBool,
    pub(crate) waker: Mutex<Option<Waker>>,
}

impl RevocableCore {
    /// What it is about to free, on request or not.
    pub(crate) fn coming_bytes(&self) -> usize {
        self.requested_bytes.load(SeqCst).max(self.freeing_bytes.load(SeqCst))
    }
}
