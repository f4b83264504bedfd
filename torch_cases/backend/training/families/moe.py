from torch import nn

from sameloss.torch_cases.backend.training.experts import Moe
from sameloss.torch_cases.backend.training.families import qwen2


class Family(qwen2.Family):
    def experts(self) -> nn.Module:
        return Moe(self.model)
