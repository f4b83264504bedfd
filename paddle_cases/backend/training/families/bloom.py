from paddle import Tensor, nn

from sameloss.paddle_cases.backend.training.families.decoder import Decoder


class Family(Decoder):
    def opening_layers(self) -> dict[str, nn.Layer]:
        return {"embed_norm": self.norm()}

    def opening(self, layer: nn.Layer, x: Tensor, positions: Tensor) -> Tensor:
        return layer.embed_norm(x)
