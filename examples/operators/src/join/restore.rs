//! Joins a pair of partitions from disk: whole, split again, or in chunks.

use memweir::PodArray;
use memweir::limits::Reservation;
use memweir::spill::{Block, Partition, PartitionReader, Partitioner, Phase, SpillLayout};

use super::matcher::{Lookup, Matches};
use super::probe::Prober;
use super::table::JoinTable;
use super::unpaired::UnpairedRows;
use crate::error::Outcome;
use crate::resources::{huge_row_bytes, split_layout};
use crate::rows::{batches_of, send_pieces};

/// The deepest split. With eight partitions a level, it allows more than a million parts.
const MAX_DEPTH: u32 = 6;

/// Links address 2 GiB, and blocks may be part empty.
const LARGEST_CHUNK_BYTES: usize = 256 << 20;

/// Which probe rows have had a match in any chunk so far. Empty when there is only one chunk.
#[derive(Default)]
struct ProbeMatchFlags(PodArray<u64>);

impl ProbeMatchFlags {
    fn get(&self, row: usize) -> bool {
        self.0.get(row / 64).is_some_and(|word| word >> (row % 64) & 1 == 1)
    }

    fn set(&mut self, row: usize) {
        if let Some(word) = self.0.get_mut(row / 64) {
            *word |= 1 << (row % 64);
        }
    }
}

impl Prober {
    pub(super) async fn join_spilled(&mut self, build: Partition, probe: Partition) -> Outcome {
        let join_type = self.join.join_type;
        let mut pairs = vec![(build, probe, true)];
        while let Some((build, probe, may_split)) = pairs.pop() {
            if (probe.is_empty() && !join_type.flags_build_matches())
                || (build.is_empty() && !join_type.keeps_unmatched_probe())
            {
                continue;
            }
            let probe_bytes = self.probe_bytes(&build, &probe);
            let whole_bytes = JoinTable::index_bytes_of(&self.join, &build)
                .map(|bytes| bytes + build.bytes_to_load());
            let room = match whole_bytes {
                Some(bytes) => self.reserve_table(bytes, probe_bytes).await?,
                None => None,
            };
            if let Some(room) = room {
                let mut reader = self.build_reader(build);
                let table = self.load_table(&mut reader, &mut None, usize::MAX).await?;
                drop(room);
                let reader = probe.into_reader(&self.context, self.join.layout.reader_bytes());
                self.probe_table(&table, reader, &mut ProbeMatchFlags::default(), true).await?;
            } else if may_split && build.depth() < MAX_DEPTH && build.blocks() > 1 {
                let wanted = whole_bytes.map_or(usize::MAX, |bytes| {
                    8 * bytes / self.join.resources.driver_bytes().max(1)
                });
                let (layout, depth, rows) =
                    (split_layout(self.join.layout, wanted), build.depth() + 1, build.rows());
                let builds = self.split(build, layout, depth).await?;
                let probes = self.split(probe, layout, depth).await?;
                // A part that kept nearly all the rows has a hot key, or keys whose hashes collide.
                pairs.extend(builds.into_iter().zip(probes).map(|(build, probe)| {
                    let shrank = build.rows() < rows - rows / 10;
                    (build, probe, shrank)
                }));
            } else {
                self.join_in_chunks(build, probe).await?;
            }
        }
        Ok(())
    }

    /// What probing takes, with the copies of a row that has a block to itself.
    fn probe_bytes(&self, build: &Partition, probe: &Partition) -> usize {
        let layout = self.join.layout;
        self.join.probe_bytes()
            + 4 * (huge_row_bytes(build, layout) + huge_row_bytes(probe, layout))
    }

    /// Room for a table, if there is room to probe it too: nothing can revoke it once it is built.
    async fn reserve_table(
        &self,
        bytes: usize,
        probe_bytes: usize,
    ) -> Outcome<Option<Reservation>> {
        self.context.reserve_or_spill(|| bytes + probe_bytes).await
    }

    async fn split(
        &self,
        partition: Partition,
        layout: SpillLayout,
        depth: u32,
    ) -> Outcome<Vec<Partition>> {
        let partitioner = Partitioner::spilling(&self.context, layout, depth);
        let mut reader = partition.into_reader(&self.context, self.join.layout.reader_bytes());
        while let Some(block) = reader.next_block().await? {
            for (records, _) in batches_of(block.records(), &self.join.resources) {
                self.join
                    .resources
                    .partition(&partitioner, records.len(), |row| records[row])
                    .await?;
            }
        }
        let parts = partitioner.finish()?;
        self.context.drain(0).await?;
        Ok(parts)
    }

