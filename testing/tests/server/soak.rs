//! Short requests, a shared cache, spilling queries, cancellations and thread churn, all at once.
//!
//! `MEMWEIR_SOAK_SECONDS` makes it run for that long, in place of a fixed number of threads' lives.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use memweir::error::CancelReason;
use memweir::spill::{
    AsyncOperator, Merger, OperatorContext, Record, Sorter, SpillLayout, Spillable,
};
use memweir::{Cache, Driver, Error, Lock, MemoryError, Runtime, Task, TaskKind};
use memweir_testing::seeded_rng;

use crate::support::*;

const LIMIT_MIB: usize = 256;
const THREADS: usize = 256;
const MOST_ENTRIES: usize = 100_000;

/// What requests leave behind, oldest first.
#[derive(Default)]
struct Results {
    entries: Lock<VecDeque<Vec<u8>>>,
    bytes: AtomicUsize,
}

impl Results {
    fn add(&self, entry: Vec<u8>) {
        self.bytes.fetch_add(entry.len(), Relaxed);
        let mut entries = self.entries.lock();
        entries.push_back(entry);
        if entries.len() > MOST_ENTRIES {
            self.bytes.fetch_sub(entries.pop_front().unwrap().len(), Relaxed);
        }
    }
}

impl Cache for Results {
    fn cached_bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    fn release(&self, mut bytes: usize) {
        let mut entries = self.entries.lock();
        while let Some(entry) = entries.pop_front_if(|_| bytes > 0) {
            self.bytes.fetch_sub(entry.len(), Relaxed);
            bytes = bytes.saturating_sub(entry.len());
        }
    }
}

struct Sort(Sorter, Merger);

impl Spillable for Sort {
    fn revocable_bytes(&self) -> usize {
        self.0.revocable_bytes() + self.1.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        self.1.spill(context, bytes).await?;
        self.0.spill(context, bytes).await
    }
}

struct Server {
    runtime: Runtime,
    cache: Task,
    results: Arc<Results>,
    /// Sorts that another thread may cancel.
    cancellable: Lock<Vec<Task>>,
    requests: AtomicUsize,
    sorts: AtomicUsize,
    cancelled: AtomicUsize,
}

impl Server {
    /// Reserves, builds blocks of many sizes, and leaves one in the cache.
    fn request(&self, rng: &mut Rng) {
        let builder = self.runtime.query("request");
        let query =
            if rng.bool() { builder.leftovers_to(&self.cache) } else { builder }.start().unwrap();
        let bytes = 1 << rng.u32(12..22);
        let room = query.reserve_blocking(bytes / 4 * 5 + (128 << 10)).unwrap();
        let entry = query.tracker("rows").in_scope(|| {
            let (mut blocks, mut total) = (Vec::new(), 0);
            while total < bytes {
                let bits = rng.u32(3..15);
                blocks.push(vec![1u8; rng.usize(1 << bits..2 << bits)]);
                total += blocks.last().unwrap().len();
            }
            vec![1u8; rng.usize(10..400)]
        });
        drop(room);
        self.results.add(entry);
        self.requests.fetch_add(1, Relaxed);
    }

