"""Findings in DTensor and pipelines. A control comes first, where one tells the cause."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from sameloss.suite.scenarios.known import expect
from sameloss.suite.worker.place import Place
from sameloss.torch_cases.device import device_of, random_state


def _weight(place: Place, distributed: bool) -> nn.Parameter:
    """Ones, and so is its gradient. DTensor would take a single element for a scalar."""
    one = torch.ones(2, device=device_of(place))
    if distributed:
        one = DTensor.from_local(one, init_device_mesh(one.device.type, (2,)), [Replicate()])
    weight = nn.Parameter(one)
    weight.grad = one.clone()
    return weight


def _after_a_step(weights: list[nn.Parameter], **implementation: bool) -> list[float]:
    torch.optim.SGD(weights, 0.25, **implementation).step()
    return [weight.mean().item() for weight in weights]


def foreach_takes_plain_and_distributed_tensors(place: Place) -> None:
    for foreach in (False, True):
        weights = _after_a_step([_weight(place, False), _weight(place, True)], foreach=foreach)
        expect(f"Weights after a step with foreach={foreach}", weights, [0.75, 0.75])


def fused_sgd_takes_distributed_tensors(place: Place) -> None:
    for distributed in (False, True):
        weights = _after_a_step([_weight(place, distributed)], fused=True)
        expect(f"A weight with distributed={distributed}, after a fused step", weights, [0.75])


class Scale(nn.Module):
    """One weight, which starts at 1, and then any function."""

    def __init__(self, then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.then = nn.Parameter(torch.ones(())), then

    def forward(self, x: Tensor) -> Tensor:
        return self.then(x * self.weight)


def _stepper(
    place: Place, then: Callable[[Tensor], Tensor], v_shaped: bool = False
) -> Callable[[], list[float]]:
    """Each call trains on two micro-batches of 2 x 4 ones. The loss is the sum of the outputs."""
    device, count = device_of(place), 4 if v_shaped else 2
    numbers = [place.rank, 3 - place.rank] if v_shaped else [place.rank]
    stages = [
        pipelining.PipelineStage(
            Scale(then if number == count - 1 else torch.clone).to(device), number, count, device
        )
        for number in numbers
    ]
    kind = pipelining.ScheduleZBVZeroBubble if v_shaped else pipelining.ScheduleGPipe
    schedule = kind(stages if v_shaped else stages[0], 2, lambda y, _: y.sum())

    def step() -> list[float]:
        ones, losses = torch.ones(4, 4, device=device), list[Any]()
        schedule.step(*[ones] if place.rank == 0 else [], target=ones, losses=losses)
        return [loss.item() for loss in losses]

    return step


def pipeline_starts_over_gloo(place: Place) -> None:
    losses = _stepper(place, torch.clone)()
    expect("Losses of a pipeline", losses, [8.0, 8.0] if place.rank == 1 else [])


def shape_inference_draws_nothing(place: Place) -> None:
    step, states = _stepper(place, nn.functional.dropout), []
    for _ in range(3):
        torch.manual_seed(0)
        step()
        states.append(random_state(place).tolist())
    expect("From one seed, steps 2 and 3 draw the same", states[1] == states[2], True)
    expect("From one seed, steps 1 and 2 draw the same", states[0] == states[1], True)


def stage_may_return_a_slice(place: Place) -> None:
    right = [6.0, 6.0] if place.rank == 1 else []
    expect("Losses of a copied slice", _stepper(place, lambda y: y[:, :3].contiguous())(), right)
    expect("Losses of a slice", _stepper(place, lambda y: y[:, :3])(), right)


def v_schedule_starts_over_gloo(place: Place) -> None:
    losses = _stepper(place, torch.clone, v_shaped=True)()
    expect("Losses of a V-shaped pipeline", losses, [8.0, 8.0] if place.rank == 0 else [])
