//! Maps for the usual kinds of key. Each chooses a bucket layout for the tables in `table`.

mod bytes_map;
mod hash_index;
mod int_map;
mod int_multi_map;
mod key_ids;
mod key_store;
mod row_chains;

pub use bytes_map::BytesMap;
pub use hash_index::HashIndex;
pub use int_map::{IntKey, IntMap};
pub use int_multi_map::{IntMultiMap, Rows};
pub use key_ids::KeyIds;
pub use row_chains::RowChains;
