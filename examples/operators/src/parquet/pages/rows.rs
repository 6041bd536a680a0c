//! An upper bound on what any range of a column's rows decodes to, in little space.

use std::ops::Range;

/// Neighbouring rows are summed up together until they have this much.
const LEAST_SPAN_BYTES: usize = 64 << 10;

/// Spans grow to this share of all bytes before them, so that there are never many.
const SPAN_SHARE: usize = 1024;

#[derive(Clone, Debug)]
struct Span {
    rows: Range<usize>,
    bytes: usize,
    widest_row_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct RowSizes {
    spans: Vec<Span>,
    total_bytes: usize,
}

impl RowSizes {
    pub(super) fn rows(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// Appends `rows` rows of `row_bytes` each.
    #[inline]
    pub(super) fn push(&mut self, rows: usize, row_bytes: usize) {
        let (start, bytes) = (self.rows(), rows.saturating_mul(row_bytes));
        let span_bytes = LEAST_SPAN_BYTES.max(self.total_bytes / SPAN_SHARE);
        self.total_bytes = self.total_bytes.saturating_add(bytes);
        match self.spans.last_mut() {
            _ if rows == 0 => {}
            Some(last) if last.bytes.saturating_add(bytes) <= span_bytes => {
                last.rows.end += rows;
                last.bytes += bytes;
                last.widest_row_bytes = last.widest_row_bytes.max(row_bytes);
            }
            _ => self.spans.push(Span {
                rows: start..start + rows,
                bytes,
                widest_row_bytes: row_bytes,
            }),
        }
    }

    pub(super) fn most_bytes(&self, rows: &Range<usize>) -> usize {
        let spans = &self.spans[overlapping(&self.spans, |span| &span.rows, rows)];
        let bytes = |span: &Span| {
            span.bytes.min(shared_rows(&span.rows, rows).saturating_mul(span.widest_row_bytes))
        };
        spans.iter().map(bytes).fold(0, usize::saturating_add)
    }
}

/// The positions of the `items`, which are in order, that have any of `rows`.
pub(super) fn overlapping<T>(
    items: &[T],
    rows_of: impl Fn(&T) -> &Range<usize>,
    rows: &Range<usize>,
) -> Range<usize> {
    let start = items.partition_point(|item| rows_of(item).end <= rows.start);
    start..start + items[start..].partition_point(|item| rows_of(item).start < rows.end)
}

pub(super) fn shared_rows(one: &Range<usize>, other: &Range<usize>) -> usize {
    one.end.min(other.end).saturating_sub(one.start.max(other.start))
}