    /// Sorts up to 24 MiB, and checks the result.
    fn sort(&self, rng: &mut Rng) {
        let (layout, rows, mut keys) =
            (SpillLayout::new(256 << 10, 1), rng.usize(1..24_000), rng.fork());
        let (minimum, workspace) = (Sorter::minimum_bytes(layout), Merger::workspace_bytes(layout));
        let query = self.runtime.query("sort").minimum(minimum + workspace + MIB).start().unwrap();
        let is_cancellable = rng.u8(..4) == 0;
        if is_cancellable {
            self.cancellable.lock().push(query.clone());
        }
        let mut driver = Driver::<()>::new(&query, |()| 0);
        driver.add(&query.stage("sort"), |context| {
            let sort = Arc::new(Sort(
                Sorter::new(&context, layout, 16 * MIB),
                Merger::new(&context, layout),
            ));
            let state = Arc::clone(&sort);
            let body = async move |_| {
                for batch in 0..rows.div_ceil(64) {
                    let keys: [_; 64] = std::array::from_fn(|_| keys.u64(..).to_be_bytes());
                    let record = |row: usize| Record { key: &keys[row], value: &[1; 1000] };
                    sort.0.push((rows - 64 * batch).min(64), record).await?;
                }
                sort.1.add(sort.0.finish().await?);
                let (mut found, mut last) = (0, [0; 8]);
                while let Some(block) = sort.1.next_block().await? {
                    for record in block.records() {
                        assert!(*record.key >= last[..]);
                        (found, last) = (found + 1, record.key.try_into().unwrap());
                    }
                }
                assert_eq!(found, rows);
                Ok(())
            };
            let operator = AsyncOperator::new(&context, body).with_spillable(state);
            operator.with_minimum(minimum).with_workspace(workspace)
        });
        let outcome = futures::executor::block_on(driver);
        self.cancellable.lock().retain(|other| other.id() != query.id());
        match outcome {
            Ok(()) => self.sorts.fetch_add(1, Relaxed),
            Err(Error::Memory(MemoryError::Cancelled(cancellation)))
                if is_cancellable && matches!(cancellation.reason, CancelReason::Requested(_)) =>
            {
                self.cancelled.fetch_add(1, Relaxed)
            }
            Err(error) => panic!("a sort that could fit failed: {error}"),
        };
    }

    /// What one thread does before it ends.
    fn live(&self, mut rng: Rng) {
        for _ in 0..rng.u8(1..20) {
            match rng.u8(..100) {
                0..3 => self.sort(&mut rng),
                3..5 => {
                    let victim = self.cancellable.lock().pop();
                    victim.inspect(|victim| victim.cancel("the client has gone"));
                }
                _ => self.request(&mut rng),
            }
        }
    }
}

#[test]
fn a_busy_server_holds_its_limit_fails_no_query_and_keeps_its_capacity() {
    alone(|| {
        let seconds = std::env::var("MEMWEIR_SOAK_SECONDS").map_or(0, |text| text.parse().unwrap());
        let (end, mut rng) = (Instant::now() + Duration::from_secs(seconds), seeded_rng());
        let runtime = runtime(LIMIT_MIB);
        let results = Arc::new(Results::default());
        // So that the queue never grows in a request's scope.
        results.entries.lock().reserve_exact(MOST_ENTRIES + 1);
        let _registration = runtime.register_cache(0, results.clone());
        let cache = runtime.task(TaskKind::Global, "results").start().unwrap();
        let (cancellable, requests, sorts, cancelled) = Default::default();
        let server = Server { runtime, cache, results, cancellable, requests, sorts, cancelled };
        // The code that a query runs is resident from then on.
        server.sort(&mut rng);
        let first = capacity_bytes(&server.runtime);

        thread::scope(|scope| {
            let spawn = |rng: &mut Rng| {
                let (server, rng) = (&server, rng.fork());
                scope.spawn(move || server.live(rng))
            };
            // All are alive before any has work, as in a server's pool.
            let gate = server.results.entries.lock();
            let mut threads: VecDeque<_> = (0..THREADS).map(|_| spawn(&mut rng)).collect();
            drop(gate);
            let mut lives = THREADS;
            while lives < 3 * THREADS || Instant::now() < end {
                let ended = threads.iter().position(|thread| thread.is_finished()).unwrap_or(0);
                threads.remove(ended).unwrap().join().unwrap();
                threads.push_back(spawn(&mut rng));
                lives += 1;
            }
        });

        server.results.release(usize::MAX);
        let (last, snapshot) = (capacity_bytes(&server.runtime), server.runtime.snapshot());
        eprintln!(
            "{:?} requests, {:?} sorts, {:?} cancelled, {} MiB spilled; peak {} MiB; capacity {} MiB, then {} MiB",
            server.requests,
            server.sorts,
            server.cancelled,
            snapshot.spill_written_bytes >> 20,
            status_bytes("VmHWM") / MIB,
            first / MIB,
            last / MIB,
        );
        assert_stayed_under(LIMIT_MIB);
        assert!(snapshot.spill_written_bytes > 0 && server.cancelled.load(Relaxed) > 0);
        assert!(last.abs_diff(first) <= first / 20, "{first} became {last}");
    });
}
