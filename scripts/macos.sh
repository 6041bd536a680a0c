#!/usr/bin/env bash
# Type-checks and lints the core crates, the operators and weir for macOS, from Linux. It compiles no
# C, links nothing and runs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cross-env.sh

# C would need Apple's SDK, and a check needs no object code.
export CC_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true
export AARCH64_APPLE_DARWIN_JEMALLOC_OVERRIDE=$CARGO_TARGET_DIR/unused/libjemalloc.a
mkdir -p "$CARGO_TARGET_DIR/unused"
: >>"$AARCH64_APPLE_DARWIN_JEMALLOC_OVERRIDE"

check() {
    cargo clippy --locked -Zbuild-std --target aarch64-apple-darwin "$@" -- -D warnings
}

check -p memweir --features mimalloc,shared-library
check -p memweir --no-default-features
check -p memweir-cli
