#!/bin/bash
# Prometheus and promtool. Debian's package is only unpacked, as installing it would start a service.
set -euo pipefail

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ska/prometheus
if [[ ! -x $prefix/usr/bin/promtool ]]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    chmod 755 "$work"
    (cd "$work" && apt-get -qq download prometheus)
    mkdir -p "$prefix"
    dpkg-deb --extract "$work"/prometheus_*.deb "$prefix"
fi
"$prefix/usr/bin/promtool" --version
