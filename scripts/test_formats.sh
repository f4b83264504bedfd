#!/usr/bin/env bash
# `inspect` and `diff` on files from the libraries and versions that are too heavy for CI.
#
#   scripts/test_formats.sh [options of pytest]
#
# It downloads distilgpt2, and its environments take about 18 GB. They are removed at the end,
# unless SAMELOSS_VENVS names a folder to keep them in.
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
for version in 2.8.0 2.11.0; do
  environment "writers-torch-$version" --no-compile "torch==$version" "$NUMPY" packaging safetensors
done
for version in 3.2.2 3.3.0; do
  environment "writers-paddle-$version" --no-compile "paddlepaddle==$version" "$NUMPY" "protobuf<7" \
    setuptools
done
WRITERS="$VENVS" "$runner" -m pytest tests/writers/on_other_libraries.py "$@"
