//! Fits threads, copies and buffers to the memory limit.

use anyhow::{Result, bail};
use memweir::{Bytes, Runtime};
use memweir_operators::Resources;
use memweir_operators::sizing::ResourceSearch;

use crate::os;

/// With less, a driver has so few partitions that it needs extra passes, and adding one gains
/// nothing.
const LEAST_DRIVER_BYTES: usize = 16 << 20;

/// A copy that would get less than this waits for another to end.
const LEAST_COPY_BYTES: usize = 32 << 20;

/// An estimate of the code and stacks that become resident only once the query runs. A query
/// touches about a fifth of the code that is not resident yet.
fn start_up_bytes() -> Result<usize> {
    Ok((os::unloaded_code_bytes()? / 3).max(4 << 20))
}

#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    pub resources: Resources,
    /// Each copy's task minimum.
    pub minimum_bytes: usize,
    pub running_copies: usize,
    pub threads: usize,
    /// What the limit leaves for all copies once the query's code is resident.
    pub capacity_bytes: usize,
}

/// `minimum_of` gives the minimum of one copy's plan.
pub fn choose(
    runtime: &Runtime,
    threads: usize,
    copies: usize,
    minimum_of: impl Fn(Resources) -> Result<usize>,
) -> Result<Sizing> {
    let start_up_bytes = start_up_bytes()?;
    // Sample now, or code that became resident since the last sample would be missed by both
    // figures.
    runtime.collect();
    let capacity_bytes = runtime.capacity_bytes().saturating_sub(start_up_bytes);
    let least_bytes = minimum_of(Resources::new(1, 0))?;
    if least_bytes > capacity_bytes {
        // Rounded up with room to spare, because the process's own size varies a little.
        let needed_mib =
            runtime.limit_needed_for(least_bytes + start_up_bytes).div_ceil(1 << 20) + 1;
        bail!(
            "a memory limit of {} is too small for this query, which needs --memory-limit {needed_mib}MiB or more",
            Bytes(runtime.limit_bytes())
        );
    }
    // More copies than threads would finish no sooner, and each would spill more.
    let fitting = threads.min(capacity_bytes / LEAST_COPY_BYTES.max(least_bytes));
    let running = running_copies(copies, fitting);
    let share_bytes = capacity_bytes / running;

    let search = ResourceSearch {
        drivers: threads.div_ceil(running).min(share_bytes / LEAST_DRIVER_BYTES).max(1),
        may_drop_drivers: true,
        memory_bytes: share_bytes,
        shrink: |bytes| bytes / 4 * 3,
        floor_bytes: 0,
        // A sixth stays free, for restored partitions and for the heap to reuse its pages.
        target_bytes: share_bytes - share_bytes / 6,
    };
    let (resources, minimum_bytes) = search.run(minimum_of)?;
    let threads = threads.min(resources.drivers() * running);
    Ok(Sizing { resources, minimum_bytes, running_copies: running, threads, capacity_bytes })
}

/// How many copies run at once: at most `fitting`, and evened out over the rounds.
fn running_copies(copies: usize, fitting: usize) -> usize {
    copies.div_ceil(copies.div_ceil(fitting.max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_of_copies_are_even() {
        assert_eq!(
            [(1, 7), (8, 7), (8, 8), (32, 3), (5, 0)]
                .map(|(copies, fitting)| running_copies(copies, fitting)),
            [1, 4, 8, 3, 1]
        );
    }
}
