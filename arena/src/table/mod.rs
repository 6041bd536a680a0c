//! The open-addressing core under every map in this crate.
//!
//! A table is a power-of-two array of [`Bucket`]s, probed linearly from the low bits of a hash.
//! There is no separate array of control bytes, so one prefetch covers most lookups. A bucket of
//! zero bytes is vacant, so fresh pages are already an empty table. Keys are never removed one by
//! one, so there are no tombstones.
//!
//! Only `slots` holds unsafe code: a `Bucket` that breaks its contract gets wrong answers or an
//! endless probe, never undefined behaviour.

mod cursor;
mod hash_table;
mod merge;
mod partitioned;
mod peak;
mod slots;

pub(crate) use cursor::{Cursor, SEEK_ROWS};
pub use hash_table::{Bucket, Entry, HashTable, VacantEntry};
pub use partitioned::{PartitionedHashTable, SUB_TABLES};
