#!/bin/bash
# GNU time, iproute2 for the emulator, a kernel with netem, and a browser for the report.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    time iproute2 user-mode-linux kmod chromium
