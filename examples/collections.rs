//! Sorts, counts and queues many times more than its memory limit, in plain synchronous code.

use memweir::{Bytes, CollectionsExt, Runtime, TrackingAllocator};
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Visit {
    user: u64,
    page: String,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;
    let task = runtime.query("visits").limit(4 << 20).start()?;
    let visits =
        (0..500_000).map(|n| Visit { user: n * 7919 % 100_003, page: format!("/item/{}", n % 3) });

    let mut sorter = task.sorter::<Visit>();
    for visit in visits {
        sorter.push(visit)?;
    }

    let mut views = task.fold_map(|count: &mut u64, more| *count += more);
    let users = task.queue::<u64>();
    for visit in sorter.finish()? {
        let Visit { user, page } = visit?;
        views.insert(page, 1)?;
        users.push(user)?;
    }

    for entry in views.finish()? {
        let (page, count) = entry?;
        println!("{page}: {count} views");
    }
    println!("{} visits are queued, from user {:?} on", users.len(), users.pop()?);
    let spilled = Bytes(task.profile().spill_written_bytes as usize);
    println!("peak {}, with {spilled} spilled", Bytes(task.peak_bytes()));
    Ok(())
}
