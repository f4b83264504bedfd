from paddle import Tensor, nn

from sameloss.paddle_cases.backend.training.families import qwen2
from sameloss.paddle_cases.backend.training.router import Mixture
from sameloss.paddle_cases.backend.training.sequence import Split


class Family(qwen2.Family):
    def expert_layers(self, split: Split) -> dict[str, nn.Layer]:
        return {"moe": Mixture(self.model, split)}

    def mlp(self, block: nn.Layer, x: Tensor) -> Tensor:
        return super().mlp(block, x) + block.moe(x)
