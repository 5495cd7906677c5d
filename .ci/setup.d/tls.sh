#!/bin/bash
# The baselines of `bench peers`: the MIT Kerberos KDC, and the prototype's argon2 and ckms.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    --no-install-recommends argon2 krb5-admin-server krb5-kdc krb5-user time
# components.sh, which runs before this, installs what the build needs.
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
kms-config/build.sh --ckms
