//! Which runs to merge next. Only neighbours are merged, which keeps a stable sort stable.

use std::ops::Range;

/// What the choice needs to know of a run.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub(super) memory_bytes: usize,
    pub(super) stored_bytes: usize,
}

/// All of `runs` if a merge of them fits in `budget_bytes`. Otherwise two or more, for a pass.
///
/// A pass takes no more runs than it needs to let the rest fit, and rewrites the fewest bytes for
/// each run that it removes. Large runs therefore wait until their neighbours have caught up.
pub(super) fn next_merge(runs: &[Cost], budget_bytes: usize) -> Range<usize> {
    let total_bytes: usize = runs.iter().map(|run| run.memory_bytes).sum();
    if runs.len() <= 2 || total_bytes <= budget_bytes {
        return 0..runs.len();
    }
    let window_from = |start: usize| {
        let (mut end, mut memory_bytes, mut largest_bytes, mut stored_bytes) = (start, 0, 0, 0);
        for run in &runs[start..] {
            let rest_fits = total_bytes - (memory_bytes - largest_bytes) <= budget_bytes;
            if end >= start + 2 && (rest_fits || memory_bytes + run.memory_bytes > budget_bytes) {
                break;
            }
            memory_bytes += run.memory_bytes;
            largest_bytes = largest_bytes.max(run.memory_bytes);
            (end, stored_bytes) = (end + 1, stored_bytes + run.stored_bytes);
        }
        (stored_bytes / (end - start - 1), start..end)
    };
    let cheapest = (0..runs.len() - 1).map(window_from).min_by_key(|(bytes, _)| *bytes);
    cheapest.map_or(0..2, |(_, window)| window)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(stored_bytes: &[usize]) -> Vec<Cost> {
        stored_bytes.iter().map(|&stored_bytes| Cost { memory_bytes: 10, stored_bytes }).collect()
    }

    #[test]
    fn a_pass_takes_the_smallest_neighbours_and_no_more_than_it_must() {
        let runs = runs(&[90, 90, 5, 5, 5, 90]);
        assert_eq!(next_merge(&runs, 60), 0..6);
        assert_eq!(next_merge(&runs, 50), 2..4);
        assert_eq!(next_merge(&runs, 30), 2..5);
        assert_eq!(next_merge(&runs, 0), 2..4);
    }

    #[test]
    fn a_stream_of_small_runs_is_rewritten_only_a_few_times() {
        let (mut all, mut rewritten_bytes) = (Vec::new(), 0);
        for _ in 0..10_000 {
            all.extend(runs(&[1]));
            if all.len() > 64 {
                let window = next_merge(&all, 160);
                let bytes = all[window.clone()].iter().map(|run| run.stored_bytes).sum();
                all.splice(window, runs(&[bytes]));
                rewritten_bytes += bytes;
            }
        }
        assert!(rewritten_bytes < 8 * 10_000, "{rewritten_bytes}");
    }
}
