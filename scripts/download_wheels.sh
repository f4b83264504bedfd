#!/usr/bin/env bash
# Fills a folder from which run_all.sh sets up with no network, given SAMELOSS_WHEELS=FOLDER.
#
#   scripts/download_wheels.sh FOLDER runner|cpu|cu126|cu129|cu130
#
# `runner` is enough for a box that has its frameworks. PYTHON must be of the box's version.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

usage="usage: scripts/download_wheels.sh FOLDER runner|cpu|cu126|cu129|cu130"
[[ $# == 2 ]] || fail "$usage"
folder="$1"

# In place of the one that installs, so that both take their pins from the same lines.
environment() {
  local argument wanted=()
  for argument in "${@:2}"; do
    [[ "$argument" == --editable ]] || wanted+=("$argument")
  done
  "$ACTIVE" "$RUN_MODULE" pip download --quiet --only-binary=:all: --dest "$folder" \
    pip setuptools "${wanted[@]}" || fail "the download for $1 failed"
}

# The wheels are for PYTHON, whatever environments this checkout has.
python_of() {
  echo "$ACTIVE"
}

case "$2" in
runner) runner_environment ;;
cpu) cpu_environment ;;
cu126 | cu129 | cu130) gpu_environments "$2" ;;
*) fail "$usage" ;;
esac
echo "Copy $folder to the box, and set SAMELOSS_WHEELS to it. It is for $("$ACTIVE" -V)."
