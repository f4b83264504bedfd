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

# Two test devices, so that some ranks have their own and others share.
on_device() {
  TESTDEVICE_COUNT=2 step scripts/stand_in.sh testdevice sameloss "$@" \
    --device testdevice --share-devices --timeout 500
}

# Thousands of processes import these, and under PYTHONDONTWRITEBYTECODE each would compile them.
python -m compileall -q sameloss common suite torch_cases paddle_cases

step ruff check
step ruff format --check
step mypy
step lint-imports --no-logo
step python -m pytest -q -n 2 --dist loadfile
step sameloss selftest --tier quick --out results-selftest
step scripts/stand_in.sh cuda-defaults sameloss run --tier quick --out results-cuda-defaults
on_device run --tier quick --out results-testdevice-quick
on_device run -k bf16 -k fp16 --out results-testdevice-precision
# The kinds of fault whose path differs on a device. scripts/test_gpu.sh plants every kind there.
on_device selftest --tier quick -k "random state" -k "partial or async checkpoint" \
  -k "master weights" -k "loss scaler" --out results-testdevice-selftest
step sameloss run "$@"
