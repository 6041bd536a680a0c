//! DataFusion's `MemoryPool`, for one query.
//!
//! By the time an operator declares bytes, the allocator has usually measured them. So the pool
//! reserves only the *uncovered* bytes: those declared beyond what the query uses or has reserved.
//! The session's own pool sees every call too, and may refuse.
//!
//! A `MemoryPool` cannot wait. If a request would fit once others spill or end, the pool grants it
//! and *defers* the reservation to the query's next safe point.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use futures::FutureExt;
use memweir::limits::Reservation;
use memweir::{Bytes, Lock, MemTracker, MemoryError, Task, untracked};

use super::holders::Holders;
use super::sizing::Sizing;

/// The consumer that buffers a join's shared build side. The pool treats it as an exchange.
pub(crate) const BROADCAST_CONSUMER: &str = "MemweirBroadcastExec";

/// Consumers that can spill share 1/N of the ceiling. They cannot be revoked, and need about as
/// much again to grow a table or to sort what they spill.
const SPILLABLE_SHARE: usize = 2;

/// A consumer under 1/N of the ceiling is not made to spill.
const FLOOR_SHARE: usize = 32;

/// An exchange buffers rows for partitions that the host may execute much later, or never. Until
/// all have started, rows beyond 1/N of the ceiling go to disk, so that the query can end and leave
/// little behind.
const EXCHANGE_SHARE: usize = 8;

/// The first stage of an aggregation gives its groups early beyond 1/N of the ceiling. It copies them
/// all to do so, and asks for no memory first.
const PARTIAL_SHARE: usize = 6;

/// A query's minimum still fits if an earlier query left 1/N of the ceiling behind.
const LEFTOVER_SHARE: usize = 4;

#[derive(Debug)]
pub(crate) struct QueryPool {
    /// The query's own tracker. It does not keep the task from ending.
    query: MemTracker,
    sizing: Sizing,
    host: Arc<dyn MemoryPool>,
    holders: Arc<Holders>,
    may_spill: bool,
    /// How many of the plan's partitions the host has started in this query.
    started_partitions: AtomicUsize,
    state: Lock<State>,
    /// A request was granted without a reservation.
    has_deferred: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    consumers: HashMap<usize, ConsumerState>,
    declared_bytes: usize,
    /// The part of `declared_bytes` from consumers that can spill.
    spillable_bytes: usize,
    /// By consumer id. The operator's allocations draw its reservation down.
    reservations: HashMap<usize, (MemTracker, Reservation)>,
    /// The labels of the trackers that run the first stage of an aggregation.
    first_stages: HashSet<String>,
}

#[derive(Debug)]
struct ConsumerState {
    /// The tracker of the operator that registered the consumer.
    tracker: MemTracker,
    declared_bytes: usize,
}

impl QueryPool {
    pub(crate) fn new(
        task: &Task,
        sizing: Sizing,
        host: Arc<dyn MemoryPool>,
        holders: Arc<Holders>,
    ) -> Self {
        let (state, has_deferred, started_partitions) = Default::default();
        Self {
            query: task.detached(),
            sizing,
            host,
            holders,
            started_partitions,
            may_spill: task.spill_enabled(),
            state,
            has_deferred,
        }
    }

    pub(crate) fn count_started_partition(&self) {
        self.started_partitions.fetch_add(1, Relaxed);
    }

    pub(crate) fn note_first_stage(&self, tracker: &MemTracker) {
        untracked(|| self.state.lock().first_stages.insert(tracker.label().to_owned()));
    }

    /// Whether a later query of the same plan could fail to start, were this one to end now.
    pub(crate) fn blocks_next_query(&self) -> bool {
        self.reserved() > self.sizing.ceiling_bytes / LEFTOVER_SHARE
    }

    /// The size of the deferred reservation, if there is one.
    pub(crate) fn deferred_bytes(&self) -> Option<usize> {
        self.has_deferred.load(Relaxed).then(|| self.uncovered_bytes(&self.state.lock(), 0))
    }

