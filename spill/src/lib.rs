//! Finishing on disk: memweir's spill storage, partitions and operator driver.

mod storage;

pub use storage::*;
