//! Keeps a query for those of its partitions that have yet to be executed, unless the host gives up.

use std::sync::{Arc, Weak};

use datafusion::common::{Result, exec_datafusion_err};
use memweir::Lock;

/// The plan holds it for each such partition, so it is gone once all have been executed.
#[derive(Debug)]
pub(crate) struct Attempt<T>(Lock<State<T>>);

#[derive(Debug)]
struct State<T> {
    /// Let go of when a stream has been cut short and no other is open. The plan may be kept for long.
    query: Option<T>,
    open_streams: usize,
    is_cut_short: bool,
}

impl<T: Clone> Attempt<T> {
    pub(crate) fn new(query: T) -> Arc<Self> {
        Arc::new(Self(Lock::new(State {
            query: Some(query),
            open_streams: 0,
            is_cut_short: false,
        })))
    }

    /// The query, for one more stream. A new one would give rows again that another partition has given.
    pub(crate) fn open(self: Arc<Self>) -> Result<(T, OpenStream<T>)> {
        let mut state = self.0.lock();
        let query = state.query.clone().ok_or_else(|| {
            exec_datafusion_err!(
                "the query ended when another of its partitions was dropped unfinished"
            )
        })?;
        state.open_streams += 1;
        Ok((query, OpenStream { attempt: Arc::downgrade(&self), is_finished: false }))
    }
}

pub(crate) struct OpenStream<T> {
    attempt: Weak<Attempt<T>>,
    is_finished: bool,
}

impl<T> OpenStream<T> {
    pub(crate) fn finish(mut self) {
        self.is_finished = true;
    }
}

impl<T> Drop for OpenStream<T> {
    fn drop(&mut self) {
        let Some(attempt) = self.attempt.upgrade() else { return };
        // Ending a query takes other locks, so it happens after this one is released.
        let _abandoned = {
            let state = &mut *attempt.0.lock();
            state.open_streams -= 1;
            state.is_cut_short |= !self.is_finished;
            state.query.take_if(|_| state.is_cut_short && state.open_streams == 0)
        };
    }
}
