#!/usr/bin/env bash
# `check`, with no probe, on the trainers of libraries that are too heavy for CI.
#
#   scripts/test_trainers.sh [options of pytest]
#
# Its environments are removed at the end, unless SAMELOSS_VENVS names a folder to keep them in.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"
cd "$ROOT"

cpu_environment
environment .venv --editable "$ROOT[dev]"
runner="$VENVS/.venv/bin/python"
if [[ -z "${SAMELOSS_VENVS:-}" ]]; then
  VENVS="$(mktemp -d)"
  trap 'rm -rf "$VENVS"' EXIT
fi

library_environments
LIBRARIES="$VENVS" "$runner" -m pytest tests/trainers/libraries/under_check.py "$@"
