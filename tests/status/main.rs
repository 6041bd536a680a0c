//! The status page, its JSON and its metrics, over real HTTP.
//!
//! The tests that open a browser need `chromium` and `chromedriver` on the path, and run with `--ignored`.

mod browser;
mod controls;
mod endpoints;
mod heap;
mod layout;
mod page;
mod scene;
mod support;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
