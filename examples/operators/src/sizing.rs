//! Finds the largest [`Resources`] under which a plan's minimum fits its memory.

use crate::resources::Resources;

/// Where the search starts, how it shrinks the resources, and when it stops.
#[derive(Clone, Copy, Debug)]
pub struct ResourceSearch {
    /// The number of drivers to try first.
    pub drivers: usize,
    /// Once the memory has been halved in vain, drop a quarter of the drivers and start again.
    pub may_drop_drivers: bool,
    /// The memory to size buffers for at first.
    pub memory_bytes: usize,
    /// The memory to try next. It must be less than its argument.
    pub shrink: fn(usize) -> usize,
    /// The search gives up when the memory is below this, or zero.
    pub floor_bytes: usize,
    /// The search succeeds when the plan's minimum is at most this.
    pub target_bytes: usize,
}

impl ResourceSearch {
    /// Returns the last resources that were tried, with the plan's minimum under them. That is above
    /// the target if the search gave up. `minimum_of` builds the plan and returns its minimum.
    pub fn run<E>(
        self,
        mut minimum_of: impl FnMut(Resources) -> Result<usize, E>,
    ) -> Result<(Resources, usize), E> {
        let (mut drivers, mut memory_bytes) = (self.drivers, self.memory_bytes);
        loop {
            let resources = Resources::new(drivers, memory_bytes);
            let minimum_bytes = minimum_of(resources)?;
            if minimum_bytes <= self.target_bytes || memory_bytes < self.floor_bytes.max(1) {
                return Ok((resources, minimum_bytes));
            }
            if self.may_drop_drivers && drivers > 1 && memory_bytes <= self.memory_bytes / 2 {
                (drivers, memory_bytes) = (drivers * 3 / 4, self.memory_bytes);
            } else {
                memory_bytes = (self.shrink)(memory_bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drivers and the minimum, for a plan that needs 100 bytes a driver besides its memory.
    fn search(may_drop_drivers: bool, floor_bytes: usize, target_bytes: usize) -> (usize, usize) {
        let (drivers, memory_bytes, shrink) = (4, 960, |bytes| bytes / 2);
        let search = ResourceSearch {
            drivers,
            may_drop_drivers,
            memory_bytes,
            shrink,
            floor_bytes,
            target_bytes,
        };
        let minimum_of = |it: Resources| Ok::<_, ()>(it.drivers() * (100 + it.driver_bytes()));
        let (resources, minimum_bytes) = search.run(minimum_of).unwrap();
        (resources.drivers(), minimum_bytes)
    }

    #[test]
    fn buffers_are_halved_before_a_driver_is_dropped() {
        let found = [1360, 880, 879, 400].map(|target_bytes| search(true, 0, target_bytes));
        assert_eq!(found, [(4, 1360), (4, 880), (3, 780), (1, 340)]);
        assert_eq!(search(false, 0, 879), (4, 640));
    }

    #[test]
    fn a_plan_that_never_fits_gets_the_floor() {
        assert_eq!([search(true, 0, 0), search(false, 240, 0)], [(1, 100), (4, 520)]);
    }
}
