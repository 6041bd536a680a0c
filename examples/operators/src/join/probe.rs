//! The probe side: indexes the build partitions that are in memory, joins its input with them,
//! and sends the rest of it to disk.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use memweir::spill::{
    LatchGuard, OperatorContext, Partitioner, Partitioning, Phase, Record, Spillable,
};

use super::bound::BoundJoin;
use super::matcher::{Lookup, Matches};
use super::restored::RestoredTable;
use super::spec::JoinType;
use super::state::{JoinState, PinnedTable};
use super::table::{JoinTable, Position};
use super::unpaired::UnpairedRows;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes, send_pieces};

pub(super) struct Prober {
    pub(super) port: Port,
    pub(super) context: OperatorContext,
    pub(super) join: Arc<BoundJoin>,
    pub(super) restored: Arc<RestoredTable>,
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
        self.restored.is_last_resort()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        self.state.spill(context, bytes).await?;
        self.restored.spill(context, bytes).await
    }
}

/// The results of a batch that are sent or spilled after its snapshot of the tables is dropped.
struct Probed {
    /// The last batch of pairs.
    pairs: Option<RecordBatch>,
    unpaired: Option<UnpairedRows>,
    /// The rows whose partitions are on disk, and their hashes.
    deferred: Vec<usize>,
    hashes: Vec<u64>,
}

