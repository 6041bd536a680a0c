//! What the drivers of one join share: the build partitions, wherever each is.
//!
//! A partition waits in the queue, is indexed as a table, or is on disk. Probers take a snapshot
//! of the tables for each batch. A revoked table leaves the next snapshot at once, and is written
//! by the prober that drops the last reference to it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use arrow::array::ArrayRef;
use memweir::spill::{LatchGuard, OperatorContext, Partition, PartitionQueue, Spillable};

use super::keys::Routing;
use super::lookup::Tables;
use super::spec::JoinType;
use super::table::JoinTable;
use crate::error::Outcome;
use memweir::Lock;

/// By partition number. `None` where the partition is on disk.
pub(super) type Snapshot = Arc<Vec<Option<Arc<JoinTable>>>>;

pub(super) struct JoinState {
    pub(super) queue: PartitionQueue,
    /// Chosen by the first builder that partitions, or else at the end of the build.
    pub(super) routing: OnceLock<Routing>,
    /// What the builders have gathered before that.
    pub(super) gathered_bytes: AtomicUsize,
    pub(super) build_has_rows: AtomicBool,
    pub(super) build_has_null: AtomicBool,
    /// Some build row has a key that a probe row could match.
    pub(super) build_has_keys: AtomicBool,
    /// Keeps the pipelines that feed the probe side from being skipped.
    probe_side_wanted: Lock<Option<LatchGuard>>,
    probers: usize,
    inner: Lock<Inner>,
}

struct Inner {
    tables: Snapshot,
    table_bytes: usize,
    /// Revoked, and still in some prober's snapshot or pin.
    retiring: Vec<(usize, Arc<JoinTable>)>,
    /// The build and probe rows on disk, by partition number.
    spilled: Vec<(Partition, Partition)>,
    /// A single table's rows on disk. They are partitioned later, so that all drivers can join them.
    unpartitioned: Option<Partition>,
}

impl Inner {
    /// False while a revoked table waits only for a snapshot to be dropped. Its memory is about to
    /// be freed, so revoking another would free more than is needed.
    fn may_revoke(&self) -> bool {
        self.retiring.iter().all(|(_, table)| table.pins.load(Relaxed) > 0)
    }
}

/// Keeps one table for a prober that may wait for long, with no snapshot.
pub(super) struct PinnedTable(usize, Arc<JoinTable>);

impl PinnedTable {
    pub(super) fn new(tables: &Snapshot, number: usize) -> Option<Self> {
        let table = tables[number].clone()?;
        table.pins.fetch_add(1, Relaxed);
        Some(Self(number, table))
    }

    pub(super) fn number(&self) -> usize {
        self.0
    }
}

impl Drop for PinnedTable {
    fn drop(&mut self) {
        self.1.pins.fetch_sub(1, Relaxed);
    }
}

impl JoinState {
    pub(super) fn new(partitions: usize, probers: usize, probe_side_wanted: LatchGuard) -> Self {
        let spilled = std::iter::repeat_with(Default::default).take(partitions).collect();
        let inner = Inner {
            tables: Arc::new(vec![None; partitions]),
            table_bytes: 0,
            retiring: Vec::new(),
            spilled,
            unpartitioned: None,
        };
        let (build_has_rows, build_has_null, build_has_keys) = Default::default();
        Self {
            queue: PartitionQueue::new(probers),
            routing: OnceLock::new(),
            gathered_bytes: AtomicUsize::new(0),
            build_has_rows,
            build_has_null,
            build_has_keys,
            probe_side_wanted: Lock::new(Some(probe_side_wanted)),
            probers,
            inner: Lock::new(inner),
        }
    }

    pub(super) fn is_single(&self) -> bool {
        self.routing.get() == Some(&Routing::Single)
    }

