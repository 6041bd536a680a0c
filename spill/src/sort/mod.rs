//! External sorting of records by the bytes of their keys: sorted runs, and their merge.

mod buffer;
mod entries;
mod forecast;
mod key_range;
mod loser_tree;
mod merger;
mod output;
mod pass;
mod prefix;
mod radix;
mod run_reader;
mod sorter;

pub use key_range::KeyRange;
pub(crate) use loser_tree::LoserTree;
pub use merger::Merger;
pub use run_reader::ReadAhead;
pub use sorter::Sorter;
