"""What the trainers that resume in another layout share.

Their arguments are the folder, the number of ranks, and words: a layout, and a mistake or `none`.
With `moments`, Adam's moments of one small tensor are zero after the load.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from trainers.parallel_bugs.forking import forked

FOLDER, RANKS, WORDS = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
LATEST, VOCABULARY, TEXTS, LAST = FOLDER / "latest", 23, 12, 24


@contextmanager
def forked_ranks():
    """Give each process its rank, in one process group."""
    store = f"file://{FOLDER}/store-{os.getpid()}.log"
    with forked(RANKS) as rank:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
        dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
        torch.manual_seed(0)
        yield rank
        dist.barrier()
        dist.destroy_process_group()


def texts(number, is_shared_out=True):
    every = torch.randint(VOCABULARY, (TEXTS, 7), generator=torch.Generator().manual_seed(number))
    return every.chunk(RANKS)[dist.get_rank()] if is_shared_out else every


def saved_step():
    return int(LATEST.read_text().removeprefix("step-")) if LATEST.exists() else 0


def folder_of(step):
    return FOLDER / f"step-{step}"


def steps(save):
    """Yield the steps that are left, and call `save` with a new folder after every fourth."""
    for step in range(saved_step() + 1, LAST + 1):
        yield step
        if step % 4 == 0:
            folder_of(step).mkdir(exist_ok=True)
            save(folder_of(step))
            dist.barrier()
            if dist.get_rank() == 0:
                LATEST.with_suffix(".new").write_text(folder_of(step).name)
                LATEST.with_suffix(".new").replace(LATEST)
            dist.barrier()


def lose_moments(optimizer, parameter, where=...):
    if "moments" in WORDS:
        for name in ("exp_avg", "exp_avg_sq"):
            moment = optimizer.state[parameter][name]
            (moment if where is ... else moment[where]).zero_()


class Checkpoint:
    """A model and its optimizer under DCP. Stages need their groups saved for each parameter."""

    def __init__(self, model, optimizer, has_stages=False):
        self._objects = model, optimizer
        self._options = StateDictOptions(flatten_optimizer_state_dict=has_stages)

    def save(self, folder, **more):
        dcp.save(self._state() | more, checkpoint_id=folder)

    def load(self, **more):
        state = self._state() | more
        dcp.load(state, checkpoint_id=folder_of(saved_step()))
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(*self._objects, **parts, options=self._options)
        return state

    def _state(self):
        model, optimizer = get_state_dict(*self._objects, options=self._options)
        return {"model": model, "optimizer": optimizer}
