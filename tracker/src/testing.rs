//! What the unit tests use in place of threads, clocks and a host.

use std::cell::RefCell;
use std::fmt::{Debug, Write};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Once};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::{Cache, MemoryError, MemoryManager, Reservation, Revocable, Settings, Task, TaskKind};

pub(crate) const M: usize = 1 << 20;

/// A manager of 100 MiB that only acts when it is called.
pub(crate) fn manager() -> MemoryManager {
    let settings = Settings { budget: Some((100 * M).into()), ..Default::default() };
    MemoryManager::without_collector(settings, None, None).unwrap()
}

pub(crate) fn task(manager: &MemoryManager, kind: TaskKind, label: &str, mib: usize) -> Task {
    let task = manager.task(kind, label).start().unwrap();
    task.consume(mib * M);
    task
}

pub(crate) fn query(manager: &MemoryManager, label: &str, mib: usize) -> Task {
    task(manager, TaskKind::Query, label, mib)
}

pub(crate) fn offer(task: &Task, mib: usize) -> Revocable {
    let revocable = task.revocable();
    revocable.set_bytes(mib * M);
    revocable
}

pub(crate) fn cancelled<const N: usize>(tasks: [&Task; N]) -> [bool; N] {
    tasks.map(|task| task.cancellation().is_some())
}

pub(crate) fn after(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

#[derive(Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    pub(crate) fn with_waker() -> (Arc<Self>, Waker) {
        let flag = Arc::new(Self::default());
        (Arc::clone(&flag), flag.into())
    }

    pub(crate) fn take(&self) -> bool {
        self.0.swap(false, SeqCst)
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A future that had to wait. As under an executor, it is polled again only once it is woken.
pub(crate) struct Waiting<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    woken: Arc<Flag>,
}

impl<T: Debug> Waiting<T> {
    #[track_caller]
    pub(crate) fn on(future: impl Future<Output = T> + 'static) -> Self {
        let (woken, waker) = Flag::with_waker();
        let mut future = Box::pin(future);
        let first = future.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(first.is_pending(), "it did not wait: {first:?}");
        Self { future, woken }
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    #[track_caller]
    pub(crate) fn outcome(mut self) -> T {
        assert!(self.is_woken(), "it was never woken");
        match self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => panic!("it was woken and still waits"),
        }
    }
}

#[track_caller]
pub(crate) fn waits(task: &Task, mib: usize) -> Waiting<Result<Reservation, MemoryError>> {
    Waiting::on(task.reserve(mib * M))
}

#[track_caller]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    futures::FutureExt::now_or_never(future).expect("it had to wait")
}

/// A cache under a Global task, which it credits one mebibyte at a time.
pub(crate) struct PageCache {
    task: Task,
    pages: AtomicUsize,
    pages_per_call: usize,
}

impl PageCache {
    pub(crate) fn new(manager: &MemoryManager, mib: usize, pages_per_call: usize) -> Arc<Self> {
        let task = task(manager, TaskKind::Global, "pages", mib);
        Arc::new(Self { task, pages: mib.into(), pages_per_call })
    }
}

impl Cache for PageCache {
    fn cached_bytes(&self) -> usize {
        self.pages.load(SeqCst) * M
    }

    fn release(&self, bytes: usize) {
        for _ in 0..bytes.div_ceil(M).min(self.pages_per_call) {
            self.pages.fetch_sub(1, SeqCst);
            self.task.release(M);
        }
    }
}

thread_local! {
    static EVENTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, "{field}={value:?} ").unwrap();
        });
        EVENTS.with_borrow_mut(|events| events.push(line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Runs `work`, and checks that it emits events that contain these parts, in this order.
#[track_caller]
pub(crate) fn assert_events(expected: &[&[&str]], work: impl FnOnce()) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    // Another test may have reached a call site while the subscriber was being installed.
    tracing::callsite::rebuild_interest_cache();
    EVENTS.take();
    work();
    let events = EVENTS.take();
    let mut rest = events.iter();
    for parts in expected {
        let found = rest.any(|event| parts.iter().all(|part| event.contains(part)));
        assert!(found, "no {parts:?} in its place among {events:#?}");
    }
}

/// Checks that neither the message nor any field holds a label with `secret` in it.
#[track_caller]
pub(crate) fn assert_keeps_secret(error: &MemoryError) {
    let text = format!("{error} {error:?}");
    assert!(error.limit_report().is_some() && !text.contains("secret"), "{text}");
}
