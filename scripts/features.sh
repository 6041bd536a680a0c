#!/usr/bin/env bash
# Checks the features that `cargo test` leaves as they are by default.
set -euo pipefail
cd "$(dirname "$0")/.."

# Fails if the tree of the other arguments has a crate that matches the first.
lacks() {
    local crates
    crates=$(cargo tree --locked --prefix none "${@:2}")
    if grep -E "^($1)" <<<"$crates"; then
        echo "these crates are built by: ${*:2}" >&2
        exit 1
    fi
}

# Without `spill`, nothing that only spill needs is built, whatever else is on.
lacks '(memweir-spill|io-uring|aegis|ring|lz4_flex|zstd) ' -p memweir --edges normal,build \
    --no-default-features --features jemalloc,mimalloc,status,fault-injection
# The adapter brings one version of DataFusion and no Parquet codec. The README's commands build none.
adapter=(-p memweir-datafusion --edges normal --no-default-features --features)
lacks 'brotli |snap |datafusion v55|arrow v59' "${adapter[@]}" datafusion-56
lacks 'brotli |snap |datafusion v56|arrow v60' "${adapter[@]}" datafusion-55
lacks 'datafusion|ballista|deltalake|arrow v59' --edges normal,build,dev

cargo clippy --locked -p memweir --no-default-features -- -D warnings
cargo clippy --locked -p memweir --no-default-features --features mimalloc,status,fault-injection -- -D warnings
cargo test --locked -p memweir --no-default-features --test without_spill | grep '^test result: ok\. [1-9]'

cargo test --locked -p memweir-alloc --no-default-features --features mimalloc --test default_heap --test mimalloc

cargo build --locked -p memweir --features shared-library --example plugin
python3 scripts/check_plugin.py "${CARGO_TARGET_DIR:-target}/debug/examples/libplugin.so"
