#!/usr/bin/env bash
# `check` on other libraries' trainers, which need environments of their own.
#
#   scripts/test_trainers.sh [options of pytest]
#   scripts/test_trainers.sh --record [PART_OF_A_NAME...]    stores live checks in tests/recorded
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
export LIBRARIES="$VENVS"
if [[ "${1:-}" == --record ]]; then
  PYTHONPATH=tests "$runner" -m trainers.record "${@:2}"
else
  "$runner" -m pytest tests/trainers -m libraries "$@"
fi
