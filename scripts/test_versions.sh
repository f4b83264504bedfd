#!/usr/bin/env bash
# The quick tier on other versions of Python, Torch and Paddle, each in an environment of its own.
#
#   scripts/test_versions.sh [PYTHON3.10 PYTHON3.11 PYTHON3.13] [options of sameloss run]
#
# Without the three, they come from the PATH. The environments take 7 GB. They are removed at the
# end, unless SAMELOSS_VENVS names a folder to keep them in.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

declare -A PYTHONS
for version in 3.10 3.11 3.13; do
  python="python$version"
  [[ $# -gt 0 && "$1" != -* ]] && python="$1" && shift
  [[ "$("$python" -V 2>/dev/null)" == "Python $version."* ]] ||
    fail "$python is not Python $version: pass the paths of 3.10, 3.11 and 3.13, in that order"
  PYTHONS[$version]="$python"
done

if [[ -z "${SAMELOSS_VENVS:-}" ]]; then
  VENVS="$(mktemp -d)"
  trap 'rm -rf "$VENVS"' EXIT
fi

# build VERSION NAME PIP_ARGUMENT...
build() {
  ACTIVE="${PYTHONS[$1]}" environment "$2-on-$1" "${@:3}"
}

build 3.10 runner --editable "$ROOT"
build 3.13 runner --editable "$ROOT"
# Paddle imports setuptools without asking for it, and the fleet of 3.2 breaks on protobuf 7.
build 3.13 paddle-3.2 paddlepaddle==3.2.2 setuptools "protobuf<7"
build 3.10 paddle "paddlepaddle==$PADDLE_VERSION"
build 3.11 torch-2.14 torch==2.14.1 "$NUMPY"

status=0
"$VENVS/runner-on-3.10/bin/sameloss" run --tier quick --out results-versions-1 \
  --torch-python "$VENVS/torch-2.14-on-3.11/bin/python" \
  --paddle-python "$VENVS/paddle-3.2-on-3.13/bin/python" "$@" || status=$?
"$VENVS/runner-on-3.13/bin/sameloss" run --tier quick --out results-versions-2 --framework paddle \
  --paddle-python "$VENVS/paddle-on-3.10/bin/python" "$@" || status=$?
exit "$status"
