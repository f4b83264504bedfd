#!/usr/bin/env bash
# Sets up if needed; then lint, types, the import rule, sameloss's own tests, and the cases.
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
step python -m pytest -q
step sameloss selftest --tier quick --out results-selftest
step sameloss run "$@"
