//! What a decision does to the world outside: wake-ups and `tracing` events.
//!
//! Both run a host's code, so they are gathered under the lock and carried out after it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::error::MemoryError;
use crate::history::{EndedTask, Recorder};
use crate::task::Task;
use crate::text::Printable;

/// Something that happened to one task.
pub(crate) enum Event {
    Queued { reason: &'static str },
    Paused { requested_bytes: usize, reason: &'static str },
    Resumed { waited: Duration },
    AskedToSpill { tracker: Arc<str>, bytes: usize, reason: &'static str },
    Cancelled(MemoryError),
    Ended(Box<EndedTask>),
}

#[derive(Default)]
pub(crate) struct Effects {
    wakers: Vec<Waker>,
    events: Vec<(u64, Arc<str>, Event)>,
}

impl Effects {
    pub(crate) fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.wakers.extend(wakers);
    }

    pub(crate) fn record(&mut self, task: &Task, event: Event) {
        self.events.push((task.id, Arc::clone(&task.label), event));
    }

    /// Runs no host code, so it is done under the lock, in the order that decisions were made.
    pub(crate) fn note_in(&self, history: &mut Recorder) {
        for (id, label, event) in &self.events {
            history.note_event(*id, label, event, Instant::now());
        }
    }

    pub(crate) fn carry_out(self) {
        self.wakers.into_iter().for_each(Waker::wake);
        for (id, label, event) in self.events {
            let task = Printable(&label);
            match event {
                Event::Queued { reason } => tracing::info!(%task, id, reason, "queued"),
                Event::Paused { requested_bytes, reason } => {
                    tracing::debug!(%task, id, requested_bytes, reason, "paused");
                }
                Event::Resumed { waited } => tracing::debug!(%task, id, ?waited, "resumed"),
                Event::AskedToSpill { tracker, bytes, reason } => {
                    let tracker = Printable(&tracker);
                    tracing::debug!(%task, id, %tracker, bytes, reason, "asked to spill");
                }
                Event::Cancelled(error) => tracing::warn!(%task, id, reason = %error, "cancelled"),
                Event::Ended(ended) => ended.audit(&label),
            }
        }
    }
}
