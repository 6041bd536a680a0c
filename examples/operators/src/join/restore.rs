//! Chooses how to join a pair of partitions from disk: whole, split again, or in chunks.

use memweir::spill::{Partition, Partitioner, SpillLayout};

use super::chunks::{LARGEST_CHUNK_BYTES, Room};
use super::keys::Routing;
use super::probe::Prober;
use super::table::JoinTable;
use crate::error::Outcome;
use crate::resources::{huge_row_bytes, split_layout};

/// The deepest split. With eight partitions a level, it allows more than a million parts.
const MAX_DEPTH: u32 = 6;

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
            let whole_bytes = self.whole_bytes(&build);
            let room = match whole_bytes {
                Some(bytes) => self.reserve_table(bytes, probe_bytes).await?,
                None => None,
            };
            let chunk_bytes = match whole_bytes.filter(|_| room.is_none()) {
                Some(bytes) => self.few_chunks_bytes(bytes, probe_bytes).await?,
                None => None,
            };
            let fits = room.is_some() || chunk_bytes.is_some();
            if !fits && may_split && build.depth() < MAX_DEPTH && build.blocks() > 1 {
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
                let most_bytes = chunk_bytes.unwrap_or(self.join.resources.driver_bytes());
                self.join_pair(build, probe, room, most_bytes).await?;
            }
        }
        Ok(())
    }

    /// The size of a chunk that there is room for, if two or three hold a table of `whole_bytes`.
    /// Reading the probe rows that often costs less than writing both sides again.
    async fn few_chunks_bytes(
        &self,
        whole_bytes: usize,
        probe_bytes: usize,
    ) -> Outcome<Option<usize>> {
        for chunks in [2, 3] {
            // A chunk's index is rounded up more than its share of the whole one.
            let bytes = whole_bytes / chunks / 8 * 9 + self.join.layout.reader_bytes();
            if bytes <= LARGEST_CHUNK_BYTES
                && self.reserve_table(bytes, probe_bytes).await?.is_some()
            {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// What probing takes, with the copies of a row that has a block to itself.
    pub(super) fn probe_bytes(&self, build: &Partition, probe: &Partition) -> usize {
        let layout = self.join.layout;
        self.join.probe_bytes()
            + 4 * (huge_row_bytes(build, layout) + huge_row_bytes(probe, layout))
    }

    /// What a table of all of `build` takes, or `None` if it is too large for one.
    pub(super) fn whole_bytes(&self, build: &Partition) -> Option<usize> {
        Some(JoinTable::index_bytes_of(&self.join, build)? + build.bytes_to_load())
    }

    /// Room for a table, if there is room to probe it too. Otherwise probing would revoke it.
    pub(super) async fn reserve_table(
        &self,
        bytes: usize,
        probe_bytes: usize,
    ) -> Outcome<Option<Room>> {
        let reservation = self.context.reserve_or_spill(|| bytes + probe_bytes).await?;
        // Force-spill tests each path once, so it leaves restored data alone.
        let revocable_bytes = match self.context.forces_spill() {
            true => 0,
            false => bytes.saturating_sub(self.join.least_chunk_bytes()),
        };
        Ok(reservation.map(|reservation| Room { reservation, bytes, revocable_bytes }))
    }

    pub(super) async fn split(
        &self,
        partition: Partition,
        layout: SpillLayout,
        depth: u32,
    ) -> Outcome<Vec<Partition>> {
        let partitioner = Partitioner::spilling(&self.context, layout, depth);
        let mut reader = partition.into_reader(&self.context, self.join.layout.reader_bytes());
        while let Some(block) = reader.next_block().await? {
            Routing::ByKey.scatter(&self.join, &block, &partitioner).await?;
        }
        let parts = partitioner.finish()?;
        self.context.drain(0).await?;
        Ok(parts)
    }
}
