#!/usr/bin/env bash
# Checks the features that `cargo test` leaves as they are by default.
set -euo pipefail
cd "$(dirname "$0")/.."

# Without `spill`, nothing that only spill needs is built, whatever else is on.
crates=$(cargo tree --locked -p memweir --edges normal,build --prefix none \
    --no-default-features --features jemalloc,mimalloc,status,fault-injection)
if grep -E '^(memweir-spill|io-uring|aegis|ring|lz4_flex|zstd) ' <<<"$crates"; then
    echo "these crates are built without the spill feature" >&2
    exit 1
fi
cargo clippy --locked -p memweir --no-default-features -- -D warnings
cargo clippy --locked -p memweir --no-default-features --features mimalloc,status,fault-injection -- -D warnings
cargo test --locked -p memweir --no-default-features --test without_spill | grep '^test result: ok\. [1-9]'

cargo test --locked -p memweir-alloc --no-default-features --features mimalloc --test default_heap --test mimalloc

cargo build --locked -p memweir --features shared-library --example plugin
python3 scripts/check_plugin.py "${CARGO_TARGET_DIR:-target}/debug/examples/libplugin.so"
