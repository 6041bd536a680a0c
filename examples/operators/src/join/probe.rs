//! The probe side: indexes the build partitions that are in memory, joins its input with them,
//! and sends the rest of it to disk.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use memweir::MemTracker;
use memweir::limits::Reservation;
use memweir::spill::{
    LatchGuard, OperatorContext, Partition, Partitioner, Partitioning, Phase, Spillable,
};

use super::bound::BoundJoin;
use super::build_rows::{BuildRows, Position};
use super::keys::{Keys, Records, Routing};
use super::matcher::Matches;
use super::restored::RestoredTable;
use super::spec::JoinType;
use super::state::{JoinState, PinnedTable};
use super::table::JoinTable;
use super::unpaired::UnpairedRows;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes, send_pieces};

pub(super) struct Prober {
    pub(super) port: Port,
    pub(super) context: OperatorContext,
    pub(super) join: Arc<BoundJoin>,
    pub(super) restored: Arc<RestoredTable>,
    /// An index cannot be revoked while a batch probes it, so it must not use the operator's
    /// minimum, which that batch needs.
    indexes: MemTracker,
}

/// What a revocation can reach. The shared state has nothing left in memory once a table is restored.
struct Revocable {
    state: Arc<JoinState>,
    restored: Arc<RestoredTable>,
}

impl Spillable for Revocable {
    fn revocable_bytes(&self) -> usize {
        self.state.revocable_bytes() + self.restored.revocable_bytes()
    }

    fn is_last_resort(&self) -> bool {
        self.state.is_single() || self.restored.is_last_resort()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        self.state.spill(context, bytes).await?;
        self.restored.spill(context, bytes).await
    }
}

/// A batch that is about to be probed.
struct Input<'a> {
    batch: &'a RecordBatch,
    keys: &'a Keys<'a>,
    /// The rows that can have a match, unless all can.
    valid: Option<NullBuffer>,
    /// A reservation of `estimate`, which is what one batch of its pairs takes.
    room: Reservation,
    estimate: usize,
}

/// The results of a batch that are sent or spilled after its snapshot of the tables is dropped.
struct Probed {
    /// The last batch of pairs.
    pairs: Option<RecordBatch>,
    unpaired: Option<UnpairedRows>,
    /// The rows whose partitions are on disk.
    deferred: Vec<u32>,
}

pub(super) fn operator(
    context: OperatorContext,
    join: Arc<BoundJoin>,
    state: Arc<JoinState>,
    guards: [LatchGuard; 3],
) -> Operator {
    let restored = Arc::new(RestoredTable::default());
    let spillable =
        Arc::new(Revocable { state: Arc::clone(&state), restored: Arc::clone(&restored) });
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        let [indexed, probed, partitioned] = guards;
        if !state.wants_probe_side() && !join.join_type.keeps_unmatched_build() {
            return Ok(());
        }
        let indexes = context.side_tracker("indexes");
        let mut prober = Prober { port, context: context.clone(), join, restored, indexes };
        prober.index_partitions(&state).await?;
        context.wait_for(&indexed.arrive()).await;

        if state.wants_probe_side() {
            prober.probe_input(&state).await?;
        }
        context.wait_for(&probed.arrive()).await;

        // After this, a single table cannot be revoked, so its rows are on disk now or never.
        let mut first_table = state.take_table();
        if state.is_single() {
            if let Some(build) = state.take_unpartitioned() {
                state.add_partitioned(prober.split(build, prober.join.layout, 0).await?);
            }
            context.wait_for(&partitioned.arrive()).await;
        }
        while let Some(table) = first_table.take().or_else(|| state.take_table()) {
            prober.send_unpaired_build(&table).await?;
        }
        while let Some((build, probe)) = state.take_spilled() {
            prober.join_spilled(build, probe).await?;
        }
        Ok(())
    });
    operator.with_spillable(spillable)
}

