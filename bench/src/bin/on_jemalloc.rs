//! Runs one of the programs on plain jemalloc.

#[global_allocator]
static ALLOC: memweir::heap::Jemalloc = memweir::heap::Jemalloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    memweir_bench::programs::main(|| None)
}
