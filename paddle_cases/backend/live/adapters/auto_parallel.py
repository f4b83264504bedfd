"""Auto-parallel's distributed tensors. Slots and gradients have placements of their own."""

from dataclasses import replace
from typing import Any

import numpy as np
import paddle.distributed as dist

from sameloss.common.state.regions import Region
from sameloss.paddle_cases.backend.live import tensors
from sameloss.suite.live.protocol import Part, Placing


def place(placing: Placing) -> None:
    owners = {key: parts[0] for key, parts in placing.parts.items() if parts}
    for key, part in owners.items():
        if part.owner.is_dist():
            placing.parts[key] = _placed(part, part.owner)
            main = getattr(part.owner, "main_grad", None)
            gradient = part.owner.grad if main is None and part.owner.is_leaf else main
            if gradient is not None and gradient.is_dist():  # each read gives a new object
                placing.gradients[key], placing.parts[id(gradient)] = (
                    gradient,
                    _placed(part, gradient),
                )
    for state in placing.states:
        for parameter, _, value in state.slots:
            if id(parameter) in owners and tensors.is_tensor(value) and value.is_dist():
                placing.parts[id(value)] = _placed(owners[id(parameter)], value)


def region_of(tensor: Any, transposed: bool = False) -> Region:
    """What the placements give to this rank, which must be in the tensor's mesh."""
    mesh, region = tensor.process_mesh, Region.all_of(tensor.shape, transposed)
    indices = np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)
    for placement, index, size in zip(tensor.placements, indices, mesh.shape, strict=True):
        if placement.is_shard():
            region = region.chunk(placement.get_dim(), int(index), size)
    return region


def _placed(part: Part, tensor: Any) -> list[Part]:
    if dist.get_rank() not in tensor.process_mesh.process_ids or not tensor._is_initialized():
        return []  # another stage has it
    region = region_of(tensor)
    axes = zip(tensor.placements, tensor.process_mesh.shape, strict=True)
    is_plain = all(size == 1 or _is_plain(placement) for placement, size in axes)
    is_known = is_plain and tuple(tensor._local_shape) == region.box
    return [replace(part, region=region if is_known else None)]


def _is_plain(placement: Any) -> bool:
    """Whether it is no term of a sum, and keeps its shards and the mesh's axes in order."""
    if placement.is_partial():
        return False
    if not hasattr(placement, "get_split_factor"):
        return True
    return bool(placement.get_split_factor() == 1 and not placement.get_co_shard_order())
