//! The weir command: queries on Parquet files that finish within a memory limit.
fn main() {}