pub(super) fn operator(
    context: OperatorContext,
    join: Arc<BoundJoin>,
    state: Arc<JoinState>,
    guards: [LatchGuard; 2],
) -> Operator {
    let restored = Arc::new(RestoredTable::default());
    let spillable =
        Arc::new(Revocable { state: Arc::clone(&state), restored: Arc::clone(&restored) });
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        let [indexed, probed] = guards;
        let mut prober = Prober { port, context: context.clone(), join, restored };
        if !state.wants_probe_side() && !prober.join.join_type.keeps_unmatched_build() {
            return Ok(());
        }
        prober.index_partitions(&state).await?;
        context.wait_for(&indexed.arrive()).await;

        if state.wants_probe_side() {
            prober.probe_input(&state).await?;
        }
        context.wait_for(&probed.arrive()).await;

        while let Some(table) = state.take_table() {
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
        let Self { context, join, .. } = self;
        // An index cannot be revoked while a batch probes it, so it must not use the operator's
        // minimum, which that batch needs.
        let indexes = context.side_tracker("indexes");
        while let Some((number, partition)) = state.queue.pop() {
            let rows = partition.rows() as usize;
            let room = match JoinTable::index_bytes_of(join, &partition) {
                Some(bytes) if !partition.is_spilled() && rows > 0 => {
                    context.reserve_or_spill_in(&indexes, || bytes).await?
                }
                _ => None,
            };
            let resident = if room.is_some() || rows == 0 {
                partition.into_resident()
            } else {
                Err(partition)
            };
            match resident {
                Ok(blocks) => {
                    let table = indexes.in_scope(|| JoinTable::build(join, blocks, rows))?;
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
        let (mut keys, mut values) = (Encoded::default(), Encoded::default());
        while let Some(batch) = self.port.recv().await {
            let Probed { pairs, unpaired, deferred, hashes } =
                self.probe_batch(&batch, state, &partitioner, &mut keys).await?;
            if state.retire(&self.context)? {
                self.context.drain(0).await?;
            }
            if !deferred.is_empty() {
                self.context.timed(Phase::Serialise, || {
                    self.join.probe.encode_values(&batch, &mut values)
                })?;
                let record_at = |at: usize| Record {
                    key: keys.get(deferred[at]),
                    value: values.get(deferred[at]),
                };
                partitioner.push(&hashes, record_at).await?;
            }
            drop((batch, deferred, hashes));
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
        batch: &RecordBatch,
        state: &JoinState,
        partitioner: &Partitioner,
        keys: &mut Encoded,
    ) -> Outcome<Probed> {
        let Self { port, context, join, .. } = self;
        let estimate = 2 * live_bytes(batch.columns()) + join.resources.batch_bytes();
        let mut _room = context.reserve(|| estimate).await?;
        let valid = context.timed(Phase::Serialise, || join.probe.encode_keys(batch, keys))?;
        let valid = NullBuffer::union(valid.as_ref(), join.guarded_rows(batch).as_ref());

        let partitioning = partitioner.partitioning();
        let (mut tables, mut pin) = (state.snapshot(), None);
        let (lookups, mut deferred, mut hashes) =
            route(join, &tables, partitioning, keys, valid.as_ref());
        let mut matches = Matches::find(lookups, |row| keys.get(row));

        let (columns, mut pairs, mut unpaired) = (join.probe.carried(batch), None, None);
        while matches.has_more_pairs(join) {
            pairs = matches.next_pairs(join, &columns)?;
            if !matches.has_more_pairs(join) {
                break;
            }
            // A consumer can take any time, so only the table of the row in progress is kept for it.
            let paused = matches.pause(join, batch.num_rows());
            let kept = paused.next_hash().map(|hash| partitioning.of(hash));
            if pin.as_ref().map(PinnedTable::number) != kept {
                pin = kept.and_then(|number| PinnedTable::new(&tables, number));
            }
            drop((tables, _room));
            if state.retire(context)? {
                context.drain(0).await?;
            }
            if let Some(pairs) = pairs.take() {
                send_pieces(port, pairs, &join.resources).await;
            }
            // This is a safe point even if no pair was output, so a long loop can be cancelled.
            _room = context.reserve(|| estimate).await?;
            tables = state.snapshot();
            let table_of = |hash| match (&pin, partitioning.of(hash)) {
                (Some(pin), number) if pin.number() == number => Some(pin.table()),
                (_, number) => tables[number].as_deref(),
            };
            matches = paused.resume(table_of, |row, hash| {
                deferred.push(row);
                hashes.push(hash);
            });
        }
        if join.join_type.flags_probe_matches() {
            // `NULL NOT IN (...)` is unknown, unless the list is empty.
            let drops_nulls =
                join.join_type == JoinType::NotIn && state.build_has_rows.load(Relaxed);
            let mut is_final = match valid.filter(|_| drops_nulls) {
                Some(valid) => valid.iter().collect(),
                None => vec![true; batch.num_rows()],
            };
            deferred.iter().for_each(|&row| is_final[row] = false);
            let matched = matches.into_matched(join, batch.num_rows());
            unpaired = Some(UnpairedRows::of_probe(join, &columns, matched, |row| is_final[row])?);
        }
        Ok(Probed { pairs, unpaired, deferred, hashes })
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

/// Sorts the rows that have a key into lookups in `tables`, and rows for disk with their hashes.
#[inline(never)]
fn route<'a>(
    join: &BoundJoin,
    tables: &'a [Option<Arc<JoinTable>>],
    partitioning: Partitioning,
    keys: &Encoded,
    valid: Option<&NullBuffer>,
) -> (Vec<Lookup<'a>>, Vec<usize>, Vec<u64>) {
    let hashes = join.resources.hashes(keys);
    if valid.is_none()
        && let Some(tables) = tables.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()
    {
        let lookup = |(row, &hash)| Lookup::new(tables[partitioning.of(hash)], hash, row);
        return (hashes.iter().enumerate().map(lookup).collect(), Vec::new(), Vec::new());
    }
    let table_of = |row: usize| tables[partitioning.of(hashes[row])].as_deref();

    // Which of the two a row is cannot be predicted, so it is written to both and counted in one.
    let (mut resident, mut deferred) = (vec![0; hashes.len()], vec![0; hashes.len()]);
    let (mut resident_rows, mut deferred_rows) = (0, 0);
    for row in (0..hashes.len()).filter(|&row| valid.is_none_or(|valid| valid.is_valid(row))) {
        let is_resident = table_of(row).is_some();
        (resident[resident_rows], deferred[deferred_rows]) = (row, row);
        resident_rows += usize::from(is_resident);
        deferred_rows += usize::from(!is_resident);
    }
    deferred.truncate(deferred_rows);
    let mut lookups = Vec::with_capacity(resident_rows);
    lookups.extend(
        resident[..resident_rows]
            .iter()
            .filter_map(|&row| Some(Lookup::new(table_of(row)?, hashes[row], row))),
    );
    let deferred_hashes = deferred.iter().map(|&row| hashes[row]).collect();
    (lookups, deferred, deferred_hashes)
}
