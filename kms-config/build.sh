#!/usr/bin/env bash
# Build Cosmian KMS from its makers' crate, unless it is cached, and print the program's path.
#
#   kms-config/build.sh          the server, cosmian_kms
#   kms-config/build.sh --ckms   its command line, ckms
#
# Needs cargo and a C compiler. Cosmian wants OpenSSL 3.5 or later: set OPENSSL_DIR to the prefix
# of one, or have micromamba on PATH to install conda-forge's into the cache.
set -euo pipefail

version=5.28.0
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ska/cosmian-$version

case "$*" in
"") crate=cosmian_kms_server program=cosmian_kms ;;
--ckms) crate=ckms program=ckms ;;
*) echo "usage: $0 [--ckms]" >&2 && exit 2 ;;
esac

need() {
    command -v "$1" >/dev/null || { echo "cannot build $program: $1 is missing. $2" >&2 && exit 1; }
}

# link_openssl FROM TO: a prefix of our own, as the build needs files added to it.
link_openssl() {
    if ! grep -Eqs 'define OPENSSL_VERSION_STR "(3\.([5-9]|[1-9][0-9])|[4-9])\.' \
        "$1/include/openssl/opensslv.h"; then
        echo "cannot build $program: OPENSSL_DIR must hold OpenSSL 3.5 or later, with its headers."
        exit 1
    fi
    mkdir -p "$2/lib"
    ln -s "$1/include" "$2/"
    for library in "$1"/lib{,64,/*-gnu}/lib{crypto,ssl}.*; do
        [[ ! -e $library ]] || ln -sf "$library" "$2/lib/"
    done
}

build() {
    need cargo "Install Rust 1.87 or later (https://rustup.rs)."
    need cc "Install a C compiler (Debian: build-essential)."
    echo "Building $program $version into $cache. This takes about ten minutes, once."

    local openssl=$cache/openssl
    if [[ ! -e $openssl/lib/ossl-modules ]]; then
        rm -rf "$openssl"
        if [[ -n ${OPENSSL_DIR:-} ]]; then
            link_openssl "$(cd "$OPENSSL_DIR" && pwd)" "$openssl"
        else
            need micromamba "Install it, or set OPENSSL_DIR to the prefix of OpenSSL 3.5 or later."
            micromamba create --yes --quiet --prefix "$openssl" --channel conda-forge openssl=3.6
        fi
        # Without these two, the crate's build script downloads an OpenSSL of its own.
        mkdir -p "$openssl/ssl"
        touch "$openssl/ssl/openssl.cnf"
        mkdir -p "$openssl/lib/ossl-modules"
    fi

    # `cargo install` fails, as the non-fips feature names a dev-dependency: build a copy instead.
    cd "$cache"
    cargo info --quiet "$crate@$version" >/dev/null
    local unpacked=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-$version")
    [[ -d $crate ]] || cp -a "${unpacked[0]}" "$crate"
    cd "$crate"
    # The encoded form of RUSTFLAGS allows a space in the path.
    OPENSSL_DIR=$openssl CARGO_TARGET_DIR=$cache/target \
        CARGO_ENCODED_RUSTFLAGS="-C"$'\x1f'"link-arg=-Wl,-rpath,$openssl/lib" \
        cargo build --release --locked --features non-fips --bin "$program"
    mkdir -p "$cache/bin"
    ln -f "$cache/target/release/$program" "$cache/bin/$program"
}

if [[ ! -x $cache/bin/$program ]]; then
    mkdir -p "$cache"
    build >&2
fi
echo "$cache/bin/$program"