impl Prober {
    async fn index_partitions(&mut self, state: &JoinState) -> Outcome {
        let Self { context, join, indexes, .. } = self;
        while let Some((number, partition)) = state.queue.pop() {
            let rows = partition.rows() as usize;
            let room = match JoinTable::index_bytes_of(join, &partition) {
                Some(bytes) if !partition.is_spilled() && rows > 0 => {
                    context.reserve_or_spill_in(indexes, || bytes).await?
                }
                _ => None,
            };
            // Nothing would revoke the extra memory in a task that may not spill.
            let may_speed_up = room.is_some() && state.is_single() && context.may_spill_early();
            let (spare_bytes, decoding_bytes, _spare) = match may_speed_up {
                true => reserve_for_single(join, indexes, &partition)?,
                false => (0, None, None),
            };
            let resident = if room.is_some() || rows == 0 {
                partition.into_resident()
            } else {
                Err(partition)
            };
            match resident {
                Ok(blocks) => {
                    let mut rows = BuildRows::new(blocks, rows);
                    if let Some(bytes) = decoding_bytes {
                        indexes.in_scope(|| rows.number(bytes));
                    }
                    let table = indexes.in_scope(|| JoinTable::build(join, rows, spare_bytes))?;
                    state.add_table(number, table);
                }
                Err(partition) => {
                    state.add_spilled_build(number, partition, context)?;
                    context.drain(0).await?;
                }
            }
        }
        Ok(())
    }

    async fn probe_input(&mut self, state: &JoinState) -> Outcome {
        let partitioner = Partitioner::spilling(&self.context, self.join.layout, 0);
        let routing = *state.routing.get_or_init(|| Routing::Single);
        let (mut keys, mut values, mut key_bytes) = (Encoded::default(), Encoded::default(), 0);
        while let Some(batch) = self.port.recv().await {
            let Self { context, join, .. } = &*self;
            let estimate = 2 * live_bytes(batch.columns()) + join.resources.batch_bytes();
            let room = context.reserve(|| estimate).await?;
            let valid =
                context.timed(Phase::Serialise, || join.probe.encode_keys(&batch, &mut keys))?;
            let valid = NullBuffer::union(valid.as_ref(), join.guarded_rows(&batch).as_ref());
            let typed = Keys::of_encoded(join, &keys);
            let input = Input { batch: &batch, keys: &typed, valid, room, estimate };
            let Probed { pairs, unpaired, deferred } =
                self.probe_batch(input, state, (routing, partitioner.partitioning())).await?;
            if state.retire(&self.context)? {
                self.context.drain(0).await?;
            }
            if !deferred.is_empty() {
                self.context.timed(Phase::Serialise, || {
                    self.join.probe.encode_values(&batch, &mut values)
                })?;
                key_bytes = typed.needed_bytes().max(key_bytes);
                let records = Records { keys: &keys, values: &values, key_bytes };
                routing.on_disk().push(&partitioner, &typed, records, &deferred).await?;
            }
            drop((batch, deferred, typed));
            if let Some(pairs) = pairs {
                send_pieces(&mut self.port, pairs, &self.join.resources).await;
            }
            if let Some(unpaired) = unpaired {
                unpaired.send(&mut self.port, &self.join).await?;
            }
        }
        state.add_spilled_probe(partitioner.finish()?);
        self.context.drain(0).await
    }

