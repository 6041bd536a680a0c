//! DataFusion's `MemoryPool`, for one query.
//!
//! The allocator has measured most of what an operator declares by the time that it does. So only
//! what the declarations are ahead of the query's measured bytes is reserved, and each decision goes by
//! what the query and the process really hold. The session's own pool is told all too, and may refuse.

use std::collections::HashMap;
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

use crate::error::to_datafusion;
use crate::glue::{Broadcast, Glue};
use crate::sizing::Sizing;

/// Consumers that can spill get one part in this many. Nobody can ask them to give it back, and they
/// need about as much again to grow a table or to sort what they spill.
const SPILLER_SHARE: usize = 2;

/// A consumer with less than one part in this many has nothing worth spilling.
const FLOOR_SHARE: usize = 32;

/// An exchange keeps rows for partitions that the host may execute much later, or never. Until all
/// have started, those beyond one part in this many go to disk, so that the query can end and leave little behind.
const EXCHANGE_SHARE: usize = 8;

/// A query's minimum fits beside one part in this many.
const LEFTOVER_SHARE: usize = 4;

#[derive(Debug)]
pub(crate) struct QueryPool {
    /// Measures the whole query, and does not keep it from ending.
    whole: MemTracker,
    sizing: Sizing,
    host: Arc<dyn MemoryPool>,
    may_spill: bool,
    /// How many of the plan's partitions the host has started in this query.
    started_partitions: AtomicUsize,
    state: Lock<State>,
    /// Memory was granted that did not fit yet.
    is_in_debt: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    consumers: HashMap<usize, Consumer>,
    declared_bytes: usize,
    /// The part of it that consumers that can spill have declared.
    spiller_bytes: usize,
    /// By consumer. Its operator's allocations draw the reservation down.
    promises: HashMap<usize, (MemTracker, Reservation)>,
}

#[derive(Debug)]
struct Consumer {
    /// That of the operator that registered it.
    tracker: MemTracker,
    declared_bytes: usize,
}

impl QueryPool {
    pub(crate) fn new(task: &Task, sizing: Sizing, host: Arc<dyn MemoryPool>) -> Self {
        let (state, is_in_debt, started_partitions) = Default::default();
        Self {
            whole: task.detached(),
            sizing,
            host,
            started_partitions,
            may_spill: task.spill_enabled(),
            state,
            is_in_debt,
        }
    }

    pub(crate) fn count_started_partition(&self) {
        self.started_partitions.fetch_add(1, Relaxed);
    }

    /// Whether a later query of the same plan could fail to start, were this one to end now.
    pub(crate) fn holds_much(&self) -> bool {
        self.reserved() > self.sizing.ceiling_bytes / LEFTOVER_SHARE
    }

    /// What must be reserved before the query's operators go on, if memory was granted on credit.
    pub(crate) fn debt_bytes(&self) -> Option<usize> {
        self.is_in_debt.load(Relaxed).then(|| self.ahead_bytes(&self.state.lock(), 0))
    }

    pub(crate) fn settle(&self) {
        self.is_in_debt.store(false, Relaxed);
    }

    /// Waits until what was granted on credit fits.
    pub(crate) async fn pay_debt(&self) -> Result<(), MemoryError> {
        if let Some(bytes) = self.debt_bytes() {
            drop(self.whole.reserve(bytes).await?);
            self.settle();
        }
        Ok(())
    }

    /// How far the declarations, with `more_bytes`, are ahead of what is measured or reserved.
    fn ahead_bytes(&self, state: &State, more_bytes: usize) -> usize {
        let promises = state.promises.values();
        let promised_bytes: usize =
            promises.map(|(tracker, promise)| promise.bytes().min(tracker.reserved_bytes())).sum();
        (state.declared_bytes.saturating_add(more_bytes))
            .saturating_sub(self.whole.used_bytes() + promised_bytes)
    }

    /// Replaces the reservation of `consumer` by the one that it needs with `more_bytes` declared.
    /// Even a reservation of nothing is refused while measured bytes are over a limit.
    fn promise(
        &self,
        state: &mut State,
        consumer: &MemoryConsumer,
        more_bytes: usize,
    ) -> Result<(), MemoryError> {
        state.promises.remove(&consumer.id());
        let ahead_bytes = self.ahead_bytes(state, more_bytes);
        let Consumer { tracker, declared_bytes } = self.account(state, consumer);
        let promise =
            tracker.try_reserve(ahead_bytes.min(declared_bytes.saturating_add(more_bytes)))?;
        if promise.bytes() > 0 {
            let promise = (tracker.clone(), promise);
            untracked(|| state.promises.insert(consumer.id(), promise));
        }
        Ok(())
    }

