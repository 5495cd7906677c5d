#!/usr/bin/env bash
# HashiCorp Vault from conda-forge, and SoftHSM. The tests start their own servers.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    --no-install-recommends softhsm2

vault=${XDG_CACHE_HOME:-$HOME/.cache}/ska/vault-2
if [[ ! -x $vault/bin/vault ]]; then
    command -v micromamba >/dev/null || {
        echo "cannot install conda-forge's Vault: put micromamba on the PATH first." >&2
        exit 1
    }
    micromamba create --yes --quiet --prefix "$vault" --channel conda-forge vault=2
fi
