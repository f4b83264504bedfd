"""Exact summaries of tensors, computed where they are, at about the speed of their memory.

A fingerprint is a sum of 64-bit words, modulo 2**64. The flattened tensor's words stand in rows,
and each is multiplied by an odd key for its row and by one for its column. So a change in any one
element shows, zeros give 0, and the fingerprints of a tensor's shards add up to its own.

In a small tensor each element is a word, and all are in one row. An item of 8 bytes is two words.
Elsewhere a word is 8 bytes of memory, since to widen each element is slower than memory. That has
one blind spot: an even number of changes to the top bit of a word, such as the sign of every second
float32, if nothing else changes.

On a device, no function here needs more than MOST_ADDED bytes, whatever the tensors' size.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.cuts import Cut, cuts, flat_range, in_rows
from sameloss.common.state.integers import HOST, Integers, constant, joined
from sameloss.common.state.regions import Region

MODULUS = 1 << 64
MOST_ADDED = 160 << 20  # four copies of a cut, and the cached keys of 1024 cuts
_SMALL = 1 << 15  # bytes
_COLUMNS, _ROWS = 1024, 4096  # the words of a cut: 32 MiB
_MOST_JOINED = 256  # cuts whose rows' sums wait for their keys together
_HASHED_AT_ONCE = 1 << 21  # elements
_MIXERS = (0x9E3779B97F4A7C15 - MODULUS, 0x2545F4914F6CDD1D)


class Unordered(NamedTuple):
    """A sum of hashes, modulo 2**64, and how many they are. Both add up over shards."""

    total: int
    count: int  # type: ignore[assignment]


class _Plan(NamedTuple):
    """How the shards of one region and type become rows of words."""

    cuts: list[Cut]
    row: int  # in integers of the shard's own width
    columns: int  # in words
    is_small: bool


def digest(data: bytes) -> str:
    """Hash bytes to a short text."""
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def fingerprints(on: Integers, shards: Sequence[tuple[Any, Region]]) -> list[int]:
    """Fingerprint shards that are on one device. Those of one region and type share the work."""
    alike = defaultdict(list)
    for index, (tensor, region) in enumerate(shards):
        if region.size:
            values = on.of(tensor)
            alike[region, on.width(values), math.prod(values.shape)].append((index, values))
    owners: list[int] = []
    sums = []
    for (region, width, size), members in alike.items():
        plan = _plan(region, width, size // region.size)
        for at in range(0, len(members), _MOST_JOINED):
            indices, group = zip(*members[at : at + _MOST_JOINED], strict=True)
            for cut in plan.cuts:
                owners += indices
                sums.append(_keyed_sums(on, group, plan, cut))
    totals = [0] * len(shards)
    for index, each in zip(owners, _fetched(on, sums), strict=True):
        totals[index] = (totals[index] + each) % MODULUS
    return totals


def fingerprint(blocks: Iterable[Array], region: Region) -> int:
    """Fingerprint a shard whose values come in blocks, in order, as from a file."""
    total, done, size = 0, 0, math.prod(region.whole)
    for block in blocks:
        start, run = region.as_run(block, done)
        total += fingerprints(HOST, [(run, Region((size,), (start,), run.shape))])[0]
        done += block.size
    return total % MODULUS


def unordered(on: Integers, shards: Sequence[Any]) -> list[Unordered]:
    """Hash each element by itself, whatever its place. Zeros do not count, as padding has them."""
    sums = []
    for values in map(on.of, shards):
        size, zero = math.prod(values.shape), constant(on, _number, 0)
        total = count = zero
        for at in range(0, size, _HASHED_AT_ONCE):
            words = on.widen(flat_range(on, values, at, min(size, at + _HASHED_AT_ONCE)))
            total = total + _mixed(on, words).sum(0)
            count = count + on.widen(words != zero).sum(0)
        sums += [total, count]
    found = _fetched(on, sums)
    return [Unordered(a % MODULUS, b) for a, b in zip(found[::2], found[1::2], strict=True)]


def by_sample(on: Integers, batch: Any) -> Unordered:
    """Hash each row of a batch by itself. Signed integers of any width give the same hash."""
    values = on.of(batch)
    rows, length = values.shape[0], math.prod(values.shape[1:])
    total = constant(on, _number, 0)
    step = max(1, _HASHED_AT_ONCE // max(1, length))
    for top in range(0, rows if length else 0, step):
        hashes = constant(on, _number, 0)
        for block in _blocks_of_columns(on, values, top, min(step, rows - top), length):
            keys = constant(on, _keys, 0, _SMALL)[: block.shape[1]]
            hashes = _mixed(on, hashes + on.dot(_mixed(on, on.widen(block)), keys))
        total = total + hashes.sum(0)
    return Unordered(_fetched(on, [total])[0] % MODULUS, rows)


@functools.lru_cache(4096)
def _plan(region: Region, width: int, parts: int) -> _Plan:
    """Each element is `parts` integers of that width."""
    if parts > 1:
        flat = region.flat and (region.flat[0] * parts, region.flat[1] * parts)
        region = Region((*region.whole, parts), (*region.offset, 0), (*region.box, parts), flat)
    size = math.prod(region.whole)
    if is_small := size * width <= _SMALL:
        row, columns = size, 2 * size if width == 8 else size
    else:
        row, columns = _COLUMNS // 2 if width == 8 else _COLUMNS * 8 // width, _COLUMNS
    return _Plan(cuts(region, row, _ROWS), row, columns, is_small)


def _keyed_sums(on: Integers, group: Sequence[Any], plan: _Plan, cut: Cut) -> Any:
    """Sum the same cut of several shards. A large cut takes two kernels, and small ones share."""
    keys = constant(on, _keys, 0, _SMALL)[: plan.columns]
    is_short = (cut.stop - cut.start) * on.width(group[0]) < on.joins_below
    step = max(1, _ROWS * _COLUMNS // (cut.rows * plan.columns)) if is_short else 1
    together = (group[at : at + step] for at in range(0, len(group), step))
    sums = joined(on, [on.dot(_words(on, each, plan, cut), keys) for each in together])
    if plan.is_small:
        return sums
    keys = constant(on, _keys, _SMALL + cut.first_row, cut.rows)
    return on.dot(sums.reshape((len(group), cut.rows)), keys)


def _words(on: Integers, group: Sequence[Any], plan: _Plan, cut: Cut) -> Any:
    values = joined(on, [flat_range(on, each, cut.start, cut.stop) for each in group])
    values = in_rows(on, values, len(group), cut, plan.row)
    if on.width(values) == 8:  # or two changes of a float64's sign would cancel
        return on.widen(on.view(values, 4))
    return on.widen(values) if plan.is_small else on.view(values, 8)


def _blocks_of_columns(
    on: Integers, values: Any, top: int, rows: int, length: int
) -> Iterator[Any]:
    start = top * length
    edges = [(left, min(length, left + _SMALL)) for left in range(0, length, _SMALL)]
    if rows == 1:  # which may be too long to copy
        return (flat_range(on, values, start + a, start + b).reshape((1, -1)) for a, b in edges)
    matrix = flat_range(on, values, start, start + rows * length).reshape((rows, length))
    return (matrix[:, a:b] for a, b in edges)


def _fetched(on: Integers, vectors: Sequence[Any]) -> list[int]:
    return list(on.fetch(joined(on, vectors)).tolist()) if vectors else []


def _mixed(on: Integers, words: Any) -> Any:
    """Hash each word, and 0 to 0. The factors are tensors: Paddle would round a plain number."""
    for mixer in _MIXERS:
        words = words * constant(on, _number, mixer)
        words = words ^ (words >> constant(on, _number, 32))
    return words


def _number(value: int) -> Array:
    return np.array([value], np.int64)


def _keys(first: int, count: int) -> Array:
    keys: Array = _mixed(HOST, np.arange(first + 1, first + 1 + count, dtype=np.int64))
    return keys | 1
