#!/bin/sh
# Checks the accounts and the arbiter under loom. Arguments go to the test binary, so a name runs
# one model. LOOM_MAX_PREEMPTIONS searches deeper than the default of 4.
set -eu
cd "$(dirname "$0")/.."

# The flag would make every other build start over, so it gets a folder of its own.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-target}/loom"
export RUSTFLAGS="--cfg memweir_loom -C opt-level=1"
[ $# -gt 0 ] || set -- loom_tests
exec cargo test -p memweir-tracker --lib -- "$@"
