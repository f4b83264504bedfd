"""Finds a tensor's blocks in other tensors, by the values alone.

A single value may occur many times, above all in 16 bits, but a run of four hardly does. So the
start of each row and column is looked up among all such runs, and each hit is then followed for as
long as the values are equal. Only two tensors are in memory at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.blocks import Block, as_matrix

RUN = 4
ROUNDS = 16  # each places one more range of the columns
AT_ONCE, FILTER_BITS = 1 << 18, 22
_FACTORS = np.random.RandomState(0).randint(2**64, size=RUN, dtype=np.uint64) | np.uint64(1)

Tensors = Mapping[str, Callable[[], Array]]  # each reads its values as float32
Search = tuple[str, bool]  # a tensor, and whether it is transposed
Hits = dict[int, list[tuple[str, int]]]  # for each row, the sources and the places in them


def locate(tensors: Tensors, sources: Tensors) -> dict[str, list[Block]]:
    """Return the blocks of each tensor of which half or more is found. The rest may be padding."""
    columns = {(name, turned): 0 for name in tensors for turned in (False, True)}
    found: dict[Search, list[Block]] = defaultdict(list)
    sizes, used = dict[str, int](), Counter[str]()
    for _ in range(ROUNDS):
        keys = {s: _keys(_matrix(tensors, s)[:, at : at + RUN]) for s, at in columns.items()}
        following = {}
        for search, hits in _look_up(keys, sources).items():
            matrix, column = _matrix(tensors, search), columns[search]
            blocks = list(_follow(search, matrix, column, hits, sources, used))
            found[search] += blocks
            sizes[search[0]] = matrix.size
            if blocks and (column := column + min(b.width for b in blocks)) < matrix.shape[1]:
                following[search] = column
        if not (columns := following):
            break
    best = {name: max(found[name, False], found[name, True], key=_size) for name in sizes}
    return {name: blocks for name, blocks in best.items() if 2 * _size(blocks) >= sizes[name]}


def _matrix(tensors: Tensors, search: Search) -> Array:
    matrix = as_matrix(tensors[search[0]]())
    return matrix.T if search[1] else matrix


def _keys(runs: Array) -> Array:
    """Hash each row. A run of equal values says nothing of its place, and gets 0."""
    if runs.shape[1] < RUN:
        return np.zeros(0, np.uint64)
    return np.where((runs == runs[:, :1]).all(1), np.uint64(0), _hashed(runs))


def _hashed(runs: Array) -> Array:
    keys = np.zeros(len(runs), np.uint64)
    for index, factor in enumerate(_FACTORS):
        keys += runs[:, index].view(np.uint32) * np.array([factor])
    return keys


def _look_up(keys: Mapping[Search, Array], sources: Tensors) -> dict[Search, Hits]:
    wanted = np.unique(np.concatenate([np.zeros(1, np.uint64), *keys.values()]))[1:]
    shift, may_be_wanted = np.uint64(64 - FILTER_BITS), np.zeros(1 << FILTER_BITS, bool)
    may_be_wanted[wanted >> shift] = True
    places: dict[int, dict[str, int]] = defaultdict(dict)
    for source, read in sources.items() if wanted.size else ():
        flat = read().reshape(-1)
        for start in range(0, flat.size - RUN + 1, AT_ONCE):
            piece = flat[start : start + AT_ONCE + RUN - 1]
            marks = _hashed(np.lib.stride_tricks.sliding_window_view(piece, RUN))
            likely = np.flatnonzero(may_be_wanted[marks >> shift])
            nearest = np.searchsorted(wanted, marks[likely]).clip(max=wanted.size - 1)
            for at in likely[wanted[nearest] == marks[likely]].tolist():
                places[int(marks[at])].setdefault(source, start + at)
    hits = {
        search: {row: list(places[k].items()) for row, k in enumerate(own.tolist()) if k in places}
        for search, own in keys.items()
    }
    return {search: each for search, each in hits.items() if each}


def _follow(
    search: Search, matrix: Array, column: int, hits: Hits, sources: Tensors, used: Counter[str]
) -> Iterator[Block]:
    """Grow each hit to a block. Layers may start as copies of each other: of equal sources, that
    with the tensor's own name is taken, or else the first of those that are least used."""
    done, loaded, source = 0, "", matrix
    taken: set[str] = set()
    for row, places in hits.items():
        if row < done:
            continue
        name, place = min(places, key=lambda each: (each[0] != search[0], used[each[0]]))
        if name != loaded:
            loaded, source = name, as_matrix(sources[name]())
        source_row, left = divmod(place, source.shape[1])
        width = min(matrix.shape[1] - column, source.shape[1] - left)
        unequal = matrix[row, column : column + width] != source[source_row, left : left + width]
        if (width := int(unequal.argmax()) if unequal.any() else width) < RUN:
            continue
        ours, theirs = matrix[:, column : column + width], source[:, left : left + width]
        above = _equal_rows(ours[done:row][::-1], theirs[:source_row][::-1])
        height = above + _equal_rows(ours[row:], theirs[source_row:])
        yield Block(name, row - above, column, source_row - above, left, height, width, search[1])
        done = row - above + height
        taken.add(name)
    used.update(taken)


def _equal_rows(ours: Array, theirs: Array) -> int:
    count = 0
    for own, other in zip(ours, theirs, strict=False):
        if not np.array_equal(own, other):
            break
        count += 1
    return count


def _size(blocks: list[Block]) -> int:
    return sum(block.height * block.width for block in blocks)
