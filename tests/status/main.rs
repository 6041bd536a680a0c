//! The status page, its JSON and its metrics, over real HTTP.
//!
//! The tests in `page` need `chromium` and `chromedriver` on the path, and run with `--ignored`.

mod browser;
mod endpoints;
mod page;
mod support;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
