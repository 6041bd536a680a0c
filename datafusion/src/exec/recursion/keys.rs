//! A set of byte keys that moves to disk when it outgrows its memory.
//!
//! While the keys fit in a hash table, an insertion says at once whether a key is new. After that
//! they are partitioned by hash, and new records are *deferred*. Resolving those reads only the
//! partitions that have some, so a round of few rows reads little of the set.

use datafusion::common::HashSet;
use memweir::Error;
use memweir::containers::{KeyHasher, KeyIds};
use memweir::spill::{Block, OperatorContext, Partition, PartitionReader, Record, SpillLayout};

const PARTITIONS: usize = 64;

/// The most that a deferred record takes besides its bytes: an entry in a set, and one in a list.
const ENTRY_BYTES: usize = 104;

pub(super) struct Keys {
    pub(super) context: OperatorContext,
    hasher: KeyHasher,
    most_bytes: usize,
    layout: SpillLayout,
    /// `None` once the keys are in `known`.
    table: Option<KeyIds>,
    /// By partition number, as is `deferred`.
    known: Vec<Log>,
    deferred: Vec<Log>,
    /// The number of the partition that is being resolved, and the rest of its deferred records.
    resolving: Option<(usize, PartitionReader)>,
}

/// Deferred records of one partition that fit in memory together.
pub(super) struct Chunk {
    partition: usize,
    blocks: Vec<Block>,
    rows: usize,
}

/// Records on disk, and then a block that is not full yet. Keeping that block open saves each
/// small round a write, and later ones a read.
#[derive(Default)]
struct Log {
    written: Partition,
    tail: Block,
}

impl Log {
    async fn push(
        &mut self,
        record: Record<'_>,
        context: &OperatorContext,
        layout: SpillLayout,
    ) -> Result<(), Error> {
        while !self.tail.push_record(record) {
            self.write_tail(context, layout).await?;
            let bytes = layout.block_bytes().max(Block::footprint(record.max_stored_bytes()));
            let _room = context.tracker().reserve(bytes).await?;
            self.tail = Block::try_with_capacity(bytes)?;
        }
        if self.tail.capacity() > layout.block_bytes() {
            self.write_tail(context, layout).await?;
        }
        Ok(())
    }

    async fn write_tail(
        &mut self,
        context: &OperatorContext,
        layout: SpillLayout,
    ) -> Result<(), Error> {
        self.close_tail();
        self.written.spill(context)?;
        context.drain(layout.reader_bytes()).await
    }

    fn close_tail(&mut self) {
        let rows = self.tail.records().count() as u64;
        self.written.push(std::mem::take(&mut self.tail), rows);
    }

    fn is_empty(&self) -> bool {
        self.written.is_empty() && self.tail.is_empty()
    }
}

impl Keys {
    /// It keeps within about `most_bytes`. Call it in the tracker of `context`.
    pub(super) fn new(context: OperatorContext, most_bytes: usize) -> Self {
        let logs = || std::iter::repeat_with(Log::default).take(PARTITIONS).collect();
        Self {
            context,
            hasher: KeyHasher::default(),
            most_bytes,
            layout: SpillLayout::new(most_bytes / 8, PARTITIONS),
            table: Some(KeyIds::new()),
            known: logs(),
            deferred: logs(),
            resolving: None,
        }
    }

    /// Which of `records` are known to be new. It says that of none that it defers.
    pub(super) async fn insert(&mut self, records: &[Record<'_>]) -> Result<Vec<bool>, Error> {
        let Self { context, hasher, layout, .. } = self;
        let partitioning = layout.partitioning(0);
        if let Some(table) = &mut self.table {
            let key_bytes = records.iter().map(|record| record.key.len()).sum();
            let more_bytes = table.bytes_to_add(records.len(), key_bytes);
            let room = match table.allocated_bytes() + more_bytes <= self.most_bytes {
                true => context.reserve_or_spill(|| more_bytes).await?,
                false => None,
            };
            if room.is_some() {
                let is_new = |&Record { key, .. }: &Record<'_>| {
                    let next_id = table.len();
                    Ok(table.try_intern(hasher.hash_bytes(key), key)? as usize == next_id)
                };
                return records.iter().map(is_new).collect();
            }
            for id in 0..table.len() as u32 {
                let key = table.key(id);
                let log = &mut self.known[partitioning.of(hasher.hash_bytes(key))];
                log.push(Record { key, value: &[] }, context, *layout).await?;
            }
            self.table = None;
        }
        for &record in records {
            let log = &mut self.deferred[partitioning.of(hasher.hash_bytes(record.key))];
            log.push(record, context, *layout).await?;
        }
        Ok(vec![false; records.len()])
    }

    /// Takes some deferred records, if any are left.
    pub(super) async fn next_chunk(&mut self) -> Result<Option<Chunk>, Error> {
        loop {
            if let Some((partition, reader)) = &mut self.resolving {
                let (mut blocks, mut rows, mut block_bytes) = (Vec::new(), 0, 0);
                while block_bytes + rows * ENTRY_BYTES <= self.most_bytes / 4
                    && let Some(block) = reader.next_block().await?
                {
                    rows += block.records().count();
                    block_bytes += block.capacity();
                    blocks.push(block);
                }
                if rows > 0 {
                    return Ok(Some(Chunk { partition: *partition, blocks, rows }));
                }
                self.resolving = None;
            }
            let Some(partition) = self.deferred.iter().position(|log| !log.is_empty()) else {
                return Ok(None);
            };
            let mut log = std::mem::take(&mut self.deferred[partition]);
            log.close_tail();
            let reader = log.written.into_reader(&self.context, self.layout.reader_bytes());
            self.resolving = Some((partition, reader));
        }
    }

    /// Adds the keys of `chunk`, and returns the first record of each new one, block by block.
    pub(super) async fn resolve<'a>(
        &mut self,
        chunk: &'a Chunk,
    ) -> Result<Vec<Vec<Record<'a>>>, Error> {
        let (context, known) = (&self.context, &mut self.known[chunk.partition]);
        let _room = context.tracker().reserve(chunk.rows * ENTRY_BYTES).await?;
        let mut unknown = HashSet::<&[u8]>::with_capacity(chunk.rows);
        unknown.extend(chunk.blocks.iter().flat_map(Block::records).map(|record| record.key));
        let mut reader = known.written.reread(context, self.layout.reader_bytes())?;
        while let Some(block) = reader.next_block().await? {
            block.records().for_each(|record| _ = unknown.remove(record.key));
        }
        known.tail.records().for_each(|record| _ = unknown.remove(record.key));

        let mut new = Vec::new();
        for block in &chunk.blocks {
            let records: Vec<_> = block.records().filter(|it| unknown.remove(it.key)).collect();
            for &Record { key, .. } in &records {
                known.push(Record { key, value: &[] }, context, self.layout).await?;
            }
            new.push(records);
        }
        Ok(new)
    }
}
