#!/usr/bin/env bash
# Checks, from outside the checkout, that what is committed can be depended on and installed: by
# git URL, and as the crates that `cargo package` builds. It makes two release builds.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d "${TMPDIR:-/var/tmp}/memweir-install.XXXXXX")
trap 'rm -rf "$work"' EXIT
# Dependencies are compiled once for both routes. Point this at a warm folder to go faster.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}

# Runs the README's example in a new crate. The arguments are the dependency, then options for cargo.
run_readme_example() {
    local host
    host=$(mktemp -d "$work/host.XXXXXX")
    cargo init --quiet --vcs none --name host "$host"
    echo "memweir = $1" >>"$host/Cargo.toml"
    awk '/^```rust$/ { inside = 1; next } inside && /^```$/ { exit } inside' "$checkout/README.md" >"$host/src/main.rs"
    cargo run --quiet --release --manifest-path "$host/Cargo.toml" "${@:2}" | grep hash_join
}

# Installs `weir` with these options for `cargo install`, and runs the main job, which must spill.
run_main_job() {
    cargo install --quiet --force --root "$work/installed" "$@"
    "$work/installed/bin/weir" tpch --scale 2 --memory-limit 64MiB --profile "$work/profile.json" | grep -x '100 rows'
    grep -q '^  "spill_written_bytes": [1-9]' "$work/profile.json"
}

cd "$work"
echo "== by git URL"
run_readme_example "{ git = \"file://$checkout\" }"
run_main_job --git "file://$checkout" memweir-cli

echo "== as packaged crates"
git clone --quiet "$checkout" clone
rm -rf "$CARGO_TARGET_DIR/package"
# The two runs below take the place of cargo's own verification.
cargo package --quiet --no-verify --manifest-path clone/Cargo.toml --workspace \
    --exclude memweir-bench --exclude memweir-testing --exclude memweir-delta-testing
mkdir crates
echo '[patch.crates-io]' >patch.toml
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
    tar -xzf "$crate" -C crates
    folder=$(basename "$crate" .crate)
    [[ $folder == memweir-cli-* ]] || echo "${folder%-*} = { path = \"$work/crates/$folder\" }" >>patch.toml
done
run_readme_example '"*"' --config "$work/patch.toml"
run_main_job --path crates/memweir-cli-* --config "$work/patch.toml"
echo "both routes work"
