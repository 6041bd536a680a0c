//! Futures that share tokio's threads are each charged their own bytes, and stop at their own limits.

use std::time::Duration;

use memweir::{Bytes, MemoryError, Runtime, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

/// Ordinary async code, which knows nothing of limits.
async fn load(pages: usize) -> usize {
    let mut loaded = Vec::new();
    for _ in 0..pages {
        loaded.push(vec![1u8; 1 << 20]);
        tokio::task::yield_now().await;
    }
    loaded.len()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;

    let small = runtime.query("small").limit(16 << 20).start_async().await?;
    let large = runtime.query("large").limit(16 << 20).start_async().await?;
    let (loaded, stopped) = tokio::join!(small.run(load(8)), large.run(load(300)));
    println!("small loaded {} pages, and peaked at {}", loaded?, Bytes(small.peak_bytes()));
    println!("{}", stopped.expect_err("300 MiB do not fit in 16"));

    let slow = runtime.query("slow").timeout(Duration::from_millis(100)).start_async().await?;
    let stopped: Result<(), MemoryError> = slow.run(std::future::pending()).await;
    println!("{}", stopped.expect_err("it never finishes"));
    Ok(())
}
