#!/usr/bin/env bash
#SBATCH --job-name=sameloss
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16000M
#SBATCH --time=02:00:00
#
# Submit it from a folder that every node sees, with the environment that has sameloss active.
# Arguments go to `sameloss run`:
#
#   sbatch sameloss.sbatch --tier quick
#   sbatch --gpus-per-node=4 sameloss.sbatch
#   sbatch --array=1-4 sameloss.sbatch       then: sameloss report results-JOB/* --out results
set -euo pipefail

if [[ -n "${SLURM_ARRAY_TASK_ID:-}" ]]; then
  where=(--shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT")
  where+=(--out "results-$SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID")
else
  where=(--out "results-$SLURM_JOB_ID")
fi

# No srun here: sameloss runs once, and starts a step for each phase.
exec python -m sameloss run --launcher slurm "${where[@]}" "$@"
