//! Reads from the byte ranges that the decoder asks for which row group, columns and rows it wants.

use std::ops::Range;
use std::sync::Arc;

use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use memweir_operators::parquet::pages::RowGroupPages;

use super::fetch::chunk_range;

/// The decoder asks for one row group at a time, column by column: a chunk whole, or some of its
/// pages.
pub(super) struct Request {
    pub(super) row_group: usize,
    /// Each leaf column, and which of the ranges are in it.
    pub(super) leaves: Vec<(usize, Range<usize>)>,
    pub(super) stored_bytes: usize,
    /// No page of those columns is left out.
    pub(super) is_whole: bool,
}

/// Where a pass has ended.
#[derive(Debug)]
pub(super) struct Stop {
    pub(super) footer: Arc<ParquetMetaData>,
    pub(super) row_group: usize,
    /// The leaf column of each chunk of `pages`.
    pub(super) leaves: Vec<usize>,
    pub(super) pages: RowGroupPages,
    /// The rows that pruning by pages has left.
    pub(super) rows: Vec<Range<usize>>,
    /// The row groups that the pass has read, and this one.
    pub(super) fetched: Vec<usize>,
}

fn contains(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.start <= inner.end && inner.end <= outer.end
}

impl Request {
    /// It looks at the row groups around `last` first.
    pub(super) fn locate(
        footer: &ParquetMetaData,
        ranges: &[Range<u64>],
        last: usize,
    ) -> Option<Self> {
        ranges.iter().find(|range| !range.is_empty())?;
        let groups = footer.row_groups();
        let mut nearest =
            (0..groups.len()).flat_map(|step| [last + step, last.wrapping_sub(step + 1)]);
        nearest.find_map(|number| Self::within(number, groups.get(number)?, ranges))
    }

    fn within(row_group: usize, group: &RowGroupMetaData, ranges: &[Range<u64>]) -> Option<Self> {
        let mut request = Self { row_group, leaves: Vec::new(), stored_bytes: 0, is_whole: true };
        let mut next = 0;
        for (leaf, column) in group.columns().iter().enumerate() {
            let chunk = chunk_range(column);
            let own = ranges[next..].iter().take_while(|range| contains(&chunk, range));
            let (count, bytes) =
                (own.clone().count(), own.map(|range| range.end - range.start).sum::<u64>());
            if count > 0 {
                request.leaves.push((leaf, next..next + count));
                request.stored_bytes += bytes as usize;
                request.is_whole &= bytes == chunk.end - chunk.start;
                next += count;
            }
        }
        (next == ranges.len()).then_some(request)
    }

    /// `pages` are those of its columns, whole.
    pub(super) fn stop(
        self,
        footer: Arc<ParquetMetaData>,
        pages: RowGroupPages,
        ranges: &[Range<u64>],
        fetched: Vec<usize>,
    ) -> Stop {
        let all = 0..footer.row_group(self.row_group).num_rows().max(0) as usize;
        let select =
            |rows: Vec<_>| RowSelection::from_consecutive_ranges(rows.into_iter(), all.end);
        let mut selection = select(Vec::from([all.clone()]));
        for ((_, own), chunk) in self.leaves.iter().zip(&pages.chunks).filter(|_| !self.is_whole) {
            let rows = ranges[own.clone()].iter().map(|range| chunk.rows_in(range));
            selection = selection.intersection(&select(joined(rows)));
        }
        let mut end = 0;
        let rows = selection.iter().filter_map(|run| {
            end += run.row_count;
            (!run.skip).then_some(end - run.row_count..end)
        });
        let (rows, leaves) = (joined(rows), self.leaves.iter().map(|&(leaf, _)| leaf).collect());
        Stop { footer, row_group: self.row_group, leaves, pages, rows, fetched }
    }
}

/// Joins ranges that touch, and drops empty ones. They must be in order.
pub(super) fn joined(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}
