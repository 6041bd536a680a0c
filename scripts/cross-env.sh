# Sourced by the scripts that build for another target. It installs what they share.
#
# They build the standard library from source, so the compiler is the one that builds for the host.

export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/cross")
# Stable Rust accepts `-Zbuild-std` only with this.
export RUSTC_BOOTSTRAP=1
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0

# `rustup component add rust-src` puts the source here. Otherwise it comes from conda-forge.
library=lib/rustlib/src/rust/library
if [[ ! -d $(rustc --print sysroot)/$library ]]; then
    version=$(rustc -vV | sed -n 's/^release: //p')
    prefix=$CARGO_TARGET_DIR/rust-src-$version
    if [[ ! -d $prefix/$library ]]; then
        micromamba create --yes --quiet --no-deps --prefix "$prefix" --channel conda-forge "rust-src=$version"
    fi
    # Cargo has no other way to name a source outside the toolchain.
    export __CARGO_TESTS_ONLY_SRC_ROOT=$prefix/$library
fi
