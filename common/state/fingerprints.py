"""Exact summaries of tensors, at about the speed at which memory can be read.

The fingerprints of a tensor's shards add up to that of the tensor, however it is cut.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.regions import Region

# Both are primes, so that they do not line up with the rows of a matrix.
_SUMS, _RUN = 61, 1021
_SMALL = 1 << 15  # bytes
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def digest(data: bytes) -> str:
    """Hash bytes, or a fingerprint's, to a short text."""
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def fingerprint(blocks: Iterable[Array], region: Region) -> Array:
    """Sum a shard's bits, with an odd key for each place. A change in any one element shows.

    The blocks have its values in order. A key for each element is slower than memory, so in a large
    tensor short runs of words share one. Not so for 8-byte items, such as tokens.
    """
    sums, done = np.zeros(_SUMS + 1, np.uint64), 0
    for block in blocks:
        start, run = region.as_run(block, done)
        bits, done = bits_of(run), done + block.size
        if bits.itemsize == 8 or math.prod(region.whole) * block.itemsize <= _SMALL:
            # Two flips of a word's top bit would cancel in a sum, and it is a float64's sign.
            words = bits ^ (bits >> np.uint64(32)) if bits.itemsize == 8 else bits.astype(np.uint64)
            sums[:1] += words.dot(_keys(start * block.itemsize // bits.itemsize, len(words)))
        else:
            first, words = _sums_of_runs(bits.view(np.uint8), start * block.itemsize)
            places = np.arange(first, first + len(words)) % _SUMS
            np.add.at(sums, places, words * _keys(first, len(words)))
        sums[_SUMS:] += np.uint64(block.nbytes)  # so that zeros count too
    return sums


def unordered(array: Array) -> int:
    """Sum which elements there are, whatever their order or grouping."""
    return int(_mixed(bits_of(array).astype(np.uint64)).sum())


def bits_of(array: Array) -> Array:
    """View an array of any type as flat unsigned integers."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{math.gcd(array.itemsize, 8)}")


def _sums_of_runs(raw: Array, start: int) -> tuple[int, Array]:
    """Number the runs from the tensor's start. Zeros fill up the first and the last one here."""
    length = 8 * _RUN
    head = min(-start % length, len(raw))
    tail = len(raw) - (len(raw) - head) % length
    ends = np.zeros((2, length), np.uint8)
    ends[0, start % length :][:head], ends[1, : len(raw) - tail] = raw[:head], raw[tail:]
    parts = (each.view(np.uint64).reshape(-1, _RUN) for each in (ends[0], raw[head:tail], ends[1]))
    return -(-start // length), np.concatenate([each.sum(axis=1) for each in parts])


def _mixed(words: Array) -> Array:
    mixed: Array = words * _MIXER
    mixed ^= mixed >> np.uint64(29)
    return mixed


def _new_keys(first: int, count: int) -> Array:
    return _mixed(_mixed(np.arange(first + 1, first + 1 + count, dtype=np.uint64))) | np.uint64(1)


_KEYS = _new_keys(0, _SMALL)


def _keys(first: int, count: int) -> Array:
    return _KEYS[first : first + count] if first + count <= _SMALL else _new_keys(first, count)
