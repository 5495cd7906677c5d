#!/usr/bin/env bash
# Build a liboqs for the tests and benchmarks, unless it is cached, and print its prefix:
#
#   export OQS_INSTALL_PATH=$(scripts/build-liboqs.sh)
#
# The source is liboqs 0.13.0, as its makers bundle it in the crate oqs-sys. Do not deploy this
# build: install liboqs 0.16 (docs/reference/schemes.md). Needs cargo, cmake and a C compiler.
set -euo pipefail

crate=0.11.0+liboqs-0.13.0
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ska/liboqs-0.13.0

build() {
    for tool in cargo cmake cc; do
        command -v $tool >/dev/null || { echo "cannot build liboqs: install $tool first." && exit 1; }
    done
    echo "Building liboqs into $prefix. This takes a few minutes, once."
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    cargo info --quiet "oqs-sys@${crate%+*}" >/dev/null
    local unpacked=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"oqs-sys-$crate")
    cp -a "${unpacked[0]}/liboqs" source

    # liboqs-python 0.16 calls this function, which liboqs 0.13 lacks.
    cat >>source/src/sig/sig.c <<'C'

OQS_API bool OQS_SIG_supports_ctx_str(const char *name);
OQS_API bool OQS_SIG_supports_ctx_str(const char *name) {
	OQS_SIG *sig = OQS_SIG_new(name);
	bool supported = sig != NULL && sig->sig_with_ctx_support;
	OQS_SIG_free(sig);
	return supported;
}
C
    # The signature families that nothing here uses take most of the time to compile.
    cmake -S source -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_LIBDIR=lib \
        -DBUILD_SHARED_LIBS=ON -DOQS_BUILD_ONLY_LIB=ON -DOQS_ENABLE_KEM_HQC=ON \
        -DOQS_ENABLE_SIG_{CROSS,MAYO,UOV}=OFF
    cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)"
    cmake --install build --prefix "$prefix.partial"
    mv "$prefix.partial" "$prefix"
}

[[ -d $prefix ]] || build >&2
echo "$prefix"