    /// The tables of `snapshot`, and the pinned one.
    pub(super) fn tables<'a>(
        &self,
        snapshot: &'a Snapshot,
        pin: Option<&'a PinnedTable>,
    ) -> Tables<'a> {
        let used = if self.is_single() { &snapshot[..1] } else { &snapshot[..] };
        let mut tables: Vec<_> = used.iter().map(Option::as_deref).collect();
        if let Some(PinnedTable(number, table)) = pin {
            tables[*number] = Some(table);
        }
        Tables(tables)
    }

    /// After the build: cancels the probe side if none of its rows can change the result.
    pub(super) fn end_build(&self, join_type: JoinType) {
        let is_unwanted = match join_type {
            JoinType::NotIn => self.build_has_null.load(Relaxed),
            other => other.ignores_unmatched_left() && !self.build_has_keys.load(Relaxed),
        };
        self.probe_side_wanted.lock().take_if(|_| is_unwanted);
    }

    pub(super) fn wants_probe_side(&self) -> bool {
        self.probe_side_wanted.lock().is_some()
    }

    pub(super) fn add_table(&self, number: usize, table: JoinTable) {
        let mut inner = self.inner.lock();
        inner.table_bytes += table.allocated_bytes();
        Arc::make_mut(&mut inner.tables)[number] = Some(Arc::new(table));
    }

    /// Gives the single `table` its decoded columns, unless it has been revoked meanwhile.
    pub(super) fn add_decoded(&self, table: &JoinTable, columns: Vec<ArrayRef>) {
        let mut inner = self.inner.lock();
        if inner.tables[0].is_some() {
            table.rows.set_decoded(columns);
            inner.table_bytes += table.rows.decoded_bytes();
        }
    }

    pub(super) fn add_spilled_build(
        &self,
        number: usize,
        build: Partition,
        context: &OperatorContext,
    ) -> Outcome {
        self.spill_build(&mut self.inner.lock(), number, build, context)
    }

    fn spill_build(
        &self,
        inner: &mut Inner,
        number: usize,
        mut build: Partition,
        context: &OperatorContext,
    ) -> Outcome {
        build.spill(context)?;
        match self.is_single() {
            true => inner.unpartitioned = Some(build),
            false => inner.spilled[number].0.merge(build),
        }
        Ok(())
    }

    pub(super) fn take_unpartitioned(&self) -> Option<Partition> {
        self.inner.lock().unpartitioned.take()
    }

    pub(super) fn add_partitioned(&self, partitions: Vec<Partition>) {
        let spilled = &mut self.inner.lock().spilled;
        spilled.iter_mut().zip(partitions).for_each(|((build, _), more)| build.merge(more));
    }

    pub(super) fn add_spilled_probe(&self, partitions: Vec<Partition>) {
        self.inner
            .lock()
            .spilled
            .iter_mut()
            .zip(partitions)
            .for_each(|((_, probe), more)| probe.merge(more));
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Arc::clone(&self.inner.lock().tables)
    }

    /// Writes the revoked tables that nobody is using any more, and says if there were any.
    pub(super) fn retire(&self, context: &OperatorContext) -> Outcome<bool> {
        let inner = &mut *self.inner.lock();
        let mut wrote_any = false;
        for (number, table) in std::mem::take(&mut inner.retiring) {
            match Arc::try_unwrap(table) {
                Ok(table) => {
                    self.spill_build(inner, number, table.into_partition(), context)?;
                    wrote_any = true;
                }
                Err(table) => inner.retiring.push((number, table)),
            }
        }
        Ok(wrote_any)
    }

    /// After the probe: takes one of the tables that stayed in memory.
    pub(super) fn take_table(&self) -> Option<Arc<JoinTable>> {
        let mut inner = self.inner.lock();
        let table = Arc::make_mut(&mut inner.tables).iter_mut().find_map(Option::take)?;
        inner.table_bytes -= table.allocated_bytes();
        Some(table)
    }

    /// After the probe: takes the build and probe rows of one partition on disk.
    pub(super) fn take_spilled(&self) -> Option<(Partition, Partition)> {
        self.inner
            .lock()
            .spilled
            .iter_mut()
            .find(|(build, probe)| !build.is_empty() || !probe.is_empty())
            .map(std::mem::take)
    }
}

impl Spillable for JoinState {
    fn revocable_bytes(&self) -> usize {
        let inner = self.inner.lock();
        let table_bytes = if inner.may_revoke() { inner.table_bytes } else { 0 };
        self.queue.revocable_bytes() + table_bytes.div_ceil(self.probers)
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let mut freed_bytes = self.queue.spill_last(context, bytes)?;
        {
            let inner = &mut *self.inner.lock();
            let may_add = inner.may_revoke();
            let Inner { tables, table_bytes, retiring, .. } = inner;
            for (number, slot) in Arc::make_mut(tables).iter_mut().enumerate().rev() {
                if let Some(table) =
                    slot.take_if(|table| may_add && freed_bytes < bytes && !table.is_empty())
                {
                    *table_bytes -= table.allocated_bytes();
                    freed_bytes += table.allocated_bytes();
                    retiring.push((number, table));
                }
            }
        }
        self.retire(context).map(drop)
    }
}
