# Sourced by the scripts that build for another target. It installs what they share.
#
# They build the standard library from source, so the compiler is the one that builds for the host.

export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/cross")
# Stable Rust accepts `-Zbuild-std` only with this.
export RUSTC_BOOTSTRAP=1
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0

# The source comes from conda-forge where micromamba is installed, and otherwise from rustup.
library=lib/rustlib/src/rust/library
command -v micromamba >/dev/null || rustup component add rust-src
if [[ ! -d $(rustc --print sysroot)/$library ]]; then
    version=$(rustc -vV | sed -n 's/^release: //p')
    prefix=$CARGO_TARGET_DIR/rust-src-$version
    if [[ ! -d $prefix/$library ]]; then
        micromamba create --yes --quiet --no-deps --prefix "$prefix" --channel conda-forge "rust-src=$version"
    fi
    # Cargo has no other way to name a source outside the toolchain.
    export __CARGO_TESTS_ONLY_SRC_ROOT=$prefix/$library
fi
