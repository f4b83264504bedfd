#!/usr/bin/env bash
# Tests sameloss itself. It sets up if needed. CONTRIBUTING.md describes the parts.
#
#   scripts/check.sh                  the quick parts
#   scripts/check.sh --all            everything that needs no GPU
#   scripts/check.sh --all PART...    only these parts
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"
source "$ROOT/scripts/parts.sh"
cd "$ROOT"

QUICK=(lint types imports tests quick)
ALL=("${QUICK[@]}" slow selftest cuda-defaults testdevice full models ports trainers formats versions slurm)

tests_marked() { python -m pytest -q -ra -n 2 --dist loadfile -m "$1"; }

part_lint() { ruff check && ruff format --check; }
part_types() { mypy; }
part_imports() { lint-imports --no-logo; }
part_tests() { tests_marked "not slow and not libraries"; }
part_quick() { sameloss run --tier quick --out results-quick; }
part_slow() { tests_marked slow; }
part_selftest() { sameloss selftest --out results-selftest; }
part_cuda-defaults() {
  scripts/stand_in.sh cuda-defaults sameloss run --tier quick --out results-cuda-defaults
}
# Two test devices, so that some ranks have their own and others share. They have no convolution, so
# the GPU's trainers are checked on the CPU.
part_testdevice() {
  TESTDEVICE_COUNT=2 SAMELOSS_GPU_SECONDS=2000 scripts/stand_in.sh testdevice \
    scripts/test_gpu.sh --only speed,summaries,suite results-testdevice testdevice
  python tests/trainers/gpu_checks.py --device cpu --seconds 2000 --out results-testdevice/checks
}
part_full() { sameloss run; }
part_models() {
  ./run_all.sh --with-libraries --out results-models \
    -k paddle_cases.test_models -k suite.test_models -k paddle_cases.test_known &&
    SAMELOSS_PADDLEFORMERS_PYTHON="$VENVS/.venv-paddleformers/bin/python" \
      python -m pytest -q tests/ranks/test_library_runs.py -k readme
}
part_ports() { scripts/test_ports.sh; }
part_trainers() { scripts/test_trainers.sh; }
part_formats() { scripts/test_formats.sh; }
part_versions() { scripts/test_versions.sh; }
part_slurm() { scripts/test_slurm.sh; }

if (($# == 0)); then
  parts=("${QUICK[@]}")
elif [[ "$1" != --all ]]; then
  fail "usage: scripts/check.sh [--all [PART...]]"
elif (($# == 1)); then
  parts=("${ALL[@]}")
else
  parts=("${@:2}")
fi
for part in "${parts[@]}"; do
  declare -F "part_$part" >/dev/null || fail "there is no part '$part'. The parts are: ${ALL[*]}"
done

cpu_environment
environment .venv --editable "$ROOT[dev]"
export PATH="$VENVS/.venv/bin:$PATH" PYTHON="$VENVS/.venv/bin/python"

# Thousands of processes import these, and under PYTHONDONTWRITEBYTECODE each would compile them.
python -m compileall -q sameloss common suite torch_cases paddle_cases

trap 'exit 130' INT # or Ctrl-C would end one part and start the next
run_parts "${parts[@]}"
