"""What `probe.step` does under `check`: write a line, and at a stop wait to be killed."""

import os
import signal
import time
from typing import Any

from sameloss.common.errors import UsageError, require
from sameloss.suite.check.probe.log import Entry, ProbePlan, Writer
from sameloss.suite.check.probe.observation import Observation

# The variables in which launchers give a rank and a world size.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_latest: dict[int, tuple[Writer, int]] = {}  # by process, so that a fork starts afresh


def record(
    plan_text: str,
    step: Any,
    loss: object,
    model: object,
    optimizer: object,
    scheduler: object,
    batch: object,
    scaler: object,
) -> None:
    plan, number, seen = ProbePlan.parse(plan_text), _whole(step), Observation()
    writer, last = _latest.get(os.getpid()) or (
        Writer(plan.folder, *_rank_and_world(seen)),
        number - 1,
    )
    require(
        number > last,
        f"probe.step: step {number} came after step {last}. Call it once for each update, with a "
        "step that counts on across epochs",
    )
    _latest[os.getpid()] = writer, number
    seen.generators()
    seen.model(model)
    seen.optimizer(optimizer)
    seen.scheduler(scheduler)
    seen.scaler(scaler)
    seen.batch(batch)
    mean_loss = seen.loss(loss)
    writer.write(
        Entry(
            number, mean_loss, max(seen.rates, default=None), sorted(seen.types), seen.fingerprints
        )
    )
    if number >= plan.halt:
        writer.halt()
        while plan.open.exists():
            time.sleep(0.1)
        # Only a rank that the supervisor cannot kill, such as one started by srun, gets here.
        os.kill(os.getpid(), signal.SIGKILL)


def _whole(step: Any) -> int:
    try:
        if (number := int(step)) == step:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"probe.step: step must be a whole number, not {step!r}")


def _rank_and_world(seen: Observation) -> tuple[int, int]:
    for reader in seen.readers:
        if found := reader.rank_and_world():
            return found
    for names in RANK_VARIABLES:
        rank, world = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world.isdecimal():
            return int(rank), int(world)
    return 0, 1
