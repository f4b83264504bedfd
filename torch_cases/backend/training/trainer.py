"""The PyTorch trainer that the loop drives: training, with its checkpoints."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.torch_cases.backend.training import checkpoint
from sameloss.torch_cases.backend.training.model import Stage
from sameloss.torch_cases.backend.training.steps import Training

# `shape_inference` knows what a private function reads. Read a new release's before raising this.
SHARES_SHAPES_BEFORE = "2.15.dev0"


class Trainer(Training):
    save = checkpoint.save
    load = checkpoint.load


def build(context: RankContext, recipe: Recipe, random_seed: int) -> Trainer:
    return Trainer(context, recipe, random_seed)


def rehearse() -> None:
    """Run one sharded update before ranks are forked, with no thread or process group.

    DTensor infers shapes on fake tensors, which are slow on first use. Forked ranks skip that, and
    share the shapes that they infer.
    """
    if torch.__version__ < SHARES_SHAPES_BEFORE:
        from sameloss.torch_cases.backend.training import shape_inference

        shape_inference.share_with_forks()
    # DTensor's caches are keyed by mesh, and no rank has a mesh of this name.
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=("rehearsal",), _init_backend=False, _rank=0)
    with torch.random.fork_rng([]):
        halves = [each.detach().chunk(2)[0] for each in Stage(Recipe(), range(4)).parameters()]
    parameters = [torch.nn.Parameter(DTensor.from_local(h, mesh, [Shard(0)])) for h in halves]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(parameters).step()
