//! The `weir` command, run as a user runs it.

mod commands;
mod failures;
mod limits;
mod status;
mod support;
