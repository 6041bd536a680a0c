//! memweir's containers: arena, plain-data arrays, hash tables and block pool.

mod arena;
pub mod growth;
mod hash;
mod pod_array;
mod prefetch;
mod string_column;
mod table;
mod variants;

pub use arena::Arena;
pub use bytemuck::{Pod, Zeroable};
pub use hash::{KeyHasher, bytes_equal};
pub use memweir_tracker::MemoryError;
pub use pod_array::PodArray;
pub use prefetch::prefetch;
pub use string_column::StringColumn;
pub use table::{
    Bucket, Entry, HashTable, MergeJob, PartitionedHashTable, SUB_TABLES, VacantEntry,
};
pub use variants::{HashIndex, KeyIds};
