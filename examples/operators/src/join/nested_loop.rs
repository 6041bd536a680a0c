//! Block nested-loop join, for a join with no keys.
//!
//! The build side is a backlog, which can be revoked at any `await`. Each driver gathers a chunk of
//! probe batches, and passes over the backlog once for each chunk.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use memweir::spill::{Backlog, OperatorContext, Phase, Record};

use super::BuildSide;
use super::all_pairs::{AllPairs, Rows};
use super::bound::BoundJoin;
use super::spec::JoinSide;
use super::unpaired::UnpairedRows;
use crate::cte::{BacklogScan, backlog_sink};
use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{Encoded, batches_of, live_bytes};

/// A chunk takes at most one part in this many of a driver's memory, since it cannot be revoked.
const CHUNK_SHARE: usize = 8;

/// What the drivers of one join share.
struct Shared {
    join: BoundJoin,
    build_rows: AtomicUsize,
    build_bytes: AtomicUsize,
    /// A match flag for each build row, in the order of the backlog, if the join needs them.
    matched: OnceLock<Vec<AtomicU64>>,
    running_probers: AtomicUsize,
}

impl Shared {
    fn is_matched(&self, row: usize) -> bool {
        self.matched.get().is_some_and(|flags| flags[row / 64].load(Relaxed) >> (row % 64) & 1 == 1)
    }

    fn set_matched(&self, row: usize) {
        if let Some(flags) = self.matched.get().filter(|_| !self.is_matched(row)) {
            flags[row / 64].fetch_or(1 << (row % 64), Relaxed);
        }
    }
}

pub(super) fn add(left: Flow, right: BuildSide, join: BoundJoin) -> Flow {
    let (resources, schema) = (join.resources, Arc::clone(&join.schema));
    let minimum_bytes = join.probe_bytes() + resources.scratch_bytes();
    let (build_rows, build_bytes, matched) = Default::default();
    let running_probers = AtomicUsize::new(left.drivers());
    let shared = Arc::new(Shared { join, build_rows, build_bytes, matched, running_probers });

    let (backlog, counted) = (Backlog::default(), Arc::clone(&shared));
    let sink = backlog_sink("nested_loop_join build", resources, &backlog, move |batch, rows| {
        counted.join.build.encode_values(batch, rows)?;
        counted.build_rows.fetch_add(rows.len(), Relaxed);
        counted.build_bytes.fetch_add(rows.total_bytes(), Relaxed);
        Ok(())
    });
    let build_pipelines = right.flow.end_in(right.pipeline, sink);

    let workspace_bytes = BacklogScan::workspace_bytes(&resources);
    let probe =
        Step::new("nested_loop_join probe", minimum_bytes, workspace_bytes, move |context| {
            let (shared, build) = (Arc::clone(&shared), Arc::new(backlog.clone()));
            let prober = Prober { context: context.clone(), shared, build: Arc::clone(&build) };
            Operator::new(&context, async move |port: Port| prober.run(port).await)
                .with_spillable(build)
        });
    left.then(schema, probe).fed_by(build_pipelines)
}

struct ProbeBatch {
    rows: Rows,
    /// The rows whose pairs can still change the result.
    open_rows: Vec<u32>,
}

struct Prober {
    context: OperatorContext,
    shared: Arc<Shared>,
    build: Arc<Backlog>,
}

impl Prober {
    async fn run(self, mut port: Port) -> Outcome {
        let Shared { join, build_rows, matched, running_probers, .. } = &*self.shared;
        let (build_rows, flags_build) =
            (build_rows.load(Relaxed), join.join_type.flags_build_matches());
        if build_rows == 0 && join.join_type.ignores_unmatched_left() {
            return Ok(());
        }
        if flags_build {
            let words = build_rows.div_ceil(64);
            let _room = self.context.reserve(|| matched.get().map_or(8 * words, |_| 0)).await?;
            matched
                .get_or_init(|| std::iter::repeat_with(AtomicU64::default).take(words).collect());
        }
        while let Some(chunk) = self.next_chunk(&mut port).await? {
            self.join_chunk(chunk, &mut port).await?;
        }
        if running_probers.fetch_sub(1, AcqRel) == 1 && flags_build {
            self.send_unpaired_build(&mut port).await?;
        }
        Ok(())
    }

