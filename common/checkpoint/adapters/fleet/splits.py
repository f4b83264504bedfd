"""Decides how each tensor lies on the TP ranks. Where nothing says it, the mapping must.

Fleet saves no axis, and names a `ColumnParallelLinear`'s weight as it names any `Linear`'s.
"""

import re
from collections.abc import Sequence

from sameloss.common.checkpoint.adapters.fleet import families
from sameloss.common.checkpoint.adapters.fleet.pieces import (
    WEIGHT,
    Job,
    Parameter,
    are_same,
    is_scalar,
)
from sameloss.common.checkpoint.adapters.replicas import is_varied
from sameloss.common.checkpoint.mapping.storage import WHOLE, Split

Way = Split | str | None  # the text is WHOLE
Pieces = Sequence[Parameter]  # of one parameter, by TP rank

_SEQUENCE = re.compile(r"(column|row)_sequence_parallel_linear_\d+\.w_0")
_BIAS = re.compile(r"((?:\w+_sequence_parallel_)?linear_\d+)\.b_0")
_FUSED = re.compile(r"kv|key_value|gate_up|up_gate|fuse|pack|c_attn|in_proj", re.I)
_NORM = re.compile(r"norm|(^|\.)ln", re.I)


def is_said_split(job: Job, name: str, own: str) -> bool:
    said = job.storage.split_of(name)
    return isinstance(said, Split) or (said is None and bool(_SEQUENCE.fullmatch(own)))


def decide(job: Job, stages: list[list[Pieces]]) -> list[list[Way]]:
    stated = [_stated(job, stage) for stage in stages]
    pairs = [list(zip(*each, strict=True)) for each in zip(stages, stated, strict=True)]
    # Ranks that began as clones and split by hand would be equal in every tensor.
    is_any_split = any(_are_alike(each) is False for stage in stages for each in stage)
    widths = _whole_widths(job, [pair for stage in pairs for pair in stage])
    decided = []
    for stage in pairs:
        ways: dict[str, Way] = {}
        for pieces, way in stage:
            ways[pieces[0].names[0]] = way or _shown_whole(pieces, widths, is_any_split)
        matrices = {each[0].own: ways[each[0].names[0]] for each, _ in stage}
        decided.append(
            [ways[each[0].names[0]] or _like_matrix(each[0], matrices) for each, _ in stage]
        )
    return decided


def follows_matrix(parameter: Parameter) -> str | None:
    """The own name of the matrix, if this is a linear layer's bias."""
    bias = _BIAS.fullmatch(parameter.own)
    return f"{bias[1]}.w_0" if bias else None


def _stated(job: Job, stage: list[Pieces]) -> list[Way]:
    """Take the word of the mapping, and then that of the files."""
    ways: list[Way] = []
    next_row = 0  # how many rows the next row-parallel layer has
    for pieces in reversed(stage):
        first = pieces[0]
        way = next(filter(None, map(job.storage.split_of, first.names)), None)
        if way is None and first.is_distributed is False:
            way = WHOLE
        elif way is None and not _are_alike(pieces):  # or the layer had a group of its own
            way = _by_family(job, pieces) or _by_own_name(first, next_row)
        if len(first.shape) == 2 and first.own.startswith("row_"):
            next_row = first.shape[0]
        ways.append(way)
    return ways[::-1]


def _by_family(job: Job, pieces: Pieces) -> Split | None:
    first = pieces[0]
    is_exported = WEIGHT in first.slots and first.slots[WEIGHT].file.suffix != ".pdparams"
    if any(each.shape != first.shape for each in pieces):
        return None
    ways = (
        families.split_of(job.records, name, first.shape, len(pieces), is_exported)
        for name in first.names
    )
    return next(filter(None, ways), None)


def _by_own_name(parameter: Parameter, next_row: int) -> Split | None:
    if not (layer := _SEQUENCE.fullmatch(parameter.own)) or len(parameter.shape) != 2:
        return None
    if layer[1] == "row":
        return Split(0)
    # If the next layer takes fewer columns, each rank has cut its own into parts, as for a gate.
    may_be_fused = _FUSED.search(parameter.names[0]) or 0 < next_row < parameter.shape[1]
    return None if may_be_fused else Split(1)


def _are_alike(pieces: Pieces) -> bool | None:
    """Judge by the weight, or else by its state. None if all of that is constant, as zeros are."""
    for slot, first in pieces[0].slots.items():
        if not is_scalar(slot) and all(slot in each.slots for each in pieces):
            if not all(are_same(first.tensor, each.slots[slot].tensor) for each in pieces[1:]):
                return False
            if is_varied(first.tensor):
                return True
    return None


def _whole_widths(job: Job, pairs: list[tuple[Pieces, Way]]) -> set[int]:
    """The lengths that only an axis that is not split has, such as the model's hidden size."""
    whole: set[int] = set()
    cut: set[int] = set()
    for pieces, way in pairs:
        for axis, length in enumerate(pieces[0].shape):
            if isinstance(way, Split):
                (cut if axis == way.axis else whole).add(length)
    return (whole - cut) | {job.records.size("hidden_size")}


def _shown_whole(pieces: Pieces, widths: set[int], is_any_split: bool) -> Way:
    first = pieces[0]
    if first.is_distributed:
        return None
    is_norm = _NORM.search(first.own) or _NORM.search(first.names[0])
    if not first.shape or (is_norm and len(first.shape) == 1 and first.shape[0] in widths):
        return WHOLE
    return WHOLE if is_any_split and _are_alike(pieces) else None


def _like_matrix(parameter: Parameter, matrices: dict[str, Way]) -> Way:
    """A linear layer's matrix is [in, out], so its bias is split only with its columns."""
    way = matrices.get(own) if (own := follows_matrix(parameter)) else None
    if isinstance(way, Split):
        return way._replace(axis=0) if way.axis == 1 else WHOLE
    return way