    async fn join_in_chunks(&mut self, build: Partition, mut probe: Partition) -> Outcome {
        let mut flags = ProbeMatchFlags::default();
        if self.join.join_type.flags_probe_matches() {
            let words = probe.rows().div_ceil(64) as usize;
            let _room = self.context.reserve(|| flags.0.bytes_to_add(words)).await?;
            flags.0.try_resize(words, 0)?;
        }
        // One block and its index must fit, however short its records or long its one record.
        let block_bytes = Block::footprint(build.largest_block_bytes());
        let least_bytes = self.join.least_chunk_bytes();
        let least_bytes =
            (least_bytes - flags.0.allocated_bytes().min(least_bytes / 2)).max(3 * block_bytes);
        let probe_bytes = self.probe_bytes(&build, &probe);
        let (mut reader, mut carried) = (self.build_reader(build), None);
        loop {
            let (room, bytes) = self.reserve_chunk(least_bytes, probe_bytes).await?;
            let spare_bytes = self.join.layout.reader_bytes().max(2 * block_bytes);
            let table = self
                .load_table(&mut reader, &mut carried, bytes.saturating_sub(spare_bytes))
                .await?;
            drop(room);
            let probe_reader = probe.reread(&self.context, self.join.layout.reader_bytes())?;
            self.probe_table(&table, probe_reader, &mut flags, carried.is_none()).await?;
            if carried.is_none() {
                return Ok(());
            }
        }
    }

    /// The largest chunk that can be had now, and its size. Each one costs a pass over the probe rows.
    async fn reserve_chunk(
        &self,
        least_bytes: usize,
        probe_bytes: usize,
    ) -> Outcome<(Reservation, usize)> {
        let mut bytes = self.join.resources.driver_bytes().min(LARGEST_CHUNK_BYTES);
        while bytes > least_bytes {
            if let Some(room) = self.reserve_table(bytes, probe_bytes).await? {
                return Ok((room, bytes));
            }
            bytes /= 2;
        }
        Ok((self.context.reserve(|| least_bytes).await?, least_bytes))
    }

    fn build_reader(&self, build: Partition) -> PartitionReader {
        build
            .into_reader(&self.context, self.join.layout.reader_bytes())
            .charged_to(self.context.tracker())
    }

    /// Indexes as many blocks as fit in `most_bytes`, and at least one. The first that does not fit
    /// is left in `carried`, which the next call starts from.
    async fn load_table(
        &self,
        reader: &mut PartitionReader,
        carried: &mut Option<Block>,
        most_bytes: usize,
    ) -> Outcome<JoinTable> {
        let (mut blocks, mut rows, mut block_bytes, mut largest_bytes) = (Vec::new(), 0, 0, 0);
        loop {
            let block = match carried.take() {
                Some(block) => Some(block),
                None => reader.next_block().await?,
            };
            let Some(block) = block else { break };
            let more_rows = rows + block.records().count();
            (block_bytes, largest_bytes) =
                (block_bytes + block.capacity(), block.len().max(largest_bytes));
            let index_bytes = JoinTable::index_bytes(
                &self.join,
                more_rows as u64,
                blocks.len() + 1,
                largest_bytes,
            );
            if !blocks.is_empty()
                && index_bytes.is_none_or(|bytes| bytes + block_bytes > most_bytes)
            {
                *carried = Some(block);
                break;
            }
            rows = more_rows;
            blocks.push(block);
        }
        Ok(self.context.timed(Phase::Recover, || JoinTable::build(&self.join, blocks, rows))?)
    }

    async fn probe_table(
        &mut self,
        table: &JoinTable,
        mut reader: PartitionReader,
        flags: &mut ProbeMatchFlags,
        is_last: bool,
    ) -> Outcome {
        let Self { port, context, join } = self;
        let mut first_row = 0;
        while let Some(block) = reader.next_block().await? {
            for (records, bytes) in batches_of(block.records(), &join.resources) {
                let estimate = || 2 * bytes + join.resources.batch_bytes();
                let room = context.reserve(estimate).await?;
                let lookups = records
                    .iter()
                    .enumerate()
                    .map(|(row, record)| Lookup::new(table, join.resources.hash(record.key), row));
                let mut matches = Matches::find(lookups.collect(), |row| records[row].key);
                let columns = context.timed(Phase::Recover, || join.probe.decode(&records))?;
                drop(room);

                while matches.has_more_pairs(join) {
                    let room = context.reserve(estimate).await?;
                    let pairs = matches.next_pairs(join, &columns)?;
                    drop(room);
                    if let Some(pairs) = pairs {
                        send_pieces(port, pairs, &join.resources).await;
                    }
                }
                if join.join_type.flags_probe_matches() {
                    let mut matched = matches.into_matched(join, records.len());
                    for (row, is_matched) in (first_row..).zip(&mut matched) {
                        *is_matched |= flags.get(row);
                        if *is_matched {
                            flags.set(row);
                        }
                    }
                    if is_last {
                        UnpairedRows::of_probe(join, &columns, matched, |_| true)?
                            .send(port, join)
                            .await?;
                    }
                }
                first_row += records.len();
            }
        }
        self.send_unpaired_build(table).await
    }
}
