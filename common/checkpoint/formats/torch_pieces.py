"""Works out where one rank's values of a DTensor or ShardedTensor lie in the whole tensor."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import Piece, StoredTensor
from sameloss.common.checkpoint.formats.unpickling import attributes
from sameloss.common.checkpoint.formats.views import View
from sameloss.common.state.regions import Region

MAX_BOXES = 1 << 12
Runs = list[tuple[int, int]]  # the starts and lengths of the indices that a rank has on one axis


class _UnplacedError(Exception):
    """The file is fine, but its values cannot be placed. It says why."""


def of_dtensor(dtype: str, whole: Shape, local: Any, spec: dict[str, Any]) -> Piece:
    mesh = attributes(spec["mesh"].state)
    try:
        sizes, place = _mesh(mesh)
        runs = _runs(whole, spec, sizes, place)
        if not isinstance(local, View):
            raise _UnplacedError("its local values are no plain tensor")
        if local.shape != tuple(sum(length for _, length in each) for each in runs):
            raise _UnplacedError("its local shape is not the one that its placements give")
    except _UnplacedError as error:
        return Piece(dtype, whole, obstacle=str(error))
    boxes = dict(_boxes(whole, runs, StoredTensor.of(local)))
    return Piece(dtype, whole, boxes, math.prod(sizes), place, _with_stages(mesh))


def of_sharded_tensor(
    dtype: str, whole: Shape, shards: list[tuple[Shape, Any]], group: dict[str, Any]
) -> Piece:
    """`shards` has the offsets and the values of each, and `group` the process group's numbers."""
    boxes = {}
    for offset, local in shards:
        if not isinstance(local, View):
            return Piece(dtype, whole, obstacle="its local values are no plain tensor")
        boxes[Region(whole, offset, local.shape)] = StoredTensor.of(local)
    return Piece(dtype, whole, boxes, int(group["local_world_size"]), (int(group["local_rank"]),))


def _mesh(mesh: dict[str, Any]) -> tuple[Shape, Shape]:
    """The mesh's shape, and this rank's place in it."""
    place = mesh.get("_coordinate_on_dim")
    if place is None or not mesh.keys() & {"_layout", "mesh"}:
        raise _UnplacedError("its mesh does not say where the rank is")
    if "_layout" in mesh:  # newer versions of Torch keep no tensor of the mesh's shape
        layout = attributes(mesh["_layout"].state)
        axes = [attributes(each.state)["shape"] for each in layout.get("axes", ())]
        axes = axes or (layout["shape"] if len(place) > 1 else [layout["shape"]])
        sizes = tuple(map(_count, axes))
    else:
        sizes = tuple(map(int, mesh["mesh"].arguments[2]))
    if not all(0 <= at < size for at, size in zip(place, sizes, strict=True)):
        raise ValueError("a rank lies outside its mesh")
    return sizes, tuple(map(int, place))


def _with_stages(mesh: dict[str, Any]) -> int:
    """A newer mesh knows the one that it is a slice of. Other slices of that may be replicas."""
    root = attributes(mesh["_root_mesh"].state) if mesh.get("_root_mesh") else {}
    names = root.get("_mesh_dim_names") or ()
    return len(root.get("_flatten_rank_map", ())) if {"pp", "pipeline"} & set(names) else 0


def _count(axis: Any) -> int:
    """An axis that was flattened from others has the size of each."""
    return math.prod(map(_count, axis)) if isinstance(axis, tuple) else int(axis)


def _runs(whole: Shape, spec: dict[str, Any], sizes: Shape, place: Shape) -> list[Runs]:
    """Each axis of the mesh in turn cuts what the earlier ones have left."""
    orders = (each.arguments[1] for each in spec.get("shard_order") or ())
    if any(list(each) != sorted(each) for each in orders):
        raise _UnplacedError("the axes of its mesh cut it in an order of their own")
    runs = [[(0, size)] for size in whole]
    for placement, count, index in zip(spec["placements"], sizes, place, strict=True):
        kind = placement.name.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            settings = attributes(placement.state)
            axis, blocks = settings["dim"], settings.get("split_factor", 1)
            if blocks * math.prod(map(len, runs)) > MAX_BOXES:
                raise _UnplacedError(f"a rank has over {MAX_BOXES:,} separate parts of it")
            cut = (_chunk(runs[axis], block, blocks) for block in range(blocks))
            runs[axis] = [run for each in cut for run in _chunk(each, index, count)]
        elif kind != "Replicate":
            raise _UnplacedError(f"it has the placement {kind}, which is no part of a tensor")
    return runs


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """One of `count` chunks, as `torch.chunk` sizes them: the last ones may be short or empty."""
    size = -(-sum(length for _, length in runs) // count)
    found, first = [], index * size
    for start, length in runs:
        low, high = max(first, 0), min(first + size, length)
        if low < high:
            found.append((start + low, high - low))
        first -= length
    return found


def _boxes(
    whole: Shape, runs: Sequence[Runs], local: StoredTensor
) -> Iterator[tuple[Region, StoredTensor]]:
    for corner in product(*map(_with_local_starts, runs)):
        offset, box, inside = (tuple(each[n] for each in corner) for n in range(3))
        values = local if box == local.shape else slicing.sliced(local, inside, box)
        yield Region(whole, offset, box), values


def _with_local_starts(runs: Runs) -> Iterator[tuple[int, int, int]]:
    done = 0
    for start, length in runs:
        yield start, length, done
        done += length
