#!/bin/bash
# The proxies that tests/networks runs. Those with a service are unpacked, so that none starts.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    liblua5.3-0 libopentracing-c-wrapper0 libpcre2-8-0 tinyproxy-bin

proxies=${XDG_CACHE_HOME:-$HOME/.cache}/ska/proxies
if [[ ! -d $proxies ]]; then
    scratch=$(mktemp -d)
    chmod 777 "$scratch" # apt downloads as a user of its own.
    (cd "$scratch" && apt-get download caddy haproxy nginx)
    for package in "$scratch"/*.deb; do
        dpkg-deb --extract "$package" "$scratch/root"
    done
    mkdir -p "$(dirname "$proxies")"
    mv "$scratch/root" "$proxies"
    rm -r "$scratch"
fi
