#!/bin/bash
# The fuzzer, which is apart from the dev extra because some machines have to compile it.
set -euo pipefail
.venv/bin/pip install --quiet -c requirements.lock -e '.[dev-fuzz]'
