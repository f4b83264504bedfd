from torch import Tensor, nn

from sameloss.torch_cases.backend.training.families.decoder import Decoder


class Family(Decoder):
    def opening_layers(self) -> dict[str, nn.Module]:
        return {"position": nn.Embedding(self.model.length, self.model.hidden)}

    def opening(self, stage: nn.Module, x: Tensor, positions: Tensor) -> Tensor:
        return x + stage.position(positions)
