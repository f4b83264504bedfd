"""Slices, turns and joins stored tensors. Their values stay where they are until they are read.

A tensor may lack shards, as one rank's does. What is made of it then lacks the same values.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats.contents import StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.views import Computed, View, numpy_type
from sameloss.common.state.regions import Region, flat_boxes

Values = View | Computed


def computed(dtype: str, shape: Shape, read: Callable[[], Array]) -> StoredTensor:
    return StoredTensor(dtype, shape, (StoredShard(Region.all_of(shape), Computed(read)),))


def transposed(tensor: StoredTensor) -> StoredTensor:
    """Reverse the axes, as `.T` does."""
    return StoredTensor(tensor.dtype, tensor.shape[::-1], tuple(map(_turned, boxes(tensor))))


def reshaped(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    if math.prod(shape) != tensor.size:
        raise ValueError(f"a tensor of {list(tensor.shape)} cannot become {list(shape)}")
    return tensor if shape == tensor.shape else _boxed(replace(tensor, shape=shape))


def sliced(tensor: StoredTensor, offset: Shape, box: Shape) -> StoredTensor:
    if any(not 0 <= a <= a + n <= end for a, n, end in zip(offset, box, tensor.shape, strict=True)):
        raise ValueError(f"{list(box)} at {list(offset)} is outside {list(tensor.shape)}")
    shards = []
    for shard in boxes(tensor):
        at, size = shard.region.offset, shard.region.box
        low = tuple(map(max, at, offset))
        extent = _minus(tuple(map(min, _plus(at, size), _plus(offset, box))), low)
        if all(each > 0 for each in extent):
            values = _part(shard.array, size, _minus(low, at), extent)
            shards.append(StoredShard(Region(box, _minus(low, offset), extent), values))
    return StoredTensor(tensor.dtype, box, tuple(shards))


def narrowed(tensor: StoredTensor, axis: int, start: int, length: int) -> StoredTensor:
    zeros = (0,) * len(tensor.shape)
    return sliced(tensor, _with(zeros, axis, start), _with(tensor.shape, axis, length))


def indexed(tensor: StoredTensor, index: int) -> StoredTensor:
    return reshaped(narrowed(tensor, 0, index, 1), tensor.shape[1:])


def concatenated(tensors: Sequence[StoredTensor], axis: int = 0) -> StoredTensor:
    if len({(each.dtype, _with(each.shape, axis, 0)) for each in tensors}) != 1:
        raise ValueError("tensors of other shapes or types cannot be joined")
    shape = _with(tensors[0].shape, axis, sum(each.shape[axis] for each in tensors))
    shards, start = [], 0
    for tensor in tensors:
        for shard in boxes(tensor):
            offset = _with(shard.region.offset, axis, start + shard.region.offset[axis])
            shards.append(StoredShard(Region(shape, offset, shard.region.box), shard.array))
        start += tensor.shape[axis]
    return StoredTensor(tensors[0].dtype, shape, tuple(shards))


def interleaved(pieces: Sequence[StoredTensor], axis: int, blocks: Sequence[int]) -> StoredTensor:
    """Join pieces that each have a part of every block. `blocks` are their shares of the axis."""
    runs, total = [], sum(blocks)
    for start, share in zip(accumulate(blocks, initial=0), blocks, strict=False):
        for piece in pieces:
            first, length = (piece.shape[axis] * each // total for each in (start, share))
            runs.append(narrowed(piece, axis, first, length))
    return concatenated(runs, axis)


def stacked(tensors: Sequence[StoredTensor]) -> StoredTensor:
    return concatenated([reshaped(each, (1, *each.shape)) for each in tensors])


def from_runs(
    dtype: str, shape: Shape, runs: Iterable[tuple[StoredTensor, int, int]]
) -> StoredTensor:
    """Fill a tensor in C order with runs of flat ones, each given with its start and length."""
    whole, shards, done = Region.all_of(shape), [], 0
    for flat, start, length in runs:
        if flat.dtype != dtype or len(flat.shards) != 1 or start + length > flat.size:
            raise ValueError("a flat tensor is too short, or of another type")
        values = _part(flat.shards[0].array, (flat.size,), (start,), (length,))
        shards.append(StoredShard(whole.run(done, length), values))
        done += length
    if done != whole.size:
        raise ValueError(f"{done} values do not fill {list(shape)}")
    return StoredTensor(dtype, shape, tuple(shards))


def read_region(tensor: StoredTensor, region: Region) -> Array:
    """Read one region in its own shape, and no shard that lies outside it."""
    tensor = reshaped(transposed(tensor) if region.transposed else tensor, region.whole)
    box = sliced(tensor, region.offset, region.box)
    if not region.flat:
        return box.read()
    runs = [sliced(box, *each).read().reshape(-1) for each in flat_boxes(region.box, *region.flat)]
    return np.concatenate(runs) if runs else np.empty(0, numpy_type(tensor.dtype))


def boxes(tensor: StoredTensor) -> Iterator[StoredShard]:
    """Yield its shards as plain boxes of the tensor's own shape.

    A shard's region may be flat or transposed, and its `whole` may be another view of the tensor.
    """
    for shard in tensor.shards:
        for each in _without_flat(shard):
            yield from _in_shape(_turned(each) if shard.region.transposed else each, tensor.shape)


def _boxed(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shards=tuple(boxes(tensor)))


def _without_flat(shard: StoredShard) -> Iterator[StoredShard]:
    region, done = shard.region, 0
    if not region.size:
        return
    if not (region.flat and region.box):
        yield StoredShard(Region(region.whole, region.offset, region.box), shard.array)
        return
    for offset, box in flat_boxes(region.box, *region.flat):
        values = _part(shard.array, region.shape, (done,), (math.prod(box),))
        yield StoredShard(Region(region.whole, _plus(region.offset, offset), box), values)
        done += math.prod(box)


def _in_shape(shard: StoredShard, shape: Shape) -> Iterator[StoredShard]:
    """Place a box in another view of its tensor."""
    region = shard.region
    if region.whole == shape:
        yield shard
    elif _long(region.whole) == _long(shape):
        kept = [axis for axis, size in enumerate(region.whole) if size != 1]
        offset = _spread([region.offset[axis] for axis in kept], shape, 0)
        box = _spread([region.box[axis] for axis in kept], shape, 1)
        yield StoredShard(Region(shape, offset, box), shard.array)
    elif (start := region.start) is not None:
        run = replace(Region.all_of(shape), flat=(start, start + region.size))
        yield from _without_flat(StoredShard(run, shard.array))
    else:
        # Merge the first axis that differs into the next, or else the first, until the two agree.
        pairs = enumerate(zip(region.whole[:-1], shape, strict=False))
        axis = next((at for at, (ours, theirs) in pairs if ours != theirs), 0)
        for each in _merged(shard, axis):
            yield from _in_shape(each, shape)


def _merged(shard: StoredShard, axis: int) -> Iterator[StoredShard]:
    """See two neighbouring axes as one."""

    def with_one(sizes: Shape, size: int) -> Shape:
        return (*sizes[:axis], size, *sizes[axis + 2 :])

    whole, offset, box = shard.region.whole, shard.region.offset, shard.region.box
    inner, zeros = whole[axis + 1], (0,) * len(box)
    step = box[axis] if box[axis + 1] == inner else 1
    for index in range(0, box[axis], step):
        region = Region(
            with_one(whole, whole[axis] * inner),
            with_one(offset, (offset[axis] + index) * inner + offset[axis + 1]),
            with_one(box, step * box[axis + 1]),
        )
        values = _part(shard.array, box, _with(zeros, axis, index), _with(box, axis, step))
        yield StoredShard(region, values)


def _turned(shard: StoredShard) -> StoredShard:
    region, values = shard.region, _shaped(shard.array, shard.region.box)
    turned = Region(region.whole[::-1], region.offset[::-1], region.box[::-1])
    if isinstance(values, Computed):
        return StoredShard(turned, Computed(lambda: values.read().T))
    return StoredShard(turned, replace(values, shape=turned.box, strides=values.steps[::-1]))


def _part(given: Values, shape: Shape, offset: Shape, box: Shape) -> Values:
    if box == shape:
        return given
    values = _shaped(given, shape)
    if isinstance(values, Computed):
        edges = tuple(slice(at, at + size) for at, size in zip(offset, box, strict=True))
        return Computed(lambda: values.read()[edges])
    first = values.first + sum(at * step for at, step in zip(offset, values.steps, strict=True))
    return replace(values, shape=box, strides=values.steps, first=first)


def _shaped(values: Values, shape: Shape) -> Values:
    if isinstance(values, View) and values.is_contiguous:
        return replace(values, shape=shape, strides=None)
    if isinstance(values, View) and _long(values.shape) == _long(shape):
        steps = [step for size, step in zip(values.shape, values.steps, strict=True) if size != 1]
        return replace(values, shape=shape, strides=_spread(steps, shape, 0))
    return Computed(lambda: values.read().reshape(shape))


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _spread(values: Sequence[int], shape: Shape, filler: int) -> Shape:
    """Give the values to the axes that are longer than 1, and `filler` to the others."""
    left = iter(values)
    return tuple(filler if size == 1 else next(left) for size in shape)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _plus(one: Shape, other: Shape) -> Shape:
    return tuple(a + b for a, b in zip(one, other, strict=True))


def _minus(one: Shape, other: Shape) -> Shape:
    return tuple(a - b for a, b in zip(one, other, strict=True))
