#!/usr/bin/env bash
# Verifpal, which checks the symbolic models. Its crate takes about five minutes to build, once.
set -euo pipefail

version=1.6.7
root=${XDG_CACHE_HOME:-$HOME/.cache}/ska/verifpal-$version
[[ ! -x $root/bin/verifpal ]] || exit 0

PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
command -v cargo >/dev/null || {
    echo "cannot build Verifpal: cargo is missing. Install Rust (https://rustup.rs)." >&2
    exit 1
}
# The crate's own profile takes far longer to build than it saves on models of this size.
CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
    cargo install verifpal --version "$version" --locked --ignore-rust-version --root "$root"
