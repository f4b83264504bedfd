"""Ranks as the tasks of a Slurm job step."""

import os
import shutil
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from sameloss.common.errors import require

CANCEL_WAIT = 10.0


def require_allocation() -> None:
    require(shutil.which("srun"), "--launcher slurm needs srun, which is not on the PATH")
    require(
        "SLURM_JOB_ID" in os.environ,
        "--launcher slurm works inside an allocation: start it with sbatch or salloc",
    )


def nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))


def step(world: int, gpu: bool, command: list[str]) -> tuple[list[str], dict[str, str]]:
    """The `srun` command, spread over as many nodes as there are ranks, and its environment."""
    options = [f"--ntasks={world}", f"--nodes={min(world, nodes())}", "--distribution=cyclic"]
    options += ["--kill-on-bad-exit=1", "--export=ALL", "--overcommit", "--cpu-bind=none"]
    options += ["--exact", "--gpus-per-task=1"] if gpu else ["--overlap"]
    return ["srun", *options, *command], {}


def cancel(sruns: Iterable[int]) -> None:
    """Let `srun` end its tasks on other nodes, which a SIGKILL would not give it time for."""
    deadline = time.monotonic() + CANCEL_WAIT
    for pid in sruns:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGTERM)
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.02)