    pub(crate) fn clear_deferred(&self) {
        self.has_deferred.store(false, Relaxed);
    }

    /// Waits until the deferred reservation fits.
    pub(crate) async fn reserve_deferred(&self) -> Result<(), MemoryError> {
        if let Some(bytes) = self.deferred_bytes() {
            drop(self.query.reserve(bytes).await?);
            self.clear_deferred();
        }
        Ok(())
    }

    /// How far the declared bytes, plus `more_bytes`, exceed what is used or reserved.
    fn uncovered_bytes(&self, state: &State, more_bytes: usize) -> usize {
        let reservations = state.reservations.values();
        let reserved_bytes: usize = reservations
            .map(|(tracker, reservation)| reservation.bytes().min(tracker.reserved_bytes()))
            .sum();
        (state.declared_bytes.saturating_add(more_bytes))
            .saturating_sub(self.query.used_bytes() + reserved_bytes)
    }

    /// Replaces the reservation of `consumer` by the one that it needs with `more_bytes` declared.
    /// Even a reservation of nothing is refused while measured bytes are over a limit.
    fn reserve(
        &self,
        state: &mut State,
        consumer: &MemoryConsumer,
        more_bytes: usize,
    ) -> Result<(), MemoryError> {
        state.reservations.remove(&consumer.id());
        let uncovered_bytes = self.uncovered_bytes(state, more_bytes);
        let ConsumerState { tracker, declared_bytes } = self.consumer_state(state, consumer);
        let reservation =
            tracker.try_reserve(uncovered_bytes.min(declared_bytes.saturating_add(more_bytes)))?;
        if reservation.bytes() > 0 {
            let reservation = (tracker.clone(), reservation);
            untracked(|| state.reservations.insert(consumer.id(), reservation));
        }
        Ok(())
    }

    fn consumer_state<'a>(
        &self,
        state: &'a mut State,
        consumer: &MemoryConsumer,
    ) -> &'a mut ConsumerState {
        let tracker = || MemTracker::current().unwrap_or_else(|| self.query.clone());
        untracked(|| state.consumers.entry(consumer.id()))
            .or_insert_with(|| ConsumerState { tracker: tracker(), declared_bytes: 0 })
    }

    fn declare(
        &self,
        state: &mut State,
        consumer: &MemoryConsumer,
        change: impl Fn(usize) -> usize,
    ) {
        let own = &mut self.consumer_state(state, consumer).declared_bytes;
        *own = change(*own);
        state.declared_bytes = change(state.declared_bytes);
        if consumer.can_spill() {
            state.spillable_bytes = change(state.spillable_bytes);
        }
    }

    fn admit(
        &self,
        state: &mut State,
        asking: &MemoryReservation,
        more_bytes: usize,
    ) -> Result<()> {
        let consumer = asking.consumer();
        let Sizing { ceiling_bytes, operator_bytes, partitions, .. } = self.sizing;
        let ConsumerState { tracker, declared_bytes } = self.consumer_state(state, consumer);
        let (tracker, declared_bytes) = (tracker.clone(), *declared_bytes);
        let wanted_bytes = declared_bytes.saturating_add(more_bytes);
        // An operator that declares less than it uses is judged by its use.
        let own_bytes = wanted_bytes.max(tracker.used_bytes());
        let with_others = |all_bytes: usize| (all_bytes - declared_bytes).saturating_add(own_bytes);
        let exhausted = |refusal| self.holders.exhausted(&refusal);

        let is_exchange = consumer.name().starts_with("RepartitionExec[")
            || consumer.name() == BROADCAST_CONSUMER;
        let exchange_bytes = ceiling_bytes / EXCHANGE_SHARE / partitions.max(1);
        if self.started_partitions.load(Relaxed) < partitions
            && is_exchange
            && consumer.can_spill()
            && self.may_spill
            && declared_bytes > 0
            && wanted_bytes > exchange_bytes
        {
            return resources_err!("{} keeps only {}", consumer.name(), Bytes(exchange_bytes));
        }
        let most_bytes = match consumer.name().split('[').next() {
            // A sort's merge asks for one run's buffers after another until it is refused, which would
            // leave nothing for the nodes above it.
            Some("ExternalSorterMerge") => ceiling_bytes / 3 * 2,
            // The second runs grouping sets in DataFusion 55, and its name does not tell the stage.
            Some("PartialHashAggregateStream" | "GroupedHashAggregateStream")
                if state.first_stages.contains(tracker.label()) =>
            {
                ceiling_bytes / PARTIAL_SHARE / partitions.max(1)
            }
            _ => usize::MAX,
        };
        if declared_bytes > 0 && wanted_bytes > most_bytes {
            return resources_err!("{} keeps only {}", consumer.name(), Bytes(most_bytes));
        }
        // An aggregation's merge of its runs takes all that it may. The small table that it feeds has a
        // reservation of its own, and cannot spill.
        let is_minor = consumer.name().contains("AggregateStream[")
            && asking.size().saturating_add(more_bytes) < declared_bytes;
        let could_spill = consumer.can_spill() && declared_bytes > 0 && !is_minor;
        if could_spill && wanted_bytes > ceiling_bytes / FLOOR_SHARE {
            let needed_bytes =
                self.uncovered_bytes(state, more_bytes).saturating_add(own_bytes / 2);
            let fits = with_others(state.spillable_bytes) <= ceiling_bytes / SPILLABLE_SHARE
                && matches!(
                    tracker.reserve_optional(needed_bytes).now_or_never(),
                    Some(Ok(Some(_)))
                );
            return match fits {
                true => self.reserve(state, consumer, more_bytes).map_err(exhausted),
                false => resources_err!(
                    "{} cannot hold {} of the {} that its query can get",
                    consumer.name(),
                    Bytes(own_bytes),
                    Bytes(ceiling_bytes)
                ),
            };
        }
        match self.reserve(state, consumer, more_bytes) {
            // Others can make room by spilling or by ending. The next safe point waits for that.
            Err(MemoryError::LimitExceeded(_))
                if with_others(state.declared_bytes)
                    <= ceiling_bytes.saturating_sub(operator_bytes) =>
            {
                self.has_deferred.store(true, Relaxed);
                Ok(())
            }
            outcome => outcome.map_err(exhausted),
        }
    }
}

