"""Reproductions in pipelines of two ranks. A control comes first if it shows the cause."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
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
