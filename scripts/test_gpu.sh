#!/usr/bin/env bash
# The whole proof on a box with one GPU, with whichever frameworks it has.
#
#   scripts/test_gpu.sh [FOLDER [KIND]]
#
# It leaves record.txt and each step's results in FOLDER, by default results-gpu. KIND is as for
# --device, and by default gpu.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

[[ $# -le 2 && "${1:-}" != -* ]] || fail "usage: scripts/test_gpu.sh [FOLDER [KIND]]"
out="${1:-results-gpu}"
record="$out/record.txt"
devices=(--device "${2:-gpu}" --share-devices)
# With the time that a stopped step gets to write its results, that is under 9 minutes.
limit="${SAMELOSS_GPU_SECONDS:-520}"
title="Record of scripts/test_gpu.sh"

[[ ! -e "$record" || "$(head -n 1 "$record")" == "$title" ]] ||
  fail "$record is not ours: name another folder"
set_up
mkdir -p "$out"
log="$(mktemp)"
trap 'rm -f "$log"' EXIT
SECONDS=0
worst=0

{
  echo "$title"
  commit="$(git -C "$ROOT" describe --always --dirty 2>/dev/null || echo unknown)"
  echo "$(date -u '+%F %H:%M') UTC, commit $commit"
  nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv 2>/dev/null || true
} >"$record"

# step LINES ARGUMENT...: runs a command of sameloss, and records the last lines of its output.
step() {
  local lines="$1" began=$SECONDS status=124 outcome
  shift
  : >"$log"
  if ((began < limit)); then
    status=0
    timeout --foreground --kill-after 15 $((limit - began)) \
      "$RUNNER" "$RUN_MODULE" sameloss "$@" "${devices[@]}" 2>&1 | tee "$log" || status=$?
  fi
  outcome="exit status $status"
  ((status != 124 && status != 137)) || outcome="NOT FINISHED within $limit s"
  printf '\n== sameloss %s: %s, %d s\n' "$* ${devices[*]}" "$outcome" $((SECONDS - began)) >>"$record"
  tail -n "$lines" "$log" >>"$record"
  ((status == 0)) || worst=1
}

step 20 doctor
if ((worst == 0)); then
  timeout=(--timeout $((limit / 4 + 1))) # one hung phase must not take the time of all the steps
  step 8 run --tier quick "${timeout[@]}" --out "$out/quick"
  step 8 run -k bf16 -k fp16 "${timeout[@]}" --out "$out/precision"
  step 8 selftest --tier quick "${timeout[@]}" --out "$out/selftest"
fi

printf '\n%s in %d s\n' "$( ((worst)) && echo FAILED || echo PASSED)" $SECONDS | tee -a "$record"
echo "Record: $record"
exit "$worst"
