//! Joins a pair of partitions one table at a time: the whole build side, or chunks of it.
//!
//! A table can be revoked at any `await`. Its rows then go back to disk as a [`Piece`], which
//! remembers how far the table had got, and are loaded again in whatever chunks fit by then.

use memweir::limits::Reservation;
use memweir::spill::{Block, Partition, Phase};

use super::pass::{Pass, ProbeSide, Progress};
use super::probe::Prober;
use super::table::JoinTable;
use crate::error::Outcome;

/// Links address 2 GiB, and blocks may be part empty.
pub(super) const LARGEST_CHUNK_BYTES: usize = 256 << 20;

/// Consecutive blocks of the build side that are on disk, and have all got equally far.
struct Piece {
    build: Partition,
    /// The number of its first block in the whole build side.
    first_block: usize,
    loaded_blocks: usize,
    progress: Progress,
    /// The most that a chunk of it is given.
    most_bytes: usize,
    was_revoked: bool,
}

/// Memory for one table.
pub(super) struct Room {
    pub(super) reservation: Reservation,
    /// What its blocks and index may take, with the buffers of their reader.
    pub(super) bytes: usize,
    pub(super) revocable_bytes: usize,
}

impl Prober {
    /// Joins in one table if there is room for the `whole` build side, and otherwise in chunks of
    /// up to `most_bytes`.
    pub(super) async fn join_pair(
        &mut self,
        build: Partition,
        probe: Partition,
        mut whole: Option<Room>,
        most_bytes: usize,
    ) -> Outcome {
        let probe_bytes = self.probe_bytes(&build, &probe);
        let block_bytes = Block::footprint(build.largest_block_bytes());
        let reader_bytes = self.join.layout.reader_bytes().max(2 * block_bytes);
        // Once the whole table is revoked, each probe row needs a flag, which must not cost more.
        if let Some(room) = whole.as_mut().filter(|_| self.join.join_type.flags_probe_matches()) {
            room.revocable_bytes =
                room.revocable_bytes.saturating_sub(probe.rows().div_ceil(8) as usize);
        }
        let mut probe = ProbeSide::new(probe);
        let mut pieces = vec![Piece {
            build,
            first_block: 0,
            loaded_blocks: 0,
            progress: Progress::START,
            most_bytes,
            was_revoked: false,
        }];
        while let Some(mut piece) = pieces.pop() {
            let (room, table_bytes) = match whole.take() {
                Some(room) => (room, usize::MAX),
                None => {
                    probe.keep_match_flags(&self.context, &self.join).await?;
                    let least_bytes = self.least_bytes(&probe, block_bytes);
                    let room =
                        self.reserve_chunk(least_bytes, piece.most_bytes, probe_bytes).await?;
                    let table_bytes = room.bytes.saturating_sub(reader_bytes);
                    (room, table_bytes)
                }
            };
            // Each revocation but the first halves the chunk. That ends at one that the minimum
            // holds, so a row is written only a few times however often memory is taken away.
            let most_bytes = if piece.was_revoked { room.bytes / 2 } else { room.bytes };
            let Some(blocks) = self.load_table(&mut piece, room, table_bytes).await? else {
                pieces.push(Piece { most_bytes, was_revoked: true, ..piece });
                continue;
            };
            let (first_block, progress) = (piece.first_block + piece.loaded_blocks, piece.progress);
            let was_revoked = piece.was_revoked;
            piece.loaded_blocks += blocks;
            pieces.extend(Some(piece).filter(|piece| piece.loaded_blocks < piece.build.blocks()));

            let mut pass = Pass { first_block, progress, is_last: pieces.is_empty() };
            let is_done = self.run_pass(&mut pass, &mut probe).await?;
            if let Some(build) = self.restored.clear().filter(|_| !is_done) {
                let whole_bytes =
                    self.whole_bytes(&build).map_or(usize::MAX, |bytes| bytes + reader_bytes);
                pieces.push(Piece {
                    build,
                    first_block,
                    loaded_blocks: 0,
                    progress: pass.progress,
                    most_bytes: if was_revoked { most_bytes.min(whole_bytes) } else { whole_bytes },
                    was_revoked: true,
                });
            }
        }
        Ok(())
    }

    /// The smallest chunk. One block and its index must fit, however short its records or long its
    /// one record.
    fn least_bytes(&self, probe: &ProbeSide, block_bytes: usize) -> usize {
        let held_bytes = self.join.least_chunk_bytes();
        (held_bytes - probe.flag_bytes().min(held_bytes / 2)).max(3 * block_bytes)
    }

    /// The largest chunk that can be had now, since each one costs a pass over the probe rows.
    async fn reserve_chunk(
        &self,
        least_bytes: usize,
        most_bytes: usize,
        probe_bytes: usize,
    ) -> Outcome<Room> {
        let mut bytes = most_bytes.min(LARGEST_CHUNK_BYTES);
        while bytes > least_bytes {
            if let Some(room) = self.reserve_table(bytes, probe_bytes).await? {
                return Ok(room);
            }
            bytes /= 2;
        }
        let reservation = self.context.reserve(|| least_bytes).await?;
        Ok(Room { reservation, bytes: least_bytes, revocable_bytes: 0 })
    }

    /// Indexes as many of the next blocks as fit in `table_bytes`, and at least one. Returns their
    /// number, or `None` if it was revoked meanwhile.
    async fn load_table(
        &self,
        piece: &mut Piece,
        room: Room,
        table_bytes: usize,
    ) -> Outcome<Option<usize>> {
        let Self { context, join, restored, .. } = self;
        restored.start_loading(room.reservation, room.revocable_bytes);
        let reader =
            piece.build.reread_from(piece.loaded_blocks, context, join.layout.reader_bytes());
        let mut reader = reader?.charged_to(context.tracker());
        let (mut blocks, mut rows, mut block_bytes, mut largest_bytes) = (0, 0, 0, 0);
        while let Some(block) = reader.next_block().await? {
            let more_rows = rows + block.records().count();
            block_bytes += block.capacity();
            largest_bytes = block.len().max(largest_bytes);
            let index_bytes =
                JoinTable::index_bytes(join, more_rows as u64, blocks + 1, largest_bytes);
            let fits = index_bytes.is_some_and(|bytes| bytes + block_bytes <= table_bytes);
            if blocks > 0 && !fits || !restored.add_block(block) {
                break;
            }
            (blocks, rows) = (blocks + 1, more_rows);
        }
        drop(reader);
        Ok(context.timed(Phase::Recover, || restored.index(join, rows))?.then_some(blocks))
    }
}
