//! Groups lines in a query's scope.

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = memweir::Runtime::builder().build()?;
    let query = runtime.query("lines").start()?;
    query.tracker("groups").in_scope(memweir_bench::group_lines)
}
