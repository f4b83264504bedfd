#!/usr/bin/env bash
# Runs a command with a stand-in for hardware that this machine lacks. See docs/gpus.md.
#
#   scripts/stand_in.sh testdevice COMMAND...      a plug-in device in host memory; needs g++
#   scripts/stand_in.sh cuda-defaults COMMAND...   CUDA's defaults in the frameworks' Python
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

[[ $# -ge 2 && "$1" =~ ^(testdevice|cuda-defaults)$ ]] ||
  fail "usage: scripts/stand_in.sh testdevice|cuda-defaults COMMAND..."

python="$ACTIVE"
if ! has_module "$python" torch && ! has_module "$python" paddle; then
  cpu_environment
  python="$VENVS/.venv/bin/python"
fi

variables="$("$python" "$ROOT/tests/devices/build.py" "$1")"
mapfile -t variables <<<"$variables"
exec env "${variables[@]}" "${@:2}"
