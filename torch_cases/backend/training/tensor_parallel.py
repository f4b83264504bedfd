"""Tensor and sequence parallelism: the DTensor plan, and what the model does between its layers."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

from sameloss.common.models.table import INPUTS, Parameter
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.worker.workarounds import unproven

SEQUENCE = 1  # the axis of an activation


class Peers:
    """The tensor-parallel ranks. With no mesh, this rank is alone."""

    def __init__(self, mesh: DeviceMesh | None = None, split_sequence: bool = False) -> None:
        self.mesh, self.split_sequence = mesh, split_sequence
        self.rank: int = mesh.get_local_rank() if mesh else 0
        self.size: int = mesh.size() if mesh else 1
        self._between_layers = Shard(SEQUENCE) if split_sequence else Replicate()

    def parallelize(self, stage: nn.Module, recipe: Recipe) -> None:
        rows = {name: recipe.parameters.get(f"{name}.weight") for name, _ in stage.named_modules()}
        styles = {name: self._style(row) for name, row in rows.items() if row}
        plan = {name: style for name, style in styles.items() if style}
        # The weights are set afterwards, so there is nothing to scatter yet.
        parallelize_module(stage, self.mesh, plan, src_data_rank=None)

    def _style(self, weight: Parameter) -> ParallelStyle | None:
        if weight.is_token_table:
            return RowwiseParallel(input_layouts=Replicate())
        if weight.split_axis == INPUTS:
            return RowwiseParallel(output_layouts=self._between_layers)
        if weight.split_axis is not None:
            return ColwiseParallel(input_layouts=self._between_layers)
        # The sequence is split after the opening layers, and stays so up to the output layer.
        sees_a_part = self.split_sequence and weight.name.startswith(("blocks.", "final_norm."))
        return SequenceParallel() if sees_a_part else None

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's part of a sequence that every peer has."""
        if not self.split_sequence:
            return x
        return self.replicated(x).redistribute(placements=[Shard(SEQUENCE)]).to_local()

    def replicated(self, x: Tensor) -> DTensor:
        if isinstance(x, DTensor):
            return x.redistribute(placements=[Replicate()])
        return DTensor.from_local(x, self.mesh, [Replicate()], run_check=False)

    def dropout(self, x: Tensor, rate: float, split_axis: int | None = None) -> Tensor:
        """Dropout on a tensor that is split along `split_axis`, or else as it is between layers.

        As a DTensor, it gets its mask through DTensor's tracker, which gives each shard its own.
        """
        placement = self._between_layers if split_axis is None else Shard(split_axis)
        if not (self.mesh and rate and placement.is_shard()):
            return functional.dropout(x, rate)
        if x.is_cpu:
            unproven("DTensor's random-state tracker, which does not run on a CPU")
        split = DTensor.from_local(x, self.mesh, [placement], run_check=False)
        return functional.dropout(split, rate).to_local()


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
