//! What needs real threads. A failure here may show as a wait that never ends.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use memweir_tracker::{MemoryManager, Settings, hook};

use crate::{M, holding, manager, query};

#[test]
fn tasks_that_each_fit_alone_take_turns_and_none_is_cancelled() {
    let manager = manager();
    let inside = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let task = holding(query(&manager, "q"), 0);
                for _ in 0..500 {
                    let _reserved = task.reserve_blocking(60 * M).unwrap();
                    assert!(!inside.swap(true, SeqCst));
                    thread::yield_now();
                    inside.store(false, SeqCst);
                }
            });
        }
    });
    assert_eq!(manager.snapshot().reserved_bytes, 0);
}

#[test]
fn a_forgotten_guard_keeps_its_id_from_being_reused() {
    let manager = manager();
    let task = query(&manager, "q").start().unwrap();
    for is_first_thread in [true, false] {
        let old = task.tracker("old");
        if !is_first_thread {
            drop(old.enter());
        }
        let forget = || {
            std::mem::forget(old.enter());
            hook::owner()
        };
        let owner = thread::scope(|scope| scope.spawn(forget).join().unwrap());
        drop(old);
        let new: Vec<_> = (0..hook::live_owners()).map(|_| task.tracker("new")).collect();
        assert!(new.iter().all(|tracker| tracker.in_scope(hook::owner) != owner));
    }
}

#[test]
fn the_collector_keeps_the_deadline_of_a_wait() {
    let mut settings = Settings::default();
    (settings.budget, settings.wait_timeout) = (Some((100 * M).into()), Duration::from_millis(1));
    let manager = MemoryManager::new(settings, None).unwrap();
    let stuck = holding(manager.task(memweir_tracker::TaskKind::Compaction, "stuck"), 100);
    let asker = holding(query(&manager, "asker"), 0);
    let text = asker.reserve_blocking(M).unwrap_err().to_string();
    assert!(text.contains(&format!("holders: task {} 100.0 MiB", stuck.id())), "{text}");
}

#[test]
fn the_collector_outlives_a_panic_in_a_host_s_waker() {
    struct Panics(mpsc::Sender<()>);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let manager = manager();
    let (holder, asker) = (holding(query(&manager, "holder"), 0), holding(query(&manager, "q"), 0));
    let owner = holder.in_scope(|| hook::charge(100 * M));
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Panics(sender)));
    let mut reserve = asker.reserve(M);
    assert!(reserve.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    hook::credit(owner, 100 * M);
    woken.recv().unwrap();

    let queued = query(&manager, "queued").minimum(100 * M).timeout(Duration::from_millis(1));
    assert!(queued.start().unwrap_err().to_string().contains("`timeout`"));
}
