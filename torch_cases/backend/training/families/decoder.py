"""The layers that every family starts from."""

import importlib

from torch import Tensor, nn
from torch.nn import functional

from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.spec.recipe import Model


class Decoder:
    """The default layers. A subclass `Family` overrides the same parts as its NumPy reference."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def norm(self) -> nn.Module:
        return nn.LayerNorm(self.model.hidden, NORM_EPSILON)

    def opening_layers(self) -> dict[str, nn.Module]:
        return {}

    def opening(self, stage: nn.Module, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def experts(self) -> nn.Module | None:
        return None

    def mlp(self, block: nn.Module, x: Tensor) -> Tensor:
        return block.down(functional.gelu(block.up(x), approximate="tanh"))


def layers_for(model: Model) -> Decoder:
    family: Decoder = importlib.import_module(f"{__package__}.{model.family}").Family(model)
    return family
