//! A library that another program loads at run time, with a budget for its own memory.
//!
//! Its crate has `crate-type = ["cdylib"]`, and turns memweir's `shared-library` feature on.

use std::error::Error;
use std::sync::LazyLock;

use memweir::error::BuildError;
use memweir::{Runtime, TrackingAllocator};

/// It serves this library alone. The host keeps its own heap.
#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

static RUNTIME: LazyLock<Result<Runtime, BuildError>> =
    LazyLock::new(|| Runtime::builder().budget(256 << 20).build());

fn load(rows: usize) -> Result<usize, Box<dyn Error>> {
    let query = RUNTIME.as_ref()?.query("load").limit(16 << 20).start()?;
    query.in_scope(|| {
        let mut table = Vec::new();
        for _ in 0..rows {
            query.checkpoint()?;
            table.push(vec![1u8; 1000]);
        }
        Ok(query.used_bytes())
    })
}

/// The bytes that so many rows take, or -1 if they pass the limit of one call.
#[unsafe(no_mangle)]
pub extern "C" fn plugin_load(rows: usize) -> isize {
    load(rows).map_or(-1, |bytes| bytes as isize)
}
