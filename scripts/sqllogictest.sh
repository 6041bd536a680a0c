#!/usr/bin/env bash
# Runs DataFusion's sqllogictest files on stock DataFusion, with memweir, and with memweir made to
# spill, and fails if rows or errors differ. Arguments name files, such as joins.slt; without any it
# runs them all. The files come from their crate, and stay in the build folder.
set -euo pipefail
cd "$(dirname "$0")/.."

version=55.2.0
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# The files find their data two folders up.
files=$target/sqllogictest/datafusion/$version

if [[ ! -d $files ]]; then
    cargo info --quiet "datafusion-sqllogictest@$version" >/dev/null
    sources=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"datafusion-sqllogictest-$version")
    mkdir -p "$(dirname "$files")"
    cp -rT "${sources[0]}" "$files.partial"
    mv "$files.partial" "$files"
fi
cargo build --locked --package memweir-datafusion --example sqllogictest

cd "$files"
rm -rf test_files/scratch
if (($#)); then
    names=("${@/#/test_files/}")
else
    echo "leaving out spark/ and tpch/: the crate ships neither their functions nor their data" >&2
    mapfile -t names < <(find test_files -name '*.slt' -not -path '*/spark/*' -not -path '*/tpch/*' | sort)
fi
# Unoptimised, DataFusion's planner needs deep stacks.
RUST_MIN_STACK=$((64 << 20)) exec "$target/debug/examples/sqllogictest" "${names[@]}"
