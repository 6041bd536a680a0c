//! Requests that stop: `run`, `checked`, the tower layer, and work that is spawned.

mod checked;
mod layer;
mod parallel;
mod response;
mod run;
mod spawn;

use std::hint::black_box;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use memweir::error::Limit;
use memweir::{MemoryError, Runtime, Task};

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

const MIB: usize = 1 << 20;

fn runtime() -> Runtime {
    Runtime::builder().budget(256 * MIB).spill(false).build().unwrap()
}

fn limited(runtime: &Runtime, limit_mib: usize) -> Task {
    runtime.query("request").limit(limit_mib * MIB).start().unwrap()
}

fn block(mib: usize) -> Vec<u8> {
    black_box(vec![0; mib * MIB])
}

#[track_caller]
fn assert_own_limit(error: &MemoryError) {
    assert_eq!(error.limit_report().map(|report| &report.limit), Some(&Limit::Task), "{error}");
}

/// A waker that records its wake-ups.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Woken {
    fn new() -> Arc<Self> {
        Arc::default()
    }

    fn with<R>(self: &Arc<Self>, poll: impl FnOnce(&mut Context<'_>) -> R) -> R {
        poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }

    fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        self.with(|cx| future.poll(cx))
    }

    fn is_woken(&self) -> bool {
        self.0.load(SeqCst)
    }
}
