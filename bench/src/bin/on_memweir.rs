//! Runs one of the programs with a task for each query. A third argument turns heap sampling on.

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = memweir::Runtime::builder().build()?;
    runtime.set_heap_sampling(std::env::args().len() > 3);
    memweir_bench::programs::main(|| Some(runtime.query("query").start().expect("nothing queues")))
}