    /// At least one batch. A pass reads the whole build side, so a chunk grows to the size of that
    /// while there is room.
    async fn next_chunk(&self, port: &mut Port) -> Outcome<Option<Vec<ProbeBatch>>> {
        let Shared { join, build_bytes, .. } = &*self.shared;
        let most_bytes = build_bytes.load(Relaxed).min(join.resources.driver_bytes() / CHUNK_SHARE);
        let (mut chunk, mut chunk_bytes) = (Vec::new(), 0);
        while let Some(batch) = port.recv().await {
            let (mut carried, rows) = (join.probe.carried(&batch), batch.num_rows());
            let bytes = live_bytes(&carried) + rows * Rows::LIST_BYTES;
            let room = match chunk_bytes + bytes < most_bytes {
                true => self.context.reserve_or_spill(|| 3 * bytes).await?,
                false => None,
            };
            if room.is_some() {
                carried = copy_of(join, &batch)?;
                chunk_bytes += size_of::<ProbeBatch>() + rows * Rows::LIST_BYTES;
                chunk_bytes += carried.iter().map(|it| it.get_array_memory_size()).sum::<usize>();
            }
            let open_rows = match join.guarded_rows(&batch) {
                Some(guarded) => guarded.valid_indices().map(|row| row as u32).collect(),
                None => (0..rows as u32).collect(),
            };
            let rows = Rows::new(join, JoinSide::Left, &carried, rows);
            chunk.push(ProbeBatch { rows, open_rows });
            if room.is_none() {
                break;
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    async fn join_chunk(&self, mut chunk: Vec<ProbeBatch>, port: &mut Port) -> Outcome {
        let (Self { context, shared, .. }, join) = (self, &self.shared.join);
        let (mut scan, mut next_row) = (self.scan(), 0);
        while chunk.iter().any(|batch| !batch.open_rows.is_empty())
            && let Some(block) = scan.next_block().await?
        {
            for (records, bytes) in batches_of(block.records(), &join.resources) {
                let rows = next_row..next_row + records.len();
                next_row = rows.end;
                // Without pairs in the result, a row's first match is all that counts.
                let is_open = |row| join.join_type.gives_pairs() || !shared.is_matched(row);
                let (rows, records): (Vec<_>, Vec<_>) =
                    rows.zip(records).filter(|&(row, _)| is_open(row)).unzip();
                if rows.is_empty() {
                    continue;
                }
                let room = context.reserve(|| 2 * bytes + rows.len() * Rows::LIST_BYTES).await?;
                let carried = context.timed(Phase::Recover, || join.build.decode(&records))?;
                let mut build = Rows::new(join, JoinSide::Right, &carried, rows.len());
                drop((room, records));
                self.join_batch(&mut chunk, &mut build, port).await?;
                let matched = rows.into_iter().zip(build.matched).filter(|&(_, flag)| flag);
                matched.for_each(|(row, _)| shared.set_matched(row));
            }
        }
        drop(scan);
        for ProbeBatch { rows, .. } in chunk {
            if join.join_type.flags_probe_matches() {
                let (columns, matched) = (rows.outputs.columns(), rows.matched);
                let room = context.reserve(|| live_bytes(columns)).await?;
                let unpaired = UnpairedRows::of_probe(join, columns, matched, |_| true)?;
                drop(room);
                unpaired.send(port, join).await?;
            }
        }
        Ok(())
    }

    async fn join_batch(
        &self,
        chunk: &mut [ProbeBatch],
        build: &mut Rows,
        port: &mut Port,
    ) -> Outcome {
        let (context, join) = (&self.context, &self.shared.join);
        let needs_one_pair = !join.join_type.gives_pairs() && !join.join_type.flags_build_matches();
        for ProbeBatch { rows: probe, open_rows } in chunk {
            if !open_rows.is_empty() {
                AllPairs { join, context, probe, probe_rows: open_rows, build }.run(port).await?;
            }
            if needs_one_pair {
                open_rows.retain(|&row| !probe.matched[row as usize]);
            }
        }
        Ok(())
    }

    async fn send_unpaired_build(&self, port: &mut Port) -> Outcome {
        let (Self { context, shared, .. }, join) = (self, &self.shared.join);
        let (mut scan, mut rows) = (self.scan(), 0..);
        while let Some(block) = scan.next_block().await? {
            for (records, bytes) in batches_of(block.records(), &join.resources) {
                let flags = rows.by_ref().map(|row| shared.is_matched(row));
                let chosen = records.into_iter().zip(flags);
                let (records, matched): (Vec<_>, _) =
                    chosen.filter(|&(_, flag)| join.join_type.gives_unpaired_build(flag)).unzip();
                let room = context.reserve(|| 2 * bytes).await?;
                let unpaired = UnpairedRows::of_build(join, &records, matched)?;
                drop((room, records));
                unpaired.send(port, join).await?;
            }
        }
        Ok(())
    }

    fn scan(&self) -> BacklogScan<'_> {
        BacklogScan::new(&self.build, &self.context, &self.shared.join.resources, Arc::default())
    }
}

/// The carried columns of `batch` in buffers of their own. A slice keeps whole buffers alive.
fn copy_of(join: &BoundJoin, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    let mut values = Encoded::default();
    join.probe.encode_values(batch, &mut values)?;
    join.probe.decode(&values.iter().map(|value| Record { key: &[], value }).collect::<Vec<_>>())
}
