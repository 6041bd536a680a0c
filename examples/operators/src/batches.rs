//! Sizes batches by bytes.

pub use crate::rows::size::{cut, fit_rows, live_bytes, range_bytes};
