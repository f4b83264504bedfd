"""A moving average of the weights, sharded as they are.

`AveragedModel` copies the whole module, which FSDP2 forbids, so only its update is used.
"""

from torch import Tensor, nn
from torch.optim import swa_utils

from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.live.tensors import local
from sameloss.torch_cases.backend.training.model import parameters_of


class Average:
    def __init__(self, stages: list[nn.Module], recipe: Recipe) -> None:
        self.decay, self.weights = recipe.average, dict[str, Tensor]()
        for stage in stages if recipe.average else ():
            self.weights |= parameters_of(stage)
        self.tensors: dict[str, Tensor] = {n: w.detach().clone() for n, w in self.weights.items()}

    def update(self) -> None:
        if self.decay:
            pair = ([*map(local, each.values())] for each in (self.tensors, self.weights))
            swa_utils.get_ema_multi_avg_fn(self.decay)(*pair, None)
