"""Watches which mesh axes really split each kind of tensor.

Paddle replicates whatever it cannot split, and such a run gives the right numbers too.
"""

from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn

from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend.live import optimizers
from sameloss.paddle_cases.backend.training import model
from sameloss.paddle_cases.backend.training.auto_parallel import AS_ASKED


class Splits:
    """Keeps `facts`, in which `layout` names the first split that was not the one asked for."""

    def __init__(self, layers: nn.Sequential, layout: Layout) -> None:
        self.facts, self._layout = {"layout": AS_ASKED}, layout
        blocks = [each for each in layers.sublayers() if isinstance(each, model.Block)]
        self._matrices = [each for block in blocks for each in block.parameters() if each.ndim == 2]
        self._weights = [layers[0].weight, *self._matrices]  # with the token table
        for block in blocks:
            block.qkv.register_forward_post_hook(
                lambda _, __, output: self._observe("activations", [output], layout.dp > 1)
            )
        self.observe_weights()

    def observe_weights(self) -> None:
        self._observe("weights", self._weights, self._layout.sharding == "stage3")

    def observe_moments(self, inner: Any) -> None:
        states = (optimizers.slots(inner, weight).accumulators for weight in self._weights)
        moments = [tensor for each in states for name, tensor in each.items() if "moment" in name]
        self._observe("moments", moments, bool(self._layout.sharding))

    def observe_gradients(self) -> None:
        """Note their splits, except the token table's: see `stage2_shards_a_tied_gradient`."""
        gradients = [matrix.grad for matrix in self._matrices]
        self._observe("gradients", gradients, self._layout.sharding in ("stage2", "stage3"))

    def _observe(self, kind: str, tensors: Iterable[Tensor], over_dp: bool) -> None:
        asked = [axis for axis, on in (("dp", over_dp), ("mp", self._layout.tp > 1)) if on]
        for axes in map(_splitting_axes, tensors):
            split = f"over {' and '.join(axes) or 'no axis'}"
            self.facts[f"split of the {kind}"] = split
            if axes != asked and self.facts["layout"] == AS_ASKED:
                self.facts["layout"] = f"one that splits {kind} {split}"


def _splitting_axes(tensor: Tensor) -> list[str]:
    if not tensor.is_dist():
        return []
    mesh = tensor.process_mesh
    axes = zip(mesh.dim_names, mesh.shape, tensor.placements, strict=True)
    return [name for name, size, placement in axes if size > 1 and placement.is_shard()]
