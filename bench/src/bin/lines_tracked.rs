//! Groups lines in a query's scope, with heap sampling on if it is given an argument.

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = memweir::Runtime::builder().build()?;
    runtime.set_heap_sampling(std::env::args().len() > 1);
    let query = runtime.query("lines").start()?;
    query.tracker("groups").in_scope(memweir_bench::group_lines)
}
