//! The tables that operators use: thin layers that choose a bucket for the core in `table`.

mod hash_index;
mod key_ids;
mod key_store;

pub use hash_index::HashIndex;
pub use key_ids::KeyIds;
