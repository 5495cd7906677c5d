#!/usr/bin/env bash
# The entropy tests compare their figures with those of the real `ent`.
set -euo pipefail
command -v ent >/dev/null ||
    apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends ent
