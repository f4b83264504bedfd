#!/usr/bin/env bash
# The cases on other versions of Python, Torch and Paddle, each in an environment of its own.
#
#   scripts/test_versions.sh [PYTHON...] [options of sameloss run]
#
# Each other Torch also runs trainers against baselines that the pinned one records.
# It needs Python 3.10, 3.11 and 3.13. Those that are not given come from the PATH. An
# environment takes up to 7 GB. Each is removed after its run, unless SAMELOSS_VENVS names a folder
# to keep them in.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

declare -A PYTHONS
while [[ $# -gt 0 && "$1" != -* ]]; do
  version="$("$1" -I -c 'import sys; print(*sys.version_info[:2], sep=".")')" || fail "$1 is no Python"
  PYTHONS[$version]="$1"
  shift
done
for version in 3.10 3.11 3.13; do
  [[ "$("${PYTHONS[$version]:=python$version}" -V 2>/dev/null)" == "Python $version."* ]] ||
    cannot_run "there is no Python $version on the PATH: pass its path"
done
options=("$@")

if [[ -z "${SAMELOSS_VENVS:-}" ]]; then
  VENVS="$(mktemp -d)"
  trap 'rm -rf "$VENVS"' EXIT
fi

# check TIER FRAMEWORK RELEASE PYTHON RUNNER_PYTHON PIP_ARGUMENT...
check() {
  local name="$2-$3-on-$4" runner="runner-on-$5"
  ACTIVE="${PYTHONS[$5]}" environment "$runner" --editable "$ROOT"
  ACTIVE="${PYTHONS[$4]}" environment "$name" "${2/paddle/paddlepaddle}==$3" "$NUMPY" "${@:6}"
  "$VENVS/$runner/bin/sameloss" run --tier "$1" --framework "$2" \
    "--$2-python" "$VENVS/$name/bin/python" --out "results-versions/$name" "${options[@]}" ||
    status=$?
  if [[ "$2" == torch ]]; then
    "$VENVS/.venv/bin/python" "$ROOT/benchmarks/baseline_margins.py" --seeds 1 \
      --python "$VENVS/$name/bin/python" || status=$?
  fi
  [[ -n "${SAMELOSS_VENVS:-}" ]] || rm -rf "${VENVS:?}/$name"
}

cpu_environment
status=0
check full torch 2.8.0 3.11 3.10 "$TRANSFORMERS" accelerate "$TORCHDATA"
check full torch 2.11.0 3.11 3.13 "$TRANSFORMERS" accelerate "$TORCHDATA"
check quick torch 2.14.1 3.11 3.10
# Paddle imports setuptools without asking for it, and the fleet of 3.2 breaks on protobuf 7.
check full paddle 3.2.2 3.13 3.10 setuptools "protobuf<7"
check quick paddle "$PADDLE_VERSION" 3.10 3.13
exit "$status"
