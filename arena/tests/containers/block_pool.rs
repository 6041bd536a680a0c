use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use futures::executor::block_on;
use memweir_arena::{BlockPool, Consumer, PodArray, Producer};

use crate::trial::Trial;

fn pool(blocks: usize) -> (Producer<u32>, Consumer<u32>) {
    BlockPool::try_new(blocks, || Ok::<_, Infallible>(0)).unwrap().split()
}

fn send(producer: &Producer<u32>, value: u32) {
    let mut block = producer.acquire_blocking().unwrap();
    *block = value;
    block.send();
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Wakes {
    fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        pin!(future).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }

    fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

#[test]
fn a_producer_waits_until_a_block_comes_back() {
    let (producer, consumer) = pool(2);
    assert!(consumer.try_recv().is_pending());
    send(&producer, 1);
    send(&producer, 2);
    assert!(producer.try_acquire().is_pending());

    let (wakes, mut acquire) = (Arc::<Wakes>::default(), pin!(producer.acquire()));
    let reading = consumer.recv_blocking().unwrap();
    assert!(wakes.poll(&mut acquire).is_pending() && wakes.poll(&mut acquire).is_pending());
    drop(reading);
    assert_eq!(wakes.count(), 1);
    assert!(matches!(wakes.poll(&mut acquire), Poll::Ready(Some(block)) if *block == 1));
}

#[test]
fn consumers_drain_the_queue_and_end_with_the_last_producer() {
    let (producer, consumer) = pool(2);
    let second = producer.clone();
    send(&producer, 1);
    drop(producer);
    assert_eq!(consumer.recv_blocking().as_deref(), Some(&1));

    let (wakes, mut recv) = (Arc::<Wakes>::default(), pin!(consumer.recv()));
    assert!(wakes.poll(&mut recv).is_pending());
    send(&second, 2);
    drop(second);
    assert!(matches!(wakes.poll(&mut recv), Poll::Ready(Some(block)) if *block == 2));
    assert!(consumer.recv_blocking().is_none());
}

#[test]
fn producers_stop_when_the_last_consumer_goes() {
    let (producer, consumer) = pool(1);
    let filling = producer.acquire_blocking();
    let (wakes, mut acquire) = (Arc::<Wakes>::default(), pin!(producer.acquire()));
    assert!(wakes.poll(&mut acquire).is_pending());
    drop(consumer);
    assert!(wakes.count() == 1 && matches!(wakes.poll(&mut acquire), Poll::Ready(None)));
    drop(filling);
    assert!(producer.acquire_blocking().is_none());
}

#[test]
fn a_dropped_future_takes_no_wake_up_and_leaves_no_waker() {
    let (producer, consumer) = pool(1);
    let wakes: [Arc<Wakes>; 3] = Default::default();
    let mut futures = [(); 3].map(|()| Box::pin(consumer.recv()));
    assert!(wakes.iter().zip(&mut futures).all(|(wakes, recv)| wakes.poll(recv).is_pending()));

    let [dropped_before, dropped_after, mut patient] = futures;
    drop(dropped_before);
    assert_eq!(Arc::strong_count(&wakes[0]), 1);
    send(&producer, 7);
    drop(dropped_after);
    assert_eq!(wakes[2].count(), 1);
    assert!(matches!(wakes[2].poll(&mut patient), Poll::Ready(Some(block)) if *block == 7));
}

#[test]
fn a_producer_that_panics_gives_its_block_back_unsent() {
    let (producer, consumer) = pool(1);
    let failing = producer.clone();
    let outcome = thread::spawn(move || {
        let _block = failing.acquire_blocking();
        panic!("the scan failed");
    });
    assert!(outcome.join().is_err() && consumer.try_recv().is_pending());
    assert!(matches!(producer.try_acquire(), Poll::Ready(Some(_))));
}

#[test]
fn every_block_arrives_once_between_threads_and_futures() {
    for blocks in [1, 3] {
        let (producer, consumer) = pool(blocks);
        let (async_producer, async_consumer) = (producer.clone(), consumer.clone());
        let mut received = thread::scope(|scope| {
            scope.spawn(move || (0..2000).for_each(|value| send(&producer, value)));
            scope.spawn(move || {
                for value in 2000..4000 {
                    let mut block = block_on(async_producer.acquire()).unwrap();
                    *block = value;
                    block.send();
                }
            });
            let task = async move {
                let mut received = Vec::new();
                while let Some(block) = async_consumer.recv().await {
                    received.push(*block);
                }
                received
            };
            let task = scope.spawn(|| block_on(task));
            let mut received: Vec<_> =
                std::iter::from_fn(|| consumer.recv_blocking().map(|block| *block)).collect();
            received.extend(task.join().unwrap());
            received
        });
        received.sort_unstable();
        assert!(received.into_iter().eq(0..4000));
    }
}

#[test]
fn blocks_are_freed_with_the_last_holder_or_when_one_cannot_be_made() {
    Trial::at_every_failure(|trial| {
        let make = || trial.grow(4096, || PodArray::<u8>::try_with_capacity(4096)).ok_or(());
        let Ok((producer, consumer)) = BlockPool::try_new(3, make).map(BlockPool::split) else {
            return trial.assert_charged(0);
        };
        producer.acquire_blocking().unwrap().send();
        let reading = consumer.recv_blocking();
        drop((producer, consumer));
        trial.assert_charged(3 * 4096);
        drop(reading);
        trial.assert_charged(0);
    });
}

#[test]
fn using_a_pool_leaves_nothing_charged_to_the_task() {
    let (producer, consumer) = pool(1);
    Trial::once(|trial| {
        let (wakes, second) = (Arc::<Wakes>::default(), producer.clone());
        trial.with_room(usize::MAX, || {
            let mut recv = pin!(consumer.recv());
            assert!(wakes.poll(&mut recv).is_pending());
            send(&producer, 1);
            assert!(wakes.poll(&mut pin!(producer.acquire())).is_pending());
            assert!(wakes.poll(&mut recv).is_ready());
        });
        // With one block, this thread has to wait for the other in most rounds.
        let sender = thread::spawn(move || (0..1000).for_each(|value| send(&second, value)));
        trial.with_room(usize::MAX, || {
            (0..1000).for_each(|value| assert_eq!(*consumer.recv_blocking().unwrap(), value));
        });
        sender.join().unwrap();
        trial.assert_charged(0);
    });
}
