"""Reproductions in DTensor and FSDP2. A control comes first if it shows the cause."""

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.torch_cases.backend.device import device_of


def _weight(context: RankContext, distributed: bool) -> nn.Parameter:
    """A weight and gradient of two ones, since DTensor would treat one element as a scalar."""
    one = torch.ones(2, device=device_of(context))
    if distributed:
        one = DTensor.from_local(one, init_device_mesh(one.device.type, (2,)), [Replicate()])
    weight = nn.Parameter(one)
    weight.grad = one.clone()
    return weight


def _after_a_step(weights: list[nn.Parameter], **implementation: bool) -> list[float]:
    torch.optim.SGD(weights, 0.25, **implementation).step()
    return [weight.mean().item() for weight in weights]


def foreach_takes_plain_and_distributed_tensors(context: RankContext) -> None:
    for foreach in (False, True):
        weights = _after_a_step([_weight(context, False), _weight(context, True)], foreach=foreach)
        expect(f"Weights after a step with foreach={foreach}", weights, [0.75, 0.75])


def fused_sgd_takes_distributed_tensors(context: RankContext) -> None:
    for distributed in (False, True):
        weights = _after_a_step([_weight(context, distributed)], fused=True)
        expect(f"A weight with distributed={distributed}, after a fused step", weights, [0.75])


def fused_adam_spans_meshes(context: RankContext) -> None:
    one = torch.ones(2, device=device_of(context))
    mesh = init_device_mesh(one.device.type, (1, 2), mesh_dim_names=("dp", "tp"))
    weights = [
        nn.Parameter(DTensor.from_local(one.clone(), each, [Replicate()] * each.ndim))
        for each in (mesh["dp"], mesh)
    ]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(weights, 0.25, fused=True).step()
    expect("Weights after a fused step", [each.mean().item() for each in weights], [0.75, 0.75])


def fsdp2_averages_gradients(context: RankContext) -> None:
    device = device_of(context)
    layer = nn.Linear(1, 2, bias=False, device=device)
    fsdp.fully_shard(layer, mesh=init_device_mesh(device.type, (2,)))
    layer(torch.full((1,), 1.0 + 2 * context.rank, device=device)).sum().backward()
    expect("Mean of the gradients 1 and 3", layer.weight.grad.to_local().item(), 2.0)
