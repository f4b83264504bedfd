"""Turns a rank's shard into a part of the neutral tensor, and cuts one out of a stored tensor."""

from collections.abc import Callable
from dataclasses import replace

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.views import Computed, View
from sameloss.common.state.regions import Region
from sameloss.suite.portable.outline import WholeTensor

SLAB = 1 << 24  # bytes


def as_neutral(
    whole: WholeTensor, dtype: str, region: Region, read: Callable[[], Array]
) -> StoredTensor:
    """Return the whole tensor with this one shard. What `read` gives may end in padding."""
    values = Computed(lambda: _without_padding(read(), region))
    shape = whole.shape[::-1] if whole.transposed else whole.shape
    own = StoredTensor(dtype, shape, (StoredShard(region, values),))
    return slicing.transposed(own) if whole.transposed else own


def cut(neutral: StoredTensor, whole: WholeTensor, region: Region) -> Array:
    """Read a rank's shard, in its framework's orientation."""
    own = slicing.transposed(neutral) if whole.transposed else neutral
    for axis, blocks in enumerate(region.whole[:-1]):
        inner = region.whole[axis + 1]
        if (*region.whole[:axis], blocks * inner, *region.whole[axis + 2 :]) == own.shape:
            # A fused tensor's axis is seen as blocks. A reshape would cut it into single rows.
            shape = (*region.whole[:axis], 1, *region.whole[axis + 1 :])
            runs = (slicing.narrowed(own, axis, at * inner, inner) for at in range(blocks))
            own = slicing.concatenated([slicing.reshaped(each, shape) for each in runs], axis)
            break
    return slicing.read_region(own, region)


def in_slabs(tensor: StoredTensor) -> StoredTensor:
    """Cut large shards by rows. Reading a few columns of one takes memory for all its rows."""
    shards: list[StoredShard] = []
    for shard in slicing.boxes(tensor):
        region = shard.region
        if not isinstance(shard.array, View) or shard.array.nbytes <= SLAB:
            shards.append(shard)
            continue
        own = replace(shard, region=Region.all_of(region.box))
        alone = StoredTensor(tensor.dtype, region.box, (own,))
        step = max(1, SLAB * region.box[0] // shard.array.nbytes)
        for top in range(0, region.box[0], step):
            (slab,) = slicing.narrowed(alone, 0, top, min(step, region.box[0] - top)).shards
            offset = (region.offset[0] + top, *region.offset[1:])
            shards.append(replace(slab, region=Region(region.whole, offset, slab.region.box)))
    return replace(tensor, shards=tuple(shards))


def _without_padding(values: Array, region: Region) -> Array:
    if values.size > region.size:
        values = values.reshape(-1)[: region.size]
    return values.reshape(region.shape)
