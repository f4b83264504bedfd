"""Fingerprints of tensors, at about the speed at which memory can be read."""

import ctypes
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sameloss.common.arrays import Array

PIECE = 1 << 21  # the most elements that are copied at once, from a GPU or a strided tensor
_RUN = 1021  # words: a prime, so that runs do not line up with the rows of a matrix
_KEYS = np.frombuffer(hashlib.shake_128(b"sameloss").digest(8 * 4096), np.uint64) | np.uint64(1)
_MIXER = _KEYS[0]
_UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def fingerprint(arrays: Iterable[Array]) -> str:
    """Return the fingerprint of flat arrays of unsigned integers.

    A real hash is several times slower than memory, so words are first summed: with odd weights in
    a small array, and in short runs in a large one. A change in any one word changes its sum.
    """
    state = hashlib.blake2b(digest_size=8)
    for array in arrays:
        raw = array.view(np.uint8)
        # Two flips of a word's top bit cancel in a sum. That bit is a float64's sign, so arrays
        # with 8-byte items are hashed in full.
        if array.itemsize < 8 and len(raw) >= 1024:
            words = raw[: len(raw) // 8 * 8].view(np.uint64)
            whole = len(words) // _RUN * _RUN if len(words) > len(_KEYS) else 0
            if whole:
                state.update(np.add.reduce(words[:whole].reshape(-1, _RUN), axis=1).data)
            state.update(words[whole:].dot(_KEYS[: len(words) - whole]).tobytes())
            raw = raw[8 * len(words) :]
        state.update(raw.data)
    return state.hexdigest()


def unordered(array: Array) -> int:
    """A sum that depends on which elements there are, and not on their order or grouping."""
    mixed = array.astype(np.uint64) * _MIXER
    return int((mixed ^ (mixed >> np.uint64(29))).sum())


def pieces(tensor: Any) -> Iterator[Any]:
    """Yield slices in order. Only the shape decides the cuts, not the strides or the device."""
    size = math.prod(tensor.shape)
    if 0 < size <= PIECE:
        yield tensor
    elif size and (rows := PIECE * tensor.shape[0] // size):
        yield from (tensor[start : start + rows] for start in range(0, tensor.shape[0], rows))
    elif size:
        for row in range(tensor.shape[0]):
            yield from pieces(tensor[row])


def spread(size: int, count: int) -> slice:
    """A slice that takes up to `count` items, from all over a sequence."""
    return slice(None, None, max(1, -(-size // count)))


def memory_of(tensor: Any) -> Array:
    """Return a view of a dense CPU tensor's memory, which is valid while the tensor exists.

    `numpy()` does not work here: Paddle's copies, and Torch's stops FSDP from resizing the storage.
    """
    width = tensor.element_size()
    memory = _bytes(math.prod(tensor.shape) * width).from_address(tensor.data_ptr())
    return np.frombuffer(memory, _UNSIGNED[min(width, 8)])


@functools.lru_cache(256)
def _bytes(count: int) -> Any:
    """Making this type takes longer than reading a small tensor."""
    return ctypes.c_char * count
