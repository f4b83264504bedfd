"""One update of sharded parameters in the warm process, with no thread and no process group.

DTensor works out shapes on fake tensors, whose first use is slow. Forked ranks inherit that work.
"""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.model import Stage


def rehearse() -> None:
    # DTensor's own caches go by mesh, and no rank has a mesh of this name.
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=("rehearsal",), _init_backend=False, _rank=0)
    with torch.random.fork_rng([]):
        halves = [each.detach().chunk(2)[0] for each in Stage(Recipe(), range(4)).parameters()]
    parameters = [torch.nn.Parameter(DTensor.from_local(h, mesh, [Shard(0)])) for h in halves]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(parameters).step()
