from torch import Tensor, nn

from sameloss.torch_cases.backend.training.families.decoder import Decoder


class Family(Decoder):
    def opening_layers(self) -> dict[str, nn.Module]:
        return {"embed_norm": self.norm()}

    def opening(self, stage: nn.Module, x: Tensor, positions: Tensor) -> Tensor:
        return stage.embed_norm(x)
