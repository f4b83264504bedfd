"""Putting a batch on the device, and splitting its sequences under context parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor.experimental import _attention, context_parallel

from sameloss.common.arrays import Array
from sameloss.common.data import Batch
from sameloss.torch_cases.backend.training import workarounds
from sameloss.torch_cases.backend.training.parallel import Parallel


@dataclass
class Inputs:
    """This rank's `columns` of a batch."""

    tokens: Tensor
    labels: Tensor
    extras: dict[str, Tensor]
    columns: slice | Array
    is_first: bool
    is_last: bool

    def arguments(
        self, index: int = 0, count: int = 1
    ) -> tuple[list[Tensor], Tensor | None, dict[str, Tensor]]:
        """The stage's inputs, its labels and its keyword arguments, for one of `count` parts."""
        return (
            [self.tokens.chunk(count)[index]] if self.is_first else [],
            self.labels.chunk(count)[index] if self.is_last else None,
            {name: values.chunk(count)[index] for name, values in self.extras.items()},
        )


class Feed:
    def __init__(self, parallel: Parallel) -> None:
        self.device, self.mesh = parallel.device, parallel.meshes.context
        self.ends = parallel.models[0].is_first, parallel.models[-1].is_last
        if self.mesh:
            workarounds.teach_ring_attention_the_cpu_kernel(self.mesh)
            workarounds.hide_padding_from_ring_attention()

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[Inputs]:
        """Yield this rank's inputs. Under CP, forward and backward must both run inside."""
        arrays = {"positions": batch.positions, "mask": batch.mask}
        tokens, labels = self._put(batch.tokens), self._put(batch.labels)
        extras = {name: self._put(values) for name, values in arrays.items() if values is not None}
        if not self.mesh:
            yield Inputs(tokens, labels, extras, slice(None), *self.ends)
            return
        rows, length = tokens.shape
        positions = extras["positions"] = torch.arange(length, device=self.device).repeat(rows, 1)
        split = [tokens, labels, positions]  # in place
        with context_parallel(
            self.mesh, buffers=split, buffer_seq_dims=[1] * 3, no_restore_buffers=set(split)
        ):
            yield Inputs(tokens, labels, extras, positions[0].numpy(force=True), *self.ends)

    def whole_sequences(self, x: Tensor) -> Tensor:
        return _attention.context_parallel_unshard(self.mesh, [x], [1])[0] if self.mesh else x

    def mean(self, losses: list[Tensor]) -> float:
        """The replica's loss, from those of this rank's micro-batches."""
        own: float = sum(loss.item() for loss in losses) / len(losses)
        if not self.mesh:
            return own
        parts = [0.0] * self.mesh.size()
        dist.all_gather_object(parts, own, self.mesh.get_group())
        return sum(parts) / len(parts)

    def _put(self, values: Array) -> Tensor:
        return torch.tensor(values, device=self.device)
