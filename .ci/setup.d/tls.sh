#!/bin/bash
# The baselines of `bench peers` that Debian packages: the MIT Kerberos KDC and the argon2 command.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    --no-install-recommends argon2 krb5-admin-server krb5-kdc krb5-user
