"""Whether two tensors have the same rows in another order, as after a wrong merge of shards."""

import math

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import BLOCK


def of(old: StoredTensor, new: StoredTensor) -> str:
    """Say what is only in another order: "rows", "columns", the "values" of a vector, or ""."""
    if old.dtype != new.dtype or not old.shape or "complex" in old.dtype:
        return ""
    words = ("rows", "columns") if len(old.shape) > 1 else ("values",)
    for word, ours, theirs in zip(words, _hashes(old), _hashes(new), strict=False):
        if np.array_equal(np.sort(ours), np.sort(theirs)):
            return word
    return ""


def _hashes(tensor: StoredTensor) -> tuple[Array, Array]:
    """Hash each row and each column, a block at a time. A stack has all its matrices' rows."""
    width = tensor.shape[-1] if len(tensor.shape) > 1 else 1
    draw = np.random.default_rng(0).bit_generator.random_raw
    across, rows, columns = draw(width) | 1, [], np.zeros(width, np.uint64)
    step = max(1, BLOCK // math.prod(tensor.shape[1:]))
    for start in range(0, tensor.shape[0], step):
        part = slicing.narrowed(tensor, 0, start, min(step, tensor.shape[0] - start)).read()
        bits: Array = np.ascontiguousarray(part).view(f"u{part.itemsize}").astype(np.uint64)
        bits = (bits ^ bits >> 32).reshape(-1, width)  # a product would lose the upper bits
        rows.append(bits @ across)
        columns += (draw(len(bits)) | 1) @ bits
    return np.concatenate(rows), columns
