//! A part of a merge that any thread can finish.

use memweir_tracker::MemoryError;

use super::entries::Entries;
use crate::record::Record;
use crate::storage::Block;

/// Records that follow those of all earlier ranges of a [`Merger`](super::Merger), and precede
/// those of all later ones. They are not yet in order among themselves.
///
/// ```
/// # use memweir_spill::*;
/// # use memweir_tracker::{MemoryManager, TaskKind};
/// # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
/// # let context = OperatorContext::new(&task.stage("example"));
/// # futures::executor::block_on(async {
/// # let layout = SpillLayout::new(64 << 10, 1);
/// let (sorter, merger) = (Sorter::new(&context, layout, 1 << 20), Merger::new(&context, layout));
/// for keys in [[b"yam", b"fig"], [b"pea", b"nut"]] {
///     sorter.push(keys.len(), |row| Record { key: keys[row], value: b"" }).await?;
///     merger.add(sorter.finish().await?);
/// }
/// let range = merger.next_range(Block::try_with_capacity(64 << 10)?).await?;
/// assert!(range.sorted()?.map(|record| record.key).eq([b"fig", b"nut", b"pea", b"yam"]));
/// # Ok::<(), Error>(()) })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct KeyRange {
    pub(super) block: Block,
    pub(super) rows: usize,
    pub(super) is_sorted: bool,
}

impl KeyRange {
    /// How many records it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Its records in key order. This allocates at most as much as its block takes.
    pub fn sorted(&self) -> Result<impl ExactSizeIterator<Item = Record<'_>>, MemoryError> {
        let blocks = std::slice::from_ref(&self.block);
        let mut entries = Entries::with_capacity(self.rows)?;
        let survey = entries.list(blocks, self.block.len())?;
        if !self.is_sorted {
            entries.sort(blocks, &survey)?;
        }
        Ok((0..entries.rows()).map(move |rank| entries.record(blocks, rank)))
    }
}
