import torch
from torch import Tensor, nn
from torch.nn import functional

from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.models.qwen2 import rotary_angles
from sameloss.torch_cases.backend.training.families.decoder import Decoder


class Family(Decoder):
    def norm(self) -> nn.Module:
        return nn.RMSNorm(self.model.hidden, NORM_EPSILON)

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = torch.tensor(rotary_angles(self.model)).to(x.device)[positions][:, None, None]
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x) + torch.cat([-second, first], -1) * angles.sin().to(x)

    def mlp(self, block: nn.Module, x: Tensor) -> Tensor:
        return block.down(functional.silu(block.gate(x)) * block.up(x))
