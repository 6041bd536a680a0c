//! The most memory that new keys can cost a group of tables that each grow alone.
//!
//! Which table a key goes to is not known in advance. Giving every table all the keys would be a
//! bound, but up to sixteen times too high. The true worst case is a knapsack problem: spend the
//! keys on the growth steps that add the most bytes. Its Lagrangian relaxation is cheap to solve
//! and exceeds it by at most one table's growth.

/// One growth of a table.
#[derive(Clone, Copy)]
pub(super) struct GrowthStep {
    /// The new keys that it takes to get here from the table's present state.
    pub(super) keys: usize,
    /// The size afterwards, less the present size.
    pub(super) added_bytes: usize,
    /// The array that is replaced, and is held until the step ends.
    pub(super) old_bytes: usize,
}

impl GrowthStep {
    pub(super) fn peak_bytes(&self) -> usize {
        self.added_bytes.saturating_add(self.old_bytes)
    }
}

/// A bound on the extra bytes held while `keys` are inserted, one at a time, into any of `tables`.
/// `steps` lists, in order, the steps that a table would take if it got them all.
pub(super) fn peak_bytes<'t, T, S>(
    keys: usize,
    tables: &'t [T],
    steps: impl Fn(&'t T) -> S,
) -> usize
where
    S: Iterator<Item = GrowthStep>,
{
    // Only one table at a time holds two arrays.
    let Some(old_bytes) = tables.iter().flat_map(&steps).map(|step| step.old_bytes).max() else {
        return 0;
    };

    // `price` is the Lagrange multiplier, in bytes for each key. Each table takes the step with the
    // largest `added_bytes - price * keys`. The sum of those, plus `price * keys`, is an upper bound.
    let bound_at = |price: usize| {
        let gain =
            |step: GrowthStep| step.added_bytes.saturating_sub(price.saturating_mul(step.keys));
        let gains = tables.iter().filter_map(|table| steps(table).map(gain).max());
        price as u128 * keys as u128 + gains.map(|gain| gain as u128).sum::<u128>()
    };

    // The bound is convex in the price, and only rises once no step gains anything.
    let break_even = |step: GrowthStep| step.added_bytes.div_ceil(step.keys);
    let (mut low, mut high) =
        (0, tables.iter().flat_map(&steps).map(break_even).fold(0, usize::max));
    while low < high {
        let middle = low.midpoint(high);
        if bound_at(middle + 1) < bound_at(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    usize::try_from(bound_at(low) + old_bytes as u128).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sixteen tables of 1000 bytes that each double after the given number of keys.
    fn peak(keys: usize, keys_to_grow: [usize; 16]) -> usize {
        peak_bytes(keys, &keys_to_grow, |&needed| {
            let step = GrowthStep { keys: needed, added_bytes: 1000, old_bytes: 1000 };
            (needed <= keys).then_some(step).into_iter()
        })
    }

    #[test]
    fn counts_only_the_tables_that_the_keys_can_fill() {
        assert_eq!(peak(99, [100; 16]), 0);
        assert_eq!(peak(100, [100; 16]), 2000);
        assert_eq!(peak(300, [100; 16]), 4000);
        assert_eq!(peak(1600, [100; 16]), 17_000);
        assert_eq!(peak(5000, [100; 16]), 17_000);

        let mut one_nearly_full = [100; 16];
        one_nearly_full[5] = 1;
        assert_eq!(peak(99, one_nearly_full), 2000);
        assert_eq!(peak(101, one_nearly_full), 3000);
    }
}
