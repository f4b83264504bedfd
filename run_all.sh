#!/usr/bin/env bash
# Sets up if needed, then runs `sameloss run` with the given options.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/scripts/environments.sh"

found=""
for framework in torch paddle; do
  variable="SAMELOSS_${framework^^}_PYTHON"
  if [[ -n "${!variable:-}" || " $*" == *" --$framework-python"* ]]; then
    found=yes
  elif has_module "$ACTIVE" "$framework"; then
    export "$variable=$ACTIVE"
    found=yes
  fi
done

if [[ -n "$found" ]]; then
  # Nothing is ever installed beside the user's frameworks.
  runner="$ACTIVE"
  if ! can_run_the_suite "$ACTIVE"; then
    environment .venv-runner --editable "$ROOT"
    runner="$VENVS/.venv-runner/bin/python"
  fi
elif cuda="$(driver_cuda)"; then
  gpu_environments "$cuda"
  export SAMELOSS_TORCH_PYTHON="$VENVS/.venv-torch/bin/python"
  export SAMELOSS_PADDLE_PYTHON="$VENVS/.venv-paddle/bin/python"
  runner="$VENVS/.venv-runner/bin/python"
else
  cpu_environment
  runner="$VENVS/.venv/bin/python"
fi

PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" exec "$runner" -m sameloss run "$@"