    /// Joins the rows whose partitions are in memory.
    async fn probe_batch(
        &mut self,
        Input { batch, keys, valid, room, estimate }: Input<'_>,
        state: &JoinState,
        routing: (Routing, Partitioning),
    ) -> Outcome<Probed> {
        let Self { port, context, join, indexes, .. } = self;
        let (mut snapshot, mut pin, mut _room) = (state.snapshot(), None, room);
        let tables = state.tables(&snapshot, None);
        let (lookups, mut deferred) = tables.route(routing, keys, valid.as_ref());
        let mut matches = Matches::find(&tables, lookups, keys);
        let mut resident = tables.resident().count();
        drop(tables);

        let (columns, mut pairs, mut unpaired) = (join.probe.carried(batch), None, None);
        while matches.next_lookup(join).is_some() {
            let tables = state.tables(&snapshot, pin.as_ref());
            // Tables only ever leave, so their number tells whether any has.
            if tables.resident().count() < resident {
                resident = tables.resident().count();
                deferred.extend(matches.defer(&tables));
                continue;
            }
            if let Some(table) = &snapshot[0] {
                decode_if_due(join, state, table, indexes)?;
            }
            pairs = matches.next_pairs(join, &tables, &columns)?;
            drop(tables);
            let Some(next) = matches.next_lookup(join) else { break };
            // A consumer can take any time, so only the table of a row in progress is kept for it.
            let kept = matches.is_in_mid_row().then_some(next.partition as usize);
            if pin.as_ref().map(PinnedTable::number) != kept {
                pin = kept.and_then(|number| PinnedTable::new(&snapshot, number));
            }
            drop((snapshot, _room));
            if state.retire(context)? {
                context.drain(0).await?;
            }
            if let Some(pairs) = pairs.take() {
                send_pieces(port, pairs, &join.resources).await;
            }
            // This is a safe point even if no pair was output, so a long loop can be cancelled.
            _room = context.reserve(|| estimate).await?;
            snapshot = state.snapshot();
        }
        if join.join_type.flags_probe_matches() {
            // `NULL NOT IN (...)` is unknown, unless the list is empty.
            let drops_nulls =
                join.join_type == JoinType::NotIn && state.build_has_rows.load(Relaxed);
            let mut is_final = match valid.filter(|_| drops_nulls) {
                Some(valid) => valid.iter().collect(),
                None => vec![true; batch.num_rows()],
            };
            deferred.iter().for_each(|&row| is_final[row as usize] = false);
            let matched = matches.into_matched(join, batch.num_rows());
            unpaired = Some(UnpairedRows::of_probe(join, &columns, matched, |row| is_final[row])?);
        }
        Ok(Probed { pairs, unpaired, deferred })
    }

    /// Sends the rows of `table` that are output unpaired.
    async fn send_unpaired_build(&mut self, table: &JoinTable) -> Outcome {
        let Self { port, context, join, .. } = self;
        let mut rest = join.join_type.flags_build_matches().then(Position::default);
        while let Some(from) = rest {
            let room = context.reserve(|| UnpairedRows::bytes_for(join, table)).await?;
            let unpaired;
            (unpaired, rest) = context
                .timed(Phase::Recover, || UnpairedRows::next_of_build(join, table, 0, from))?;
            drop(room);
            unpaired.send(port, join).await?;
        }
        Ok(())
    }
}

/// Decodes a single table once enough pairs have read it, if the memory for that is free.
fn decode_if_due(
    join: &BoundJoin,
    state: &JoinState,
    table: &JoinTable,
    tracker: &MemTracker,
) -> Outcome {
    let Some(bytes) = table.rows.claim_decoding() else { return Ok(()) };
    match tracker.try_reserve_optional(bytes)? {
        Some(_room) => {
            state.add_decoded(table, tracker.in_scope(|| table.rows.decode(&join.build))?)
        }
        None => table.rows.postpone_decoding(),
    }
    Ok(())
}

/// Reserves, if it is free, what makes a single table faster. Returns the bytes that its index may take
/// besides, and those that decoding it would take, if it is to be numbered.
fn reserve_for_single(
    join: &BoundJoin,
    tracker: &MemTracker,
    partition: &Partition,
) -> Outcome<(usize, Option<usize>, Option<Reservation>)> {
    let spare_bytes = join.resources.batch_bytes();
    let decoding_bytes = BuildRows::bytes_to_decode(&join.build, partition)
        .filter(|&bytes| bytes <= 4 * join.most_single_bytes());
    let numbered_rows = decoding_bytes.map_or(0, |_| partition.rows() as usize);
    Ok(
        match tracker
            .try_reserve_optional(spare_bytes + BuildRows::bytes_to_number(numbered_rows))?
        {
            Some(room) => (spare_bytes, decoding_bytes, Some(room)),
            None => (0, None, None),
        },
    )
}
