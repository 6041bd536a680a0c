#!/bin/sh
# Checks the accounts, the arbiter and the lock-free parts of the heap under loom. A name runs only the
# models that match it. LOOM_MAX_PREEMPTIONS searches deeper than the defaults.
set -eu
cd "$(dirname "$0")/.."

# The flag would make every other build start over, so it gets a folder of its own.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-target}/loom"
export RUSTFLAGS="--cfg memweir_loom -C opt-level=1"
cargo test --locked -p memweir-tracker --lib -- "${1:-loom_tests}"
cargo test --locked -p memweir-alloc --test loom -- "${1:-}"
