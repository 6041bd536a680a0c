#!/bin/sh
# Runs the tests of the crates that use `unsafe` under AddressSanitizer, with cached and arena
# memory poisoned. Arguments replace the list of crates: scripts/asan.sh -p memweir-alloc
set -eu
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- -p memweir-alloc -p memweir-arena -p memweir-spill

export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-target}/asan"
# Stable Rust ships the sanitizer's runtime, and accepts its flag only with this.
export RUSTC_BOOTSTRAP=1
export RUSTFLAGS="-Zsanitizer=address --cfg memweir_asan"
# Tests ask for impossible sizes on purpose. The leak check cannot follow pointers that are kept
# in jemalloc's memory, and the tests' own counters find leaks instead.
export ASAN_OPTIONS="allocator_may_return_null=1:detect_leaks=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}"
# Naming the target keeps the sanitizer out of build scripts and macros.
host=$(rustc -vV | sed -n 's/^host: //p')
exec cargo test --locked --target "$host" --tests "$@"
