"""Reproductions that need one rank. A passing control comes first if it shows the cause."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.optim.lr_scheduler import MultiStepLR

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.torch_cases.backend.device import device_of

REFUSALS = (Exception, dcp.CheckpointException)


class Job:
    """Four parameters under AdamW, and their checkpoint."""

    def __init__(self, context: RankContext, steps: int = 0) -> None:
        torch.manual_seed(0)
        self.device, self.folder = device_of(context), context.folder / "checkpoints"
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.train(steps)

    def backward(self) -> None:
        self.model(torch.ones(8, device=self.device)).square().sum().backward()

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def states_at(self, step: int) -> int:
        return sum(int(state.get("step", 0)) == step for state in self.optimizer.state.values())

    def save(self) -> None:
        state = dsd.get_optimizer_state_dict(self.model, self.optimizer)
        dcp.save(state, checkpoint_id=self.folder)

    def restore(self) -> None:
        state = dsd.get_optimizer_state_dict(self.model, self.optimizer)
        dcp.load(state, checkpoint_id=self.folder)
        dsd.set_optimizer_state_dict(self.model, self.optimizer, state)


def reading_state_takes_no_step(context: RankContext) -> None:
    job = Job(context)
    dsd.get_state_dict(job.model, job.optimizer)
    job.train(3)
    counts = {int(state["step"]) for state in job.optimizer.state.values()}
    expect("Step counts after get_state_dict and 3 steps", sorted(counts), [3])


def load_into_fresh_optimizer(context: RankContext) -> None:
    def load(job: Job) -> int:
        dcp.load({"optimizer": job.optimizer}, checkpoint_id=job.folder)
        return job.states_at(3)

    saved = Job(context, 3)
    dcp.save({"optimizer": saved.optimizer}, checkpoint_id=saved.folder)
    expect("States loaded into an optimizer that has stepped", load(Job(context, 1)), 4)
    try:
        loaded = load(Job(context))
    except REFUSALS:
        return
    expect("States loaded into a fresh optimizer, with no error", loaded, 4)


def restore_with_gradients_left(context: RankContext) -> None:
    job = _after_a_clean_restore(context)
    job.backward()
    try:
        job.restore()
    except REFUSALS:
        return
    expect("States restored while gradients are left, with no error", job.states_at(3), 4)


def restore_with_frozen_parameters(context: RankContext) -> None:
    job = _after_a_clean_restore(context)
    job.model[0].requires_grad_(False)
    saved = Job(context, 3)
    state = dsd.get_optimizer_state_dict(saved.model, saved.optimizer)
    dsd.set_optimizer_state_dict(job.model, job.optimizer, state)
    expect("States restored while two parameters are frozen", job.states_at(3), 4)


def parameter_without_a_gradient_loads(context: RankContext) -> None:
    """As with an expert that is a module of its own, and has had no token yet."""
    saved = Job(context)
    saved.backward()
    saved.model[1].bias.grad = None
    saved.optimizer.step()
    saved.save()
    job = Job(context)
    job.restore()
    expect("States restored for the three parameters that had one", job.states_at(1) >= 3, True)


def _after_a_clean_restore(context: RankContext) -> Job:
    """A fresh job, whose checkpoint has been seen to hold all four states of step 3."""
    Job(context, 3).save()
    control = Job(context)
    control.restore()
    expect("States restored into a clean job", control.states_at(3), 4)
    return Job(context)


def fp32_moments_stay_fp32(context: RankContext) -> None:
    job = Job(context)
    job.model.bfloat16()
    job.optimizer.load_state_dict(Job(context, 3).optimizer.state_dict())
    moment = job.optimizer.state[job.model[0].weight]["exp_avg"]
    expect("Type of a loaded fp32 moment beside a bf16 parameter", moment.dtype, torch.float32)


def milestones_come_back_as_numbers(context: RankContext) -> None:
    saved, loaded = (MultiStepLR(Job(context).optimizer, [3]) for _ in range(2))
    dcp.save({"scheduler": saved}, checkpoint_id=context.folder / "checkpoints")
    dcp.load({"scheduler": loaded}, checkpoint_id=context.folder / "checkpoints")
    expect("Milestones after a load", list(loaded.milestones), [3])


def damaged_shard_is_refused(context: RankContext) -> None:
    folder, saved = context.folder / "checkpoints", torch.arange(1.0, 65.0)

    def wrong_values() -> int:
        state = {"weight": torch.zeros(64, device=device_of(context))}
        dcp.load(state, checkpoint_id=folder)
        return int((state["weight"].cpu() != saved).sum())

    dcp.save({"weight": saved}, checkpoint_id=folder)
    expect("Wrong values loaded from a whole shard", wrong_values(), 0)
    (shard,) = folder.glob("*.distcp")
    content, values = shard.read_bytes(), saved[:16].numpy().tobytes()
    expect("Places in the shard that hold the values", content.count(values), 1)
    shard.write_bytes(content.replace(values, bytes(64)))
    try:
        wrong = wrong_values()
    except REFUSALS:
        return
    expect("Wrong values loaded from a damaged shard, with no error", wrong, 0)


def padding_row_is_read(context: RankContext) -> None:
    table = nn.Embedding(2, 2, padding_idx=0, device=device_of(context))
    table.load_state_dict({"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]])})
    rows = table(torch.arange(2, device=device_of(context)))
    expect("Rows of a table whose row 0 is padding", rows.tolist(), [[1, 2], [3, 4]])
