#!/usr/bin/env bash
# The entropy tests compare their figures with those of the real `ent`, and read real OpenSSH keys.
set -euo pipefail
{ command -v ent && command -v ssh-keygen; } >/dev/null ||
    apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends ent openssh-client
