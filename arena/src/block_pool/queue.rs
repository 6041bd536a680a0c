//! A bounded queue that tasks and threads can wait on.
//!
//! Items pass through a lock-free ring; the lock guards only the list of waiters. A waiter joins
//! the list and then looks at the ring again, while a pusher fills the ring and then takes the
//! list. The lock orders the two, so one of them always sees the other.
//!
//! A push wakes every waiter. A pool has few, and a future that is dropped after its wake-up then
//! has nothing to pass on.

use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use crossbeam_queue::ArrayQueue;
use memweir_tracker::Lock;

pub(super) struct Queue<T> {
    items: ArrayQueue<T>,
    closed: AtomicBool,
    waiters: Lock<Waiters>,
}

#[derive(Default)]
struct Waiters {
    wakers: Vec<(u64, Waker)>,
    next_ticket: u64,
}

impl<T> Queue<T> {
    pub(super) fn new(capacity: usize) -> Self {
        let items = ArrayQueue::new(capacity);
        Self { items, closed: AtomicBool::new(false), waiters: Lock::default() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.items.capacity()
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    /// Adds an item. The queue has room for all that exist.
    pub(super) fn push(&self, item: T) {
        let pushed = self.items.push(item);
        debug_assert!(pushed.is_ok(), "more blocks than the pool was made with");
        self.wake_all();
    }

    /// Ends all waiting. Items that are in the queue can still be taken.
    pub(super) fn close(&self) {
        // Release, with the Acquire in `is_closed`: who sees this also sees the last push.
        self.closed.store(true, Ordering::Release);
        self.wake_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    fn wake_all(&self) {
        // Wakers run, and drop, outside the lock: they are the host's code.
        let wakers = mem::take(&mut self.waiters.lock().wakers);
        wakers.into_iter().for_each(|(_, waker)| waker.wake());
    }

    /// An item, or `None` if the queue is closed and empty.
    pub(super) fn try_pop(&self) -> Poll<Option<T>> {
        let was_closed = self.is_closed();
        match self.items.pop() {
            None if !was_closed => Poll::Pending,
            item => Poll::Ready(item),
        }
    }

    pub(super) fn pop(&self) -> impl Future<Output = Option<T>> {
        Pop { queue: self, ticket: None }
    }

    pub(super) fn pop_blocking(&self) -> Option<T> {
        if let Poll::Ready(item) = self.try_pop() {
            return item;
        }
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut pop = pin!(self.pop());
        loop {
            match pop.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(item) => return item,
                Poll::Pending => thread::park(),
            }
        }
    }
}

struct Pop<'q, T> {
    queue: &'q Queue<T>,
    /// Names this future's waker in the list, if it is still there.
    ticket: Option<u64>,
}

impl<T> Pop<'_, T> {
    fn join_list(&mut self, waker: Waker) {
        let mut waiters = self.queue.waiters.lock();
        let ticket = waiters.next_ticket;
        waiters.next_ticket += 1;
        waiters.wakers.push((ticket, waker));
        self.ticket = Some(ticket);
    }

    fn leave_list(&mut self) {
        let Some(ticket) = self.ticket.take() else { return };
        let mut waiters = self.queue.waiters.lock();
        let position = waiters.wakers.iter().position(|(listed, _)| *listed == ticket);
        let waker = position.map(|position| waiters.wakers.remove(position));
        drop(waiters);
        drop(waker);
    }
}

impl<T> Future for Pop<'_, T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.leave_list();
        if let Poll::Ready(item) = self.queue.try_pop() {
            return Poll::Ready(item);
        }
        self.join_list(cx.waker().clone());
        self.queue.try_pop()
    }
}

impl<T> Drop for Pop<'_, T> {
    fn drop(&mut self) {
        self.leave_list();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