impl MemoryPool for QueryPool {
    fn name(&self) -> &str {
        "memweir"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        untracked(|| self.host.register(consumer));
        self.consumer_state(&mut self.state.lock(), consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.host.unregister(consumer);
        let mut state = self.state.lock();
        state.reservations.remove(&consumer.id());
        state.consumers.remove(&consumer.id());
    }

    fn grow(&self, reservation: &MemoryReservation, more_bytes: usize) {
        self.host.grow(reservation, more_bytes);
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        if self.reserve(state, consumer, more_bytes).is_err() {
            self.has_deferred.store(true, Relaxed);
        }
        self.declare(state, consumer, |bytes| bytes.saturating_add(more_bytes));
    }

    fn shrink(&self, reservation: &MemoryReservation, fewer_bytes: usize) {
        self.host.shrink(reservation, fewer_bytes);
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        self.declare(state, consumer, |bytes| bytes.saturating_sub(fewer_bytes));
        if state.reservations.contains_key(&consumer.id()) {
            // If another query takes the memory in between, the consumer's next request is refused.
            let _ = self.reserve(state, consumer, 0);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, more_bytes: usize) -> Result<()> {
        self.host.try_grow(reservation, more_bytes)?;
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        self.admit(state, reservation, more_bytes)
            .inspect_err(|_| self.host.shrink(reservation, more_bytes))?;
        self.declare(state, consumer, |bytes| bytes.saturating_add(more_bytes));
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.state.lock().declared_bytes
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.sizing.ceiling_bytes)
    }
}

impl fmt::Display for QueryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (measured, ceiling) = (self.query.used_bytes(), self.sizing.ceiling_bytes);
        write!(f, "memweir(measured: {}, ceiling: {})", Bytes(measured), Bytes(ceiling))
    }
}
