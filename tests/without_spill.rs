//! A host that has turned the `spill` feature off.
#![cfg(not(feature = "spill"))]

use memweir::{PodArray, Runtime, Settings, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

#[test]
fn it_tracks_and_holds_limits() {
    let runtime = Runtime::builder().memory_limit(256 << 20).build().unwrap();
    let query = runtime.query("q").limit(4 << 20).start().unwrap();
    let rows = query.in_scope(|| std::hint::black_box(vec![1u8; 3 << 20]));
    assert!(query.used_bytes() >= rows.len());
    assert!(query.in_scope(|| PodArray::<u8>::try_with_capacity(2 << 20)).is_err());
    drop(rows);
    assert_eq!(query.used_bytes(), 0);
}

#[test]
fn a_spill_directory_is_refused_unless_the_settings_turn_spill_off() {
    let mut settings = Settings::default();
    settings.spill_dirs.push("scratch".into());
    let builder = || Runtime::builder().settings(settings.clone()).budget(1 << 20);
    let message = builder().build().unwrap_err().to_string();
    assert!(message.starts_with("`spill_dirs` needs memweir's `spill` feature"), "{message}");
    builder().spill(false).build().unwrap();
}
