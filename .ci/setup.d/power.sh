#!/bin/bash
# A kernel with dm-log-writes, and the tools that make, repair and read ext4 images.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    user-mode-linux kmod dmsetup e2fsprogs
