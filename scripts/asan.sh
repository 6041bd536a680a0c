#!/bin/sh
# Runs the tests of the crates that use `unsafe` under AddressSanitizer, with cached and arena
# memory poisoned. Arguments replace the list of crates: scripts/asan.sh -p memweir-alloc
set -eu
cd "$(dirname "$0")/.."

if ! rustup toolchain list 2>/dev/null | grep -q '^nightly-[a-z]'; then
    echo "skipped: AddressSanitizer needs a nightly toolchain (rustup toolchain install nightly)"
    exit 0
fi
[ $# -gt 0 ] || set -- -p memweir-alloc -p memweir-arena -p memweir-spill

export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-target}/asan"
export RUSTFLAGS="-Zsanitizer=address --cfg memweir_asan"
# Tests ask for impossible sizes on purpose. The leak check cannot follow pointers that are kept
# in jemalloc's memory, and the tests' own counters find leaks instead.
export ASAN_OPTIONS="allocator_may_return_null=1:detect_leaks=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}"
# Naming the target keeps the sanitizer out of build scripts and macros.
host=$(rustc +nightly -vV | sed -n 's/^host: //p')
exec cargo +nightly test --target "$host" --tests "$@"
