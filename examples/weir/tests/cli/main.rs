//! The `weir` command, run as a user runs it.

mod commands;
mod failures;
mod heap_profile;
mod limits;
mod status;
mod support;
