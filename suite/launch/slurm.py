"""Ranks as the tasks of a Slurm job step, as the runner sees them. `node` is the other side."""

import math
import os
import shutil
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sameloss.common.errors import require

HEARTBEAT_SECONDS = 0.1
SILENCE_SECONDS = 30.0  # Slurm itself takes minutes to give a node up
LEAVE_SECONDS, CANCEL_SECONDS = 5.0, 10.0
MUST_BE_SHARED = "Every node must see the output folder, sameloss and the framework's Python."
# sbatch and an enclosing srun leave the shape of their own tasks in these, and srun would obey it.
INHERITED_SHAPE = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU",
    "SLURM_HINT",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_OVERLAP",
    "SLURM_TRES_",
    "SRUN_CPUS_PER_TASK",
)


def require_allocation() -> None:
    require(shutil.which("srun"), "--launcher slurm needs srun, which is not on the PATH")
    require(
        "SLURM_JOB_ID" in os.environ,
        "--launcher slurm works inside an allocation: start it with sbatch or salloc",
    )


def nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))


def assigns(kind: str, share: bool) -> bool:
    """Whether Slurm gives a step its own devices. It cannot share one, and knows only GPUs."""
    return kind == "gpu" and not share


def step(world: int, kind: str, share: bool, command: list[str]) -> list[str]:
    """The command that runs `world` tasks, spread over as many nodes as there are ranks."""
    unset = [f"--unset={name}" for name in os.environ if name.startswith(INHERITED_SHAPE)]
    options = [f"--ntasks={world}", f"--nodes={min(world, nodes())}", "--distribution=cyclic"]
    options += ["--job-name=sameloss", "--kill-on-bad-exit=1", "--export=ALL", "--mpi=none"]
    options += ["--overcommit", "--cpu-bind=none"]
    if assigns(kind, share):
        # Steps share cores and memory, but never a GPU. `--mem=0` claims none of the job's memory.
        # NCCL must see the GPUs of a rank's peers, which `--gpus-per-task` would hide. With
        # `--gpu-bind=none` beside it, Slurm 22.05 does not tell a task its step's GPUs at all.
        options += ["--exact", "--mem=0", f"--gpus-per-node={math.ceil(world / nodes())}"]
    else:
        options += ["--overlap", "--gres=none"] if kind == "cpu" else ["--overlap"]
    return ["env", *unset, "srun", *options, *command]


def send_heartbeat(folder: Path, rank: int) -> None:
    """Send one heartbeat, by adding a byte to this rank's file."""
    with _heartbeat_file(folder, rank).open("ab") as file:
        file.write(b".")


class Heartbeats:
    """Watches the ranks' heartbeats, since a lost node closes no connection and reports no exit."""

    def __init__(self, folder: Path, ranks: Iterable[int]) -> None:
        self._folder, self._ranks = folder, list(ranks)
        self._last: dict[int, tuple[int, float]] = {}

    def counts(self) -> dict[int, int]:
        """Return the number of heartbeats of each rank that has started."""
        now = time.monotonic()
        for rank in self._ranks:
            # Open the file, because a network file system answers `stat` from its cache.
            with (
                suppress(FileNotFoundError),
                _heartbeat_file(self._folder, rank).open("rb") as file,
            ):
                count = file.seek(0, os.SEEK_END)
                if rank not in self._last or self._last[rank][0] != count:
                    self._last[rank] = count, now
        return {rank: count for rank, (count, _) in self._last.items()}

    def silent(self) -> list[int]:
        limit = time.monotonic() - SILENCE_SECONDS
        return [rank for rank in self.counts() if self._last[rank][1] < limit]

    def went_on(self, earlier: dict[int, int]) -> bool:
        """Whether all ranks have sent two more heartbeats. One may have been on its way already."""
        counts = self.counts()
        return all(counts[rank] > count + 1 for rank, count in earlier.items())


def _heartbeat_file(folder: Path, rank: int) -> Path:
    return folder / "rendezvous" / f"pulse-{rank}"


def is_over(folder: Path) -> bool:
    return "over" in os.listdir(folder / "rendezvous")


def end_step(folder: Path, sruns: Iterable[int]) -> None:
    """Ask the tasks to exit, then have `srun` end them. It could not do that after a SIGKILL."""
    with suppress(OSError):
        (folder / "rendezvous" / "over").touch()
    for pid in sruns:
        if not _exits_within(pid, LEAVE_SECONDS):
            os.kill(pid, signal.SIGTERM)
            _exits_within(pid, CANCEL_SECONDS)


def _exits_within(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with suppress(ChildProcessError):
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True
