//! External sorting of records by the bytes of their keys: sorted runs, and their merge.

mod buffer;
mod forecast;
mod loser_tree;
mod merger;
mod prefix;
mod sorter;

pub(crate) use loser_tree::LoserTree;
pub use merger::Merger;
pub use sorter::Sorter;