    fn account<'a>(&self, state: &'a mut State, consumer: &MemoryConsumer) -> &'a mut Consumer {
        let tracker = || MemTracker::current().unwrap_or_else(|| self.whole.clone());
        untracked(|| state.consumers.entry(consumer.id()))
            .or_insert_with(|| Consumer { tracker: tracker(), declared_bytes: 0 })
    }

    fn declare(
        &self,
        state: &mut State,
        consumer: &MemoryConsumer,
        change: impl Fn(usize) -> usize,
    ) {
        let own = &mut self.account(state, consumer).declared_bytes;
        *own = change(*own);
        state.declared_bytes = change(state.declared_bytes);
        if consumer.can_spill() {
            state.spiller_bytes = change(state.spiller_bytes);
        }
    }

    fn admit(&self, state: &mut State, consumer: &MemoryConsumer, more_bytes: usize) -> Result<()> {
        let Sizing { ceiling_bytes, operator_bytes, partitions, .. } = self.sizing;
        let Consumer { tracker, declared_bytes } = self.account(state, consumer);
        let (tracker, declared_bytes) = (tracker.clone(), *declared_bytes);
        let wanted_bytes = declared_bytes.saturating_add(more_bytes);
        // An operator that declares too little is judged by what it holds.
        let own_bytes = wanted_bytes.max(tracker.used_bytes());
        let with_others = |all_bytes: usize| (all_bytes - declared_bytes).saturating_add(own_bytes);

        let is_exchange =
            consumer.name().starts_with("RepartitionExec[") || consumer.name() == Broadcast::NAME;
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
        if consumer.can_spill() && declared_bytes > 0 && wanted_bytes > ceiling_bytes / FLOOR_SHARE
        {
            let room_bytes = self.ahead_bytes(state, more_bytes).saturating_add(own_bytes / 2);
            let has_room = with_others(state.spiller_bytes) <= ceiling_bytes / SPILLER_SHARE
                && matches!(tracker.reserve_optional(room_bytes).now_or_never(), Some(Ok(Some(_))));
            return match has_room {
                true => self.promise(state, consumer, more_bytes).map_err(to_datafusion),
                false => resources_err!(
                    "{} cannot hold {} of the {} that its query can get",
                    consumer.name(),
                    Bytes(own_bytes),
                    Bytes(ceiling_bytes)
                ),
            };
        }
        match self.promise(state, consumer, more_bytes) {
            // Others can make room by spilling or by ending. The next safe point waits for that.
            Err(MemoryError::LimitExceeded(_))
                if with_others(state.declared_bytes)
                    <= ceiling_bytes.saturating_sub(operator_bytes) =>
            {
                self.is_in_debt.store(true, Relaxed);
                Ok(())
            }
            outcome => outcome.map_err(to_datafusion),
        }
    }
}

impl MemoryPool for QueryPool {
    fn name(&self) -> &str {
        "memweir"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        untracked(|| self.host.register(consumer));
        self.account(&mut self.state.lock(), consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.host.unregister(consumer);
        let mut state = self.state.lock();
        state.promises.remove(&consumer.id());
        state.consumers.remove(&consumer.id());
    }

    fn grow(&self, reservation: &MemoryReservation, more_bytes: usize) {
        self.host.grow(reservation, more_bytes);
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        if self.promise(state, consumer, more_bytes).is_err() {
            self.is_in_debt.store(true, Relaxed);
        }
        self.declare(state, consumer, |bytes| bytes.saturating_add(more_bytes));
    }

    fn shrink(&self, reservation: &MemoryReservation, fewer_bytes: usize) {
        self.host.shrink(reservation, fewer_bytes);
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        self.declare(state, consumer, |bytes| bytes.saturating_sub(fewer_bytes));
        if state.promises.contains_key(&consumer.id()) {
            // If a rival takes the room in between, the consumer's next request hears of it.
            let _ = self.promise(state, consumer, 0);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, more_bytes: usize) -> Result<()> {
        self.host.try_grow(reservation, more_bytes)?;
        let (state, consumer) = (&mut *self.state.lock(), reservation.consumer());
        self.admit(state, consumer, more_bytes)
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
        let (measured, ceiling) = (self.whole.used_bytes(), self.sizing.ceiling_bytes);
        write!(f, "memweir(measured: {}, ceiling: {})", Bytes(measured), Bytes(ceiling))
    }
}
