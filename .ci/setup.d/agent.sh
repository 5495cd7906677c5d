#!/bin/bash
# Userspace WireGuard, the tools that the guide uses, and systemd-analyze for the units.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    wireguard-go wireguard-tools iproute2 iputils-ping curl systemd
