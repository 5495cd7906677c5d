#!/bin/bash
# The baselines of `bench peers`: the MIT Kerberos KDC, and the prototype's argon2 and ckms.
# For `bench tls --openssl`: an OpenSSL other than the shipped one, from conda-forge.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    --no-install-recommends argon2 krb5-admin-server krb5-kdc krb5-user time
# components.sh, which runs before this, installs what the build needs.
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
kms-config/build.sh --ckms

openssl=${XDG_CACHE_HOME:-$HOME/.cache}/ska/openssl-3.6
if [[ ! -x $openssl/bin/openssl ]]; then
    command -v micromamba >/dev/null || {
        echo "cannot install conda-forge's OpenSSL: put micromamba on the PATH first." >&2
        exit 1
    }
    micromamba create --yes --quiet --prefix "$openssl" --channel conda-forge openssl=3.6
fi
