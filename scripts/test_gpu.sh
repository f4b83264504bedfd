#!/usr/bin/env bash
# The whole proof on a box with one GPU, with whichever frameworks it has.
#
#   scripts/test_gpu.sh [--only PART,...] [--no-guard] [FOLDER [KIND]]
#
# The parts are:
#   speed      benchmarks/check_step.py: a step under `check` over a plain one
#   summaries  that the device gives NumPy's fingerprints
#   checks     `check` on the trainers of tests/trainers/gpu_checks.py
#   suite      doctor, the quick tier, the bf16 and fp16 cases, and the quick selftest
#
# It leaves record.txt and each step's results in FOLDER, by default results-gpu. KIND is as for
# --device, and by default gpu. --no-guard goes to `check`.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"

usage="usage: scripts/test_gpu.sh [--only speed,summaries,checks,suite] [--no-guard] [FOLDER [KIND]]"
parts="speed,summaries,checks,suite"
guard=()
while [[ "${1:-}" == -* ]]; do
  case "$1" in
  --only) parts="${2:-}" && shift ;;
  --no-guard) guard=("$1") ;;
  *) fail "$usage" ;;
  esac
  shift || fail "$usage"
done
[[ $# -le 2 && "$parts," =~ ^((speed|summaries|checks|suite),)+$ ]] || fail "$usage"
out="${1:-results-gpu}"
kind="${2:-gpu}"
torch_kind="${kind/#gpu/cuda}"
record="$out/record.txt"
# With the time that a stopped step gets to write its results, that is under 9 minutes.
limit="${SAMELOSS_GPU_SECONDS:-520}"
title="Record of scripts/test_gpu.sh"

[[ ! -e "$record" || "$(head -n 1 "$record")" == "$title" ]] ||
  fail "$record is not ours: name another folder"
set_up
mkdir -p "$out"
scratch="$(mktemp -d)"
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
touch "$scratch/statuses"
SECONDS=0

{
  echo "$title"
  commit="$(git -C "$ROOT" describe --always --dirty 2>/dev/null || echo unknown)"
  echo "$(date -u '+%F %H:%M') UTC, commit $commit"
  nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv 2>/dev/null || true
} >"$record"

# step LINES NAME COMMAND...: runs the command, and records the last lines of its output.
step() {
  local lines="$1" name="$2" began=$SECONDS status=124 outcome log
  shift 2
  log="$(mktemp -p "$scratch")"
  if ((began < limit)); then
    status=0
    timeout --foreground --kill-after 15 $((limit - began)) "$@" 2>&1 | tee "$log" || status=$?
  fi
  case $status in
  124 | 137) outcome="NOT FINISHED within $limit s" ;;
  "$CANNOT_RUN") outcome=SKIPPED ;;
  *) outcome="exit status $status" ;;
  esac
  printf '\n== %s: %s, %d s\n%s\n' "$name" "$outcome" $((SECONDS - began)) \
    "$(tail -n "$lines" "$log")" >>"$record"
  echo "$status" >>"$scratch/statuses"
  last_status=$status
}

suite_step() {
  local words=("${@:2}" --device "$kind" --share-devices)
  step "$1" "sameloss ${words[*]}" "$RUNNER" "$RUN_MODULE" sameloss "${words[@]}"
}

with_torch=(--python "${SAMELOSS_TORCH_PYTHON:-$RUNNER}" --device "$torch_kind" "${guard[@]}")

part_speed() {
  step 60 "a watched step" "$RUNNER" "$ROOT/benchmarks/check_step.py" --profile "${with_torch[@]}"
}

part_summaries() {
  local script="$ROOT/tests/trainers/summaries_on_a_device.py"
  step 12 "Torch's summaries" "${SAMELOSS_TORCH_PYTHON:-$RUNNER}" "$script" torch "$torch_kind"
  step 12 "Paddle's summaries" "${SAMELOSS_PADDLE_PYTHON:-$RUNNER}" "$script" paddle "$kind"
}

part_checks() {
  step 400 "sameloss check" "$RUNNER" "$ROOT/tests/trainers/gpu_checks.py" "${with_torch[@]}" \
    --out "$out/checks" --seconds $((limit - SECONDS - 10))
}

part_suite() {
  local timeout=(--timeout $((limit / 4 + 1))) # one hung phase must not take the time of all steps
  suite_step 20 doctor
  ((last_status == 0)) || return 0
  suite_step 8 run --tier quick "${timeout[@]}" --out "$out/quick"
  suite_step 8 run -k bf16 -k fp16 "${timeout[@]}" --out "$out/precision"
  suite_step 8 selftest --tier quick "${timeout[@]}" --out "$out/selftest"
}

# The timing has the machine to itself. The other parts run side by side.
[[ "$parts" != *speed* ]] || part_speed
[[ "$parts" != *summaries* ]] || part_summaries &
[[ "$parts" != *checks* ]] || part_checks &
[[ "$parts" != *suite* ]] || part_suite
wait

# It passes if some step did, and if every other one was skipped.
result=FAILED
[[ "$(grep -vx "$CANNOT_RUN" "$scratch/statuses" | sort -u)" != 0 ]] || result=PASSED
printf '\n%s in %d s\n' "$result" $SECONDS >>"$record"
grep -E '^(== |PASSED in|FAILED in)' "$record"
echo "Record: $record"
[[ "$result" == PASSED ]]
