//! A program that has not installed the tracking allocator.

use memweir::error::BuildError;
use memweir::{PodArray, Runtime};

#[test]
fn building_fails_and_says_what_to_add() {
    let error = Runtime::builder().build().unwrap_err();
    assert!(matches!(error, BuildError::HookMissing));
    assert!(error.to_string().contains("#[global_allocator]"));
}

#[test]
fn manual_counting_still_counts_containers_and_holds_limits() {
    let runtime = Runtime::builder().manual_counting(true).budget(4 << 20).build().unwrap();
    let query = runtime.query("q").start().unwrap();
    let array = query.in_scope(|| PodArray::<u8>::try_with_capacity(1 << 20)).unwrap();
    query.consume(2 << 20);
    assert_eq!(query.used_bytes(), 3 << 20);
    assert!(query.in_scope(|| PodArray::<u8>::try_with_capacity(2 << 20)).is_err());
    drop(array);
    assert_eq!(query.used_bytes(), 2 << 20);
}
