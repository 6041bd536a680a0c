//! Parquet files as the source and the end of a flow.

mod files;
mod pages;
mod scan;
mod table;
mod write;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

pub use table::ParquetTable;
pub use write::ParquetOutput;

use crate::error::{OperatorError, Result};

fn cannot_read(path: &Path, problem: impl Display) -> OperatorError {
    OperatorError::Read { path: path.to_owned(), problem: problem.to_string() }
}

/// Runs the Parquet decoder, which panics on some kinds of damage, and names the file if it fails.
fn decode<T, E: Display>(path: &Path, work: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let damaged = |detail: &dyn Display| {
        cannot_read(path, format_args!("it is damaged, or no Parquet file ({detail})"))
    };
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| damaged(&error)),
        Err(_) => Err(damaged(&"its data contradicts its own description")),
    }
}
