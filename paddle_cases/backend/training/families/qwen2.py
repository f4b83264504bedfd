import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.models.qwen2 import rotary_angles
from sameloss.common.spec.recipe import Model
from sameloss.paddle_cases.backend.training.families.decoder import Decoder


class RMSNorm(nn.Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([size])

    def forward(self, x: Tensor) -> Tensor:
        wide = x.astype("float32")
        scale = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + NORM_EPSILON)
        return (wide * scale).astype(self.weight.dtype) * self.weight


class Family(Decoder):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.rotations = [f(rotary_angles(model)).astype(np.float32) for f in (np.cos, np.sin)]

    def norm(self) -> nn.Layer:
        return RMSNorm(self.model.hidden)

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (
            functional.embedding(positions, paddle.to_tensor(table))
            .unsqueeze([1, 2])
            .astype(x.dtype)
            for table in self.rotations
        )
        first, second = x.chunk(2, -1)
        return x * cos + paddle.concat([-second, first], -1) * sin

    def mlp(self, block: nn.Layer, x: Tensor) -> Tensor:
        return block.down(functional.silu(block.gate(x)) * block.up(x))
