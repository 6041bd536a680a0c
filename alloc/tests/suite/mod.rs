//! Tests that hold over any heap. Each uses its own manager, so they can run side by side.

mod allocator;
mod drift;
mod hook;
mod limits;
mod scopes;
