#!/usr/bin/env bash
# Builds memweir for aarch64 Linux, and runs the core crates' tests under qemu-user. It installs what
# it needs on Debian.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v aarch64-linux-gnu-gcc >/dev/null || ! command -v qemu-aarch64 >/dev/null ||
    [[ ! -d /usr/aarch64-linux-gnu/include ]]; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
fi
source scripts/cross-env.sh

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="timeout 300 qemu-aarch64 -L /usr/aarch64-linux-gnu"
target=(--locked -Zbuild-std --target aarch64-unknown-linux-gnu)
# Each call names all four, so that their dependencies keep one set of features and are built once.
crates=(-p memweir-tracker -p memweir-alloc -p memweir-arena -p memweir-spill)

# Runs the tests of one binary that the other arguments select. A selection that is empty fails.
run() {
    cargo test --quiet "${target[@]}" "${crates[@]}" --test "$1" -- "${@:2}" 2>&1 | tee "$CARGO_TARGET_DIR/last.log"
    grep -q '^test result: ok\. [1-9]' "$CARGO_TARGET_DIR/last.log"
}

# Emulation is slow, so the longest randomised tests are left out. So are those that fork, start their
# own binary or measure resident size, where the process is the emulator.
run default_heap --skip forked --skip random_layouts --skip swap_in_bulk
run c_malloc
run api --skip take_turns
run containers arena:: arrays:: block_pool:: size_arithmetic::
run storage block:: directories:: encryption:: faults::
run toolkit driver:: records:: sorting::with_room a_spilled_partition a_queue_merges

cargo build --quiet "${target[@]}" "${crates[@]}" -p memweir
