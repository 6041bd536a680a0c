//! What a C library allocates is charged like anything else.

use memweir::{Bytes, Runtime, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

memweir::hook_c_malloc!();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;
    let query = runtime.query("export").start()?;
    let (text, mut packed) = ("memory ".repeat(300_000), vec![0; 1 << 20]);

    // Both buffers exist already, so all that this allocates is zstd's own, through `malloc`.
    query.in_scope(|| zstd::bulk::compress_to_buffer(text.as_bytes(), &mut packed, 12))?;

    assert!(query.peak_bytes() > 1 << 20);
    println!(
        "zstd used {} at its peak, and holds {} now",
        Bytes(query.peak_bytes()),
        Bytes(query.used_bytes())
    );
    Ok(())
}
