"""Puts a pipeline's stages together, under the names that the model has in a single stage."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.adapters.fleet.pieces import (
    WEIGHT,
    Job,
    Parameter,
    are_same,
    is_scalar,
    is_zero,
)
from sameloss.common.checkpoint.adapters.fleet.ranks import Grid
from sameloss.common.checkpoint.adapters.replicas import is_varied
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.state.slots import MASTER
from sameloss.common.wording import abridged

SHARED = "shared_layers."
_TABLE = re.compile("embed|head")
_CHUNK = re.compile(r"(\d{1,6})\.([^.]+)\.(.+)")


def without_chunks(job: Job, grid: Grid) -> None:
    """A virtual stage has the number of its first layer, and numbers its layers from 0 again."""
    starts: dict[int, set[int]] = defaultdict(set)
    for place, rank in grid.items():
        starts[place.pp] |= {int(m[1]) for m in map(_CHUNK.fullmatch, rank.weights) if m}
    found = [starts[pp] for pp in sorted(starts) if starts[pp]]
    are_distinct = len(set().union(*found)) == sum(map(len, found))
    if not (are_distinct and any(max(one) > min(later) for one, later in pairwise(found))):
        return  # only virtual stages take turns
    for rank in grid.values():
        weights, own_names, rank.weights, rank.own_names = rank.weights, rank.own_names, {}, {}
        shared = {own: name for name, own in own_names.items() if SHARED in name and own}
        for name, piece in weights.items():
            own, chunk = own_names[name], _CHUNK.fullmatch(name)
            if chunk and own in shared and are_same(piece.tensor, weights[shared[own]].tensor):
                job.dropped.append(piece)  # a chunk lists a shared layer once more
                continue
            new = name.removeprefix("local_") if name.startswith(f"local_{SHARED}") else name
            if chunk and chunk[2].isdecimal():
                new = f"{int(chunk[1]) + int(chunk[2])}.{chunk[3]}"
            rank.weights[new], rank.own_names[new] = piece, own


def merged(job: Job, stages: list[list[Parameter]]) -> list[Parameter]:
    first: dict[str, Parameter] = {}
    found, idle = [], []
    has_state = any(len(each.slots) > 1 for stage in stages for each in stage)
    for stage in stages:
        repeats = [(each, first.get(each.names[0])) for each in stage]
        equal = {id(each) for each, other in repeats if other and _have_one_weight(each, other)}
        # Fleet ties only the weights that a shared layer names. Each stage builds the others too.
        tied = {_shared_layer(each) for each in stage if id(each) in equal and _is_varied(each)}
        for each, other in repeats:
            layer = _shared_layer(each)
            if not other:
                found.append(each)
            elif id(each) in equal or (layer and layer not in tied and not _is_idle(each, other)):
                _tie(job, other, each)
            elif layer and not has_state:
                idle.append(each.names[0])
            elif layer and _is_idle(each, other):
                job.dropped += each.slots.values()
            else:
                job.leave(each.names[0], "several stages have different tensors of that name")
        first |= {name: each for each, other in repeats if not other for name in each.names}
    if idle:
        job.notes.append(
            f"In {job.folder}, the stages have not tied {abridged(idle)} of a shared layer. The "
            "first stage's is taken, and the others stay under their files' names."
        )
    return list(_with_tied_heads(job, found))


def _shared_layer(parameter: Parameter) -> str | None:
    name = parameter.names[0]
    return name.split(".")[1] if name.startswith(SHARED) else None


def _values(parameter: Parameter) -> StoredTensor | None:
    piece = parameter.slots.get(WEIGHT) or parameter.slots.get(MASTER)
    return piece.tensor if piece else None


def _have_one_weight(one: Parameter, other: Parameter) -> bool:
    a, b = _values(one), _values(other)
    return are_same(a, b) if a and b else a is b


def _is_varied(parameter: Parameter) -> bool:
    return bool((values := _values(parameter)) and is_varied(values))


def _is_idle(copy: Parameter, first: Parameter) -> bool:
    """Whether only the first stage has had a gradient for it."""
    return _is_trained(first) and not _is_trained(copy)


def _is_trained(parameter: Parameter) -> bool:
    moments = (s for s in parameter.slots if s not in (WEIGHT, MASTER) and not is_scalar(s))
    return not all(is_zero(parameter.slots[slot].tensor) for slot in moments)


def _tie(job: Job, first: Parameter, copy: Parameter) -> None:
    for slot, piece in copy.slots.items():
        copies = [first.slots[slot], piece] if slot in first.slots else [piece]
        first.slots[slot] = job.one_of(first.label(slot), copies)
    first.names += [name for name in copy.names if name not in first.names]


def _with_tied_heads(job: Job, parameters: list[Parameter]) -> Iterator[Parameter]:
    """A head that is tied to the token table may have a name of its own, such as `lm_head`."""
    tables: dict[Shape, Parameter] = {}
    for each in parameters:
        is_table = _TABLE.search(f"{each.own} {each.names[0]}") and _is_varied(each)
        table = tables.setdefault(each.shape, each) if is_table else each
        is_alike = table is not each and each.slots.keys() == table.slots.keys()
        if is_alike and _have_one_weight(table, each):
            _tie(job, table, each)
        else:
            yield each
