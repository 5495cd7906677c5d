#!/bin/bash
# Userspace WireGuard, systemd-analyze for the units, and the SKIP client, which needs a compiler.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    wireguard-go wireguard-tools iproute2 iputils-ping systemd gcc libc6-dev libssl-dev python3-dev
.venv/bin/pip install --quiet -c requirements.lock -e '.[dev-skip]'
