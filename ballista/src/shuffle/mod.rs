//! Ballista's shuffle, in bounded memory. Its files, its writers and its protocol stay Ballista's.

mod files;
mod peers;
mod read;
mod runs;
mod serve;
mod write;

pub(crate) use files::{Destination, Written, writer_of};
pub(crate) use peers::Peers;
pub(crate) use read::Reader;
pub(crate) use serve::server;
pub(crate) use write::write;
