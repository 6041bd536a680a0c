//! What a decision does to the world outside: wake-ups and `tracing` events.
//!
//! Both run a host's code, so they are gathered under the lock and carried out after it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::error::MemoryError;
use crate::task::TaskCore;
use crate::text::Printable;

/// Something that happened to one task.
pub(crate) enum Event {
    Queued { reason: &'static str },
    Paused { requested_bytes: usize, reason: &'static str },
    Resumed { waited: Duration },
    AskedToSpill { tracker: Arc<str>, bytes: usize, reason: &'static str },
    Cancelled(MemoryError),
}

/// Sees every event under the arbiter's lock, so in order. It must run no host code.
pub(crate) trait Observer: Send + Sync {
    fn observe(&self, task_id: u64, label: &str, event: &Event);
}

#[derive(Default)]
pub(super) struct Effects {
    wakers: Vec<Waker>,
    events: Vec<(u64, Arc<str>, Event)>,
}

impl Effects {
    pub(super) fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.wakers.extend(wakers);
    }

    pub(super) fn record(&mut self, task: &TaskCore, event: Event) {
        self.events.push((task.id, Arc::clone(&task.label), event));
    }

    pub(super) fn report_to(&self, observer: &dyn Observer) {
        self.events.iter().for_each(|(id, label, event)| observer.observe(*id, label, event));
    }

    pub(super) fn carry_out(self) {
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
            }
        }
    }
}
