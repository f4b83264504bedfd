"""Runs one sharded update in the process that ranks fork from, with no thread or process group.

DTensor infers shapes on fake tensors, which are slow on first use. Forked ranks skip that cost.
"""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.training.model import Stage


def rehearse() -> None:
    # DTensor's caches are keyed by mesh, and no rank has a mesh of this name.
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=("rehearsal",), _init_backend=False, _rank=0)
    with torch.random.fork_rng([]):
        halves = [each.detach().chunk(2)[0] for each in Stage(Recipe(), range(4)).parameters()]
    parameters = [torch.nn.Parameter(DTensor.from_local(h, mesh, [Shard(0)])) for h in halves]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(parameters).step()
