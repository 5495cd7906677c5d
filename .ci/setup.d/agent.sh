#!/bin/bash
# Userspace WireGuard, faketime, systemd-analyze for the units, and the SKIP client, which needs a compiler.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    wireguard-go wireguard-tools iproute2 iputils-ping systemd gcc libc6-dev libssl-dev python3-dev \
    faketime
.venv/bin/pip install --quiet -c requirements.lock -e '.[dev-skip]'

# The first release, to upgrade from.
released=${XDG_CACHE_HOME:-$HOME/.cache}/ska/release-0.1.0
if [[ ! -x $released/bin/ska ]]; then
    source=$(mktemp -d)
    git archive 2e5a4cc | tar -x -C "$source"
    python3 -m venv "$released"
    "$released/bin/pip" install --quiet -c "$source/requirements.lock" "$source"
    rm -r "$source"
fi
