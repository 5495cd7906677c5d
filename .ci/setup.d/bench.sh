#!/bin/bash
# GNU time, iproute2 for the emulator, a kernel with netem, a browser for the report, and LaTeX
# and Poppler for its exports.
set -euo pipefail
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    time iproute2 user-mode-linux kmod chromium texlive-latex-recommended poppler-utils
