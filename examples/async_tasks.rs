//! Futures that share tokio's threads are each charged their own bytes, and wait for memory.

use memweir::{Bytes, MemoryError, Runtime, TrackedFutureExt, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

async fn run_query(runtime: Runtime, number: usize) -> Result<usize, MemoryError> {
    let query = runtime.query(format!("query {number}")).start_async().await?;
    let work = async {
        // Together the queries want more than the budget, so some wait here for others to end.
        let _room = query.reserve(number << 20).await?;
        let mut pages = Vec::new();
        for _ in 0..number {
            pages.push(vec![1u8; 1 << 20]);
            tokio::task::yield_now().await;
        }
        Ok::<_, MemoryError>(())
    };
    work.tracked(&query).await?;
    Ok(query.peak_bytes())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().budget(12 << 20).build()?;
    let queries: Vec<_> =
        (1..=8).map(|number| (number, tokio::spawn(run_query(runtime.clone(), number)))).collect();
    for (number, query) in queries {
        let peak_bytes = query.await??;
        assert_eq!(peak_bytes >> 20, number);
        println!("query {number} peaked at {}", Bytes(peak_bytes));
    }
    println!("together they peaked at {}", Bytes(runtime.peak_bytes()));
    Ok(())
}
