from torch import nn

from sameloss.torch_cases.backend.experts import Moe
from sameloss.torch_cases.backend.families import qwen2


class Family(qwen2.Family):
    def experts(self) -> nn.Module:
        return Moe(self.model)
