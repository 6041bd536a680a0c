//! Containers for query operators, whose growth can be reserved in advance, and refused.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! | For | Use |
//! |---|---|
//! | A column of plain values, or of strings | [`PodArray`], [`StringColumn`] |
//! | Many small values that are freed together | [`Arena`] |
//! | Group ids for an aggregation | [`KeyIds`] |
//! | A value for each key | [`IntMap`], [`BytesMap`] |
//! | The rows of each integer key | [`IntMultiMap`] |
//! | A join's index over rows that are stored elsewhere | [`HashIndex`] with [`RowChains`] |
//! | A Bloom filter over a join's build keys | [`KeySieve`] |
//! | A bucket layout of your own | [`HashTable`], [`PartitionedHashTable`] |
//! | Handing buffers from producers to consumers and back | [`BlockPool`] |
//!
//! # Reserve, then grow
//!
//! Memory comes from [`memweir_alloc::Allocator`]: it is charged to the thread's current scope, and
//! checked against that scope's limits first. So each method that may allocate is named `try_...`
//! and returns a [`MemoryError`] when refused. A refusal leaves the contents as they were, except
//! that a batch keeps the rows before the refused one.
//!
//! `allocated_bytes` is what a container is charged for now: exact for blocks from 4 KiB, and a
//! little high for smaller ones. `bytes_to_add` is the most that its charge will rise while the
//! next items go in, counting a block that is being replaced beside its replacement. It saturates
//! at `usize::MAX`. The rules behind it are in [`growth`].
//!
//! ```
//! use memweir_arena::IntMap;
//! use memweir_tracker::{MemoryManager, TaskKind};
//!
//! let manager = MemoryManager::with_budget(64 << 20)?;
//! let query = manager.task(TaskKind::Query, "q1").limit(8 << 20).start()?;
//! let mut counts = IntMap::<u64, u64>::new();
//!
//! let keys = [7, 8, 7];
//! let _reservation = query.try_reserve(counts.bytes_to_add(keys.len()))?;
//! query.in_scope(|| counts.try_upsert_batch(&keys, |_, count| *count += 1))?;
//!
//! // A million more keys would not fit: an operator would spill here.
//! assert!(query.try_reserve(counts.bytes_to_add(1_000_000)).is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arena;
mod block_pool;
mod bloom_filter;
mod charge;
pub mod growth;
mod hash;
mod maps;
mod pod_array;
mod string_column;
mod table;

pub use arena::Arena;
pub use block_pool::{BlockPool, Consumer, FilledBlock, FreeBlock, Producer};
pub use bloom_filter::KeySieve;
pub use bytemuck::{Pod, Zeroable};
pub use hash::{KeyHasher, bytes_equal};
pub use maps::{BytesMap, HashIndex, IntKey, IntMap, IntMultiMap, KeyIds, RowChains, Rows};
pub use memweir_alloc::prefetch;
pub use memweir_tracker::MemoryError;
pub use pod_array::PodArray;
pub use string_column::StringColumn;
pub use table::{Bucket, Entry, HashTable, PartitionedHashTable, SUB_TABLES, VacantEntry};
