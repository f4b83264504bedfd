#!/usr/bin/env bash
# Sets up if needed; then lint, types, the import rule, sameloss's own tests, the stand-ins for
# hardware, and the cases.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"
cd "$ROOT"

cpu_environment
environment .venv --editable "$ROOT[dev]"
export PATH="$VENVS/.venv/bin:$PATH"

step() {
  echo "== $* (at $SECONDS s)"
  "$@"
}

step ruff check
step ruff format --check
step mypy
step lint-imports --no-logo
step python -m pytest -q -n 2 --dist loadfile
step sameloss selftest --tier quick --out results-selftest
step scripts/stand_in.sh cuda-defaults sameloss run --tier quick --out results-cuda-defaults
# Two devices, so that some ranks have their own and others share. They are far slower than a GPU.
TESTDEVICE_COUNT=2 SAMELOSS_GPU_SECONDS=2000 step scripts/stand_in.sh testdevice \
  scripts/test_gpu.sh results-testdevice testdevice
step sameloss run "$@"
