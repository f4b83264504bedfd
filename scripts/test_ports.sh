#!/usr/bin/env bash
# Hands ResNet-50 from Transformers to paddle.vision and back, and checks the one against the other.
# That is too heavy for CI.
#
#   scripts/test_ports.sh [options of pytest]
#
# It downloads microsoft/resnet-50, which has about 100 MB, and takes about 7 minutes on 2 cores.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"
cd "$ROOT"

cpu_environment
environment .venv --editable "$ROOT[dev]"
"$VENVS/.venv/bin/python" -m pytest tests/ports/on_resnet.py tests/ports/under_check.py "$@"
