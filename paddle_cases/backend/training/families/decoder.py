"""The layers that every family starts from."""

import importlib

from paddle import Tensor, nn
from paddle.nn import functional

from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.spec.recipe import Model
from sameloss.paddle_cases.backend.training.sequence import Split


class Decoder:
    """The default layers. A subclass `Family` overrides the same parts as its NumPy reference."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def norm(self) -> nn.Layer:
        return nn.LayerNorm(self.model.hidden, NORM_EPSILON)

    def opening_layers(self) -> dict[str, nn.Layer]:
        return {}

    def expert_layers(self, split: Split) -> dict[str, nn.Layer]:
        return {}

    def opening(self, layer: nn.Layer, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def mlp(self, block: nn.Layer, x: Tensor) -> Tensor:
        return block.down(functional.gelu(block.up(x), approximate=True))


def layers_for(model: Model) -> Decoder:
    family: Decoder = importlib.import_module(f"{__package__}.{model.family}").Family(model)
    return family
