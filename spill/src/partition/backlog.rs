//! Records that are written once and read by many, each at its own speed.

use std::sync::{Arc, OnceLock, Weak};

use memweir_tracker::Lock;

use super::{Partition, PartitionReader};
use crate::driver::{OperatorContext, Spillable};
use crate::error::Error;
use crate::storage::Block;

/// Numbered segments that any number of readers go through. A segment is spilled at most once, even
/// while it is being read, and is freed with the last clone.
///
/// The clones that are asked for their revocable bytes each report an equal share.
#[derive(Debug, Default)]
pub struct Backlog {
    segments: Arc<Lock<Vec<Partition>>>,
    /// Its weak count is the number of clones that report. A clone that no driver asks must take no
    /// share, or that share could not be revoked.
    reporters: Arc<()>,
    reporting: OnceLock<Weak<()>>,
}

impl Clone for Backlog {
    fn clone(&self) -> Self {
        let (segments, reporters) = (Arc::clone(&self.segments), Arc::clone(&self.reporters));
        Self { segments, reporters, reporting: OnceLock::new() }
    }
}

impl Backlog {
    /// Adds segments. Call it before anyone reads.
    pub fn append(&self, segments: Vec<Partition>) {
        self.segments.lock().extend(segments.into_iter().filter(|segment| !segment.is_empty()));
    }

    /// A reader of one segment, if there is one of that number. Its blocks are charged to the
    /// operator's workspace, and stay within `buffer_bytes`.
    pub fn reader(
        &self,
        segment: usize,
        context: &OperatorContext,
        buffer_bytes: usize,
    ) -> Option<BacklogReader<'_>> {
        let (backlog, context) = (self, context.clone());
        let reader = BacklogReader { backlog, segment, context, buffer_bytes, next: 0, disk: None };
        (segment < self.segments.lock().len()).then_some(reader)
    }
}

impl Spillable for Backlog {
    fn revocable_bytes(&self) -> usize {
        self.reporting.get_or_init(|| Arc::downgrade(&self.reporters));
        let bytes: usize = self.segments.lock().iter().map(Partition::resident_bytes).sum();
        bytes.div_ceil(Arc::weak_count(&self.reporters))
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        super::spill_each(self.segments.lock().iter_mut().rev(), context, bytes).map(drop)
    }
}

/// Gives the blocks of one segment of a [`Backlog`] in order, wherever they are by then.
#[derive(Debug)]
pub struct BacklogReader<'a> {
    backlog: &'a Backlog,
    segment: usize,
    context: OperatorContext,
    buffer_bytes: usize,
    /// The number of the next block. A spill keeps the blocks' order, so it stays valid.
    next: usize,
    /// A reader of the blocks on disk, and the number of the one that it gives next.
    disk: Option<(PartitionReader, usize)>,
}

impl BacklogReader<'_> {
    /// A copy of the next block, or `None` at the end.
    pub async fn next_block(&mut self) -> Result<Option<Block>, Error> {
        loop {
            while let Some((reader, position)) = &mut self.disk {
                let Some(block) = reader.next_block().await? else { break };
                *position += 1;
                // A segment that was spilled in mid-read is read from its start again.
                if *position > self.next {
                    self.next += 1;
                    return Ok(Some(block));
                }
            }
            self.disk = None;

            let segments = &self.backlog.segments;
            let bytes = || Block::footprint(segments.lock()[self.segment].largest_block_bytes());
            let _room = self.context.reserve_in(self.context.workspace(), bytes).await?;
            let segment = &segments.lock()[self.segment];
            let Some(index) = self.next.checked_sub(segment.stream.blocks()) else {
                self.disk = Some((segment.disk_reader(0, &self.context, self.buffer_bytes)?, 0));
                continue;
            };
            let Some(block) = segment.resident.get(index) else { return Ok(None) };
            let mut copy = self
                .context
                .workspace()
                .in_scope(|| Block::try_with_capacity(block.len()))?
                .with_layout(block.layout());
            self.next += usize::from(copy.append([block]));
            return Ok(Some(copy));
        }
    }
}
