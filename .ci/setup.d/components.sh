#!/usr/bin/env bash
# Cosmian KMS with SoftHSM, liboqs and PostgreSQL. The tests start their own servers.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    --no-install-recommends build-essential cmake curl libssl-dev openssl pkg-config postgresql softhsm2

PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
scripts/build-liboqs.sh
kms-config/build.sh
