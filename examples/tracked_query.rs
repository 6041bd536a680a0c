//! A query's bytes are charged to it, wherever they are freed and however long they live.

use memweir::{Bytes, Runtime, TrackingAllocator, carry_scope};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;
    let query = runtime.query("daily report").limit(64 << 20).start()?;
    let (scan, sort) = (query.tracker("scan"), query.tracker("sort"));

    let rows: Vec<String> = scan.in_scope(|| (0..100_000).map(|n| format!("row {n}")).collect());

    // A spawned thread starts outside every scope, unless its closure carries one.
    let copy = rows.clone();
    let sorted = sort.in_scope(|| std::thread::spawn(carry_scope(move || copy.to_vec())));
    let sorted = sorted.join().map_err(|_| "the thread panicked")?;
    println!("{}\n", runtime.snapshot());

    if let Err(refusal) = query.try_reserve(60 << 20) {
        println!("{refusal}\n");
    }

    drop((rows, scan, sort, query));
    let leftovers = runtime.snapshot().leftovers;
    assert!(leftovers[0].used_bytes >= size_of_val(&sorted[..]));
    println!(
        "\"{}\" ended, and its result still holds {}",
        leftovers[0].label,
        Bytes(leftovers[0].used_bytes)
    );
    Ok(())
}
