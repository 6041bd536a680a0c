//! The tables that operators use: thin layers that choose a bucket for the core in `table`.

mod bytes_map;
mod hash_index;
mod int_map;
mod key_ids;
mod key_store;
mod multi_maps;
mod sets;

pub use bytes_map::BytesMap;
pub use hash_index::HashIndex;
pub use int_map::{IntKey, IntMap};
pub use key_ids::KeyIds;
pub use multi_maps::{BytesMultiMap, IntMultiMap, Rows};
pub use sets::{BytesSet, IntSet};
