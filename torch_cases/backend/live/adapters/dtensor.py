"""DTensors, which FSDP2 and the tensor parallelism of Torch and Transformers make."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from sameloss.common.arrays import Shape
from sameloss.common.state.regions import Region
from sameloss.suite.live.protocol import UNNAMED, Part, Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from


class _Cut(NamedTuple):
    """What one axis of the mesh does to one dimension of the tensor."""

    dim: int
    rank: int
    ranks: int
    blocks: int  # above 1, the dimension is that many blocks, and each is cut by itself


def is_dtensor(tensor: Any) -> bool:
    return is_from(type(tensor), "torch.distributed", "DTensor")


def place(placing: Placing) -> None:
    stepped = [parameter for state in placing.states for parameter in state.parameters]
    for tensor in {id(each): each for each in (*placing.weights.values(), *stepped)}.values():
        if is_dtensor(tensor):
            known = placing.parts.get(id(tensor), [Part(UNNAMED, None, (), tensor, None)])
            _place(placing, tensor, known)
            if tensor.is_leaf:
                _place_apart(placing, tensor, tensor.grad)
    for state in placing.states:
        for parameter, _, slot in state.slots:
            _place_apart(placing, parameter, slot)


def region_of(tensor: Any) -> Region | None:
    """Return None for a term of a sum, such as a `Partial` gradient, or for an unknown cut."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # this rank is outside the mesh
        return None
    return _region(tuple(tensor.shape), tuple(tensor.placements), tuple(coordinate), mesh.shape)


def _place(placing: Placing, tensor: Any, known: list[Part]) -> None:
    region, shape = region_of(tensor), tuple(tensor.shape)
    placing.parts[id(tensor)] = [replace(part, region=region, shape=shape) for part in known]


def _place_apart(placing: Placing, parameter: Any, other: Any) -> None:
    """Place a gradient or a slot, if it does not lie as its parameter does."""
    if is_dtensor(parameter) and is_dtensor(other):
        lies = [(each.shape, each.placements, each.device_mesh) for each in (parameter, other)]
        if lies[0] != lies[1]:
            _place(placing, other, placing.parts[id(parameter)])


@functools.lru_cache(4096)
def _region(shape: Shape, placements: Any, coordinate: Shape, mesh: Shape) -> Region | None:
    cuts: list[_Cut] = []
    for placement, rank, ranks in reversed(list(zip(placements, coordinate, mesh, strict=True))):
        if ranks == 1 or placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            return None
        cut = _Cut(placement.dim % len(shape), rank, ranks, getattr(placement, "split_factor", 1))
        later = math.prod(each.ranks for each in cuts if each.dim == cut.dim)
        # The axes cut in their order. But FSDP cuts the shards of TP, and says so by this factor.
        cuts = [*cuts, cut._replace(blocks=1)] if 1 < cut.blocks == later else [cut, *cuts]
    fused = [cut for cut in cuts if cut.blocks > 1]
    if not fused:
        return _chunked(Region.all_of(shape), cuts)
    dim, blocks = fused[0].dim, fused[0].blocks
    first, *then = (cut for cut in cuts if cut.dim == dim)
    if fused != [first] or shape[dim] % blocks or (then and dim):
        return None
    region = _chunked(Region.all_of(shape), [cut for cut in cuts if cut.dim != dim])
    region = region.in_blocks(dim, blocks).chunk(dim + 1, first.rank, first.ranks)
    if not then:
        return region
    rows = _chunked(Region.all_of([math.prod(region.box[:2])]), then)
    width = math.prod(region.box[2:])
    return region.run(rows.offset[0] * width, rows.size * width)


def _chunked(region: Region, cuts: list[_Cut]) -> Region:
    for cut in cuts:
        region = region.chunk(cut.dim, cut.rank, cut.ranks)
    return region
