//! A set of byte ranges that merges neighbours and can be searched by length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges that neither overlap nor touch. Every operation takes logarithmic time.
#[derive(Default)]
pub(super) struct RangeSet {
    end_by_start: BTreeMap<u64, u64>,
    /// The same ranges as (length, start).
    by_length: BTreeSet<(u64, u64)>,
    bytes: u64,
}

impl RangeSet {
    /// The sum of all lengths.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The length of the longest range, or zero.
    pub fn longest_bytes(&self) -> u64 {
        self.by_length.last().map_or(0, |&(length, _)| length)
    }

    /// Adds a range that overlaps none in the set.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start == end {
            return;
        }
        if let Some((&before, &before_end)) = self.end_by_start.range(..start).next_back()
            && before_end == start
        {
            self.remove(before..before_end);
            start = before;
        }
        if let Some(&after_end) = self.end_by_start.get(&end) {
            self.remove(end..after_end);
            end = after_end;
        }
        self.end_by_start.insert(start, end);
        self.by_length.insert((end - start, start));
        self.bytes += end - start;
    }

    /// Takes up to `max_bytes` from the front of the longest range, if that has `min_bytes`.
    pub fn take_longest(&mut self, min_bytes: u64, max_bytes: u64) -> Option<Range<u64>> {
        let &(length, start) = self.by_length.last().filter(|found| found.0 >= min_bytes)?;
        Some(self.take_front(start..start + length, max_bytes.max(min_bytes)))
    }

    /// Takes up to `max_bytes` from the front of the shortest range that has `min_bytes`.
    pub fn take_shortest(&mut self, min_bytes: u64, max_bytes: u64) -> Option<Range<u64>> {
        let &(length, start) = self.by_length.range((min_bytes, 0)..).next()?;
        Some(self.take_front(start..start + length, max_bytes.max(min_bytes)))
    }

    fn take_front(&mut self, range: Range<u64>, max_bytes: u64) -> Range<u64> {
        let cut = range.end.min(range.start.saturating_add(max_bytes));
        self.remove(range.clone());
        self.insert(cut..range.end);
        range.start..cut
    }

    fn remove(&mut self, Range { start, end }: Range<u64>) {
        self.end_by_start.remove(&start);
        self.by_length.remove(&(end - start, start));
        self.bytes -= end - start;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_on_both_sides() {
        let mut set = RangeSet::default();
        for range in [0..10, 20..30, 40..45, 10..20] {
            set.insert(range);
        }
        assert_eq!((set.bytes(), set.longest_bytes()), (35, 30));
    }

    #[test]
    fn taking_respects_both_bounds() {
        let mut set = RangeSet::default();
        for range in [0..30, 40..45, 50..60] {
            set.insert(range);
        }
        assert_eq!((set.take_longest(31, 99), set.take_shortest(31, 99)), (None, None));
        assert_eq!(set.take_shortest(6, 99), Some(50..60));
        assert_eq!(set.take_longest(8, 4), Some(0..8));
        assert_eq!(set.take_longest(1, 20), Some(8..28));
        assert_eq!((set.bytes(), set.longest_bytes()), (7, 5));
    }
}
