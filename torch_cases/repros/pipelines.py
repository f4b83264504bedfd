"""Reproductions in pipelines of two ranks. A control comes first if it shows the cause."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.torch_cases.backend.device import device_of, random_state


class Scale(nn.Module):
    """Multiplies by one weight, which starts at 1, and then applies any function."""

    def __init__(self, then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.then = nn.Parameter(torch.ones(())), then

    def forward(self, x: Tensor) -> Tensor:
        return self.then(x * self.weight)


class Pipeline:
    """A pipeline that trains on four micro-batches of 2 x 4 ones. The loss is the outputs' sum.

    Over gloo, its stages send warm-up messages to their neighbours only if `warms_up`. Two bugs are
    in those messages, and would hide the others.
    """

    def __init__(
        self,
        context: RankContext,
        then: Callable[[Tensor], Tensor] = torch.clone,
        schedule: str = "ScheduleGPipe",
        warms_up: bool = False,
    ) -> None:
        self.rank, self.device = context.rank, device_of(context)
        numbers = (
            [context.rank] if schedule == "ScheduleGPipe" else [context.rank, 3 - context.rank]
        )
        count = 2 * len(numbers)
        self.layers = [Scale(then if n == count - 1 else torch.clone) for n in numbers]
        stages = [
            pipelining.PipelineStage(layer.to(self.device), number, count, self.device)
            for layer, number in zip(self.layers, numbers, strict=True)
        ]
        for stage in stages if context.device.is_cpu and not warms_up else ():
            stage._get_init_p2p_neighbors_ops = list
        build = getattr(pipelining, schedule)
        self.schedule = build(stages if len(stages) > 1 else stages[0], 4, lambda y, _: y.sum())

    def step(self) -> list[float]:
        ones, losses = torch.ones(8, 4, device=self.device), list[Any]()
        self.schedule.step(*[ones] if self.rank == 0 else [], target=ones, losses=losses)
        return [loss.item() for loss in losses]


def pipeline_starts_over_gloo(context: RankContext) -> None:
    losses = Pipeline(context, warms_up=True).step()
    expect("Losses of a pipeline", losses, [8.0] * 4 if context.rank == 1 else [])


def v_schedule_starts_over_gloo(context: RankContext) -> None:
    losses = Pipeline(context, schedule="ScheduleZBVZeroBubble", warms_up=True).step()
    expect("Losses of a V-shaped pipeline", losses, [8.0] * 4 if context.rank == 0 else [])


def shape_inference_draws_nothing(context: RankContext) -> None:
    pipeline, states = Pipeline(context, nn.functional.dropout), []
    for _ in range(3):
        torch.manual_seed(0)
        pipeline.step()
        states.append(random_state(context).tolist())
    expect("From one seed, steps 2 and 3 draw the same", states[1] == states[2], True)
    expect("From one seed, steps 1 and 2 draw the same", states[0] == states[1], True)


def stage_may_return_a_slice(context: RankContext) -> None:
    right = [6.0] * 4 if context.rank == 1 else []
    copied = Pipeline(context, lambda y: y[:, :3].contiguous())
    expect("Losses of a copied slice", copied.step(), right)
    expect("Losses of a slice", Pipeline(context, lambda y: y[:, :3]).step(), right)


def dualpipe_v_averages_gradients(context: RankContext) -> None:
    pipeline = Pipeline(context, schedule="ScheduleDualPipeV")
    pipeline.step()
    largest = max(layer.weight.grad.item() for layer in pipeline.layers)
    expect("Mean of four micro-batches' gradients of 8", largest, 8.0)


def pipeline_takes_ddp(context: RankContext) -> None:
    """One stage with two replicas, whose gradients are 1 and 3 in each of two steps."""
    device, (alone, _) = device_of(context), torch.distributed.new_subgroups(1)
    layer = Scale(torch.clone).to(device)
    stage = pipelining.PipelineStage(DistributedDataParallel(layer), 0, 1, device, group=alone)
    schedule = pipelining.ScheduleGPipe(stage, 2, lambda output, _: output.sum())
    x = torch.full((2, 1), 1.0 + 2 * context.rank, device=device)
    for _ in range(2):
        layer.zero_grad()
        try:
            schedule.step(x, target=x)
        except RuntimeError as error:  # the stage's own message says only that its module raised
            raise error.__cause__ or error from None
        expect("Mean of the gradients 1 and 3", layer.weight.grad.item(), 2.0)


def zero_bubble_keeps_fsdp2_gradients(context: RankContext) -> None:
    """Each stage has a layer that is an FSDP2 unit of its own. Its gradient is 1."""
    device = device_of(context)
    mesh = init_device_mesh(device.type, (2, 1), mesh_dim_names=("pp", "dp"))
    for reshard in (False, True):
        layers, stages = [nn.Linear(1, 1, bias=False, device=device) for _ in range(2)], []
        for number, layer in zip((context.rank, context.rank + 2), layers, strict=True):
            nn.init.ones_(layer.weight)
            fsdp.fully_shard(layer, mesh=mesh["dp"], reshard_after_forward=reshard)
            stage = fsdp.fully_shard(nn.Sequential(layer), mesh=mesh["dp"])
            stages.append(pipelining.PipelineStage(stage, number, 4, device))
            if context.device.is_cpu:  # see `Pipeline`
                stages[-1]._get_init_p2p_neighbors_ops = list
        schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 4, lambda y, _: y.sum())
        ones = torch.ones(4, 1, device=device)
        schedule.step(*[ones] if context.rank == 0 else [], target=ones)
        own = [None if (g := each.weight.grad) is None else g.to_local().item() for each in layers]
        both = [own, own]
        torch.distributed.all_gather_object(both, own)
        expect(f"Gradients by rank with reshard_after_forward={reshard}", both, [[1, 1], [1, 1]])


def v_schedule_evaluates(context: RankContext) -> None:
    for schedule in ("ScheduleGPipe", "ScheduleZBVZeroBubble"):
        pipeline = Pipeline(context, schedule=schedule)
        ones = torch.ones(8, 4, device=pipeline.device)
        try:
            with torch.no_grad():
                pipeline.schedule.eval(*[ones] if context.rank == 0 else [], target=ones)
        except AssertionError as error:  # as a mere failure, it would leave the peer waiting
            raise RuntimeError(f"{schedule}.eval: {error}") from error
