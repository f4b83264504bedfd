"""Gathers what one TP rank of one stage holds from its sharding ranks and its replicas.

Stage 1's V1 and stage 2 give each parameter's state to one rank. V2 cuts it into flat ranges, and
stage 3 into equal slices. Both pad the end, and both keep the ranks' order.
"""

import math
import re
from collections import defaultdict
from collections.abc import Container

from sameloss.common.checkpoint.adapters.fleet.pieces import (
    WEIGHT,
    Job,
    Parameter,
    Piece,
    Place,
    Rank,
    is_scalar,
    is_statistic,
    joined,
)
from sameloss.common.checkpoint.adapters.replicas import are_equal
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.errors import CheckpointError
from sameloss.common.state.slots import MASTER

MASTERS, SLICE = "master_weights.", "slice@"
MAX_PADDING = 256  # values for each rank
_SLOT = re.compile(r"(?:fp32_master_\d+_)?(.+)_\d+")


def owner_of(key: str, owners: Container[str]) -> tuple[str, str]:
    """The parameter and the slot that an optimizer's key names, or two empty strings."""
    name = key.removeprefix(MASTERS).removeprefix(SLICE)
    if key.startswith(MASTERS):
        return (name, MASTER) if name in owners else ("", "")
    for cut in reversed([each.start() for each in re.finditer("_", name)]):
        if cut and name[:cut] in owners and (slot := _SLOT.fullmatch(name, cut + 1)):
            return name[:cut], slot[1]
    return "", ""


def gathered(job: Job, ranks: dict[Place, Rank]) -> dict[str, Parameter]:
    """Return the parameters, each by its first name."""
    parameters = _weights(job, ranks)
    owners = {each.own: each for each in reversed(parameters.values()) if each.own}
    pieces: dict[tuple[str, str], dict[Place, Piece]] = defaultdict(dict)
    sliced = set()
    for place, rank in ranks.items():
        for key, piece in rank.state.items():
            owner, slot = owner_of(key, owners)
            if not owner or pieces[owner, slot].setdefault(place, piece) is not piece:
                job.leave_state(key, "no weight has the name that the optimizer gives it")
            elif SLICE in key:
                sliced.add(owner)
    # A flat range may happen to have its parameter's shape, so one that does not tells for all.
    shapes = {
        (each.tensor.shape, owners[owner].shape)
        for (owner, slot), found in pieces.items()
        for each in found.values()
        if not is_scalar(slot)
    }
    are_flat = not sliced and all(len(shape) == 1 for shape, _ in shapes)
    is_v2 = are_flat and any(shape != whole for shape, whole in shapes)
    for (owner, slot), found in pieces.items():
        parameter = owners[owner]
        if is_scalar(slot):
            whole: Piece | None = job.one_of(parameter.label(slot), list(found.values()))
        else:
            whole = _slot(job, parameter, slot, found, is_v2 or owner in sliced)
        if whole:
            parameter.slots[slot] = whole
    return parameters


def _weights(job: Job, ranks: dict[Place, Rank]) -> dict[str, Parameter]:
    """paddleformers gives each weight to one sharding rank. Other trainers save all on each."""
    described = job.records.parameters.get(min(ranks)[:2], {})
    copies: dict[str, list[Piece]] = {name: [] for name in described}
    own_names = {name: each.own for name, each in described.items()}
    for rank in ranks.values():
        for name, piece in rank.weights.items():
            copies.setdefault(name, []).append(piece)
            own_names[name] = own_names.get(name) or rank.own_names[name]
    found: dict[str, Parameter] = {}
    by_own: dict[str, Parameter] = {}
    for name, pieces in copies.items():
        own, meta = own_names[name], described.get(name)
        if pieces:
            parameter = Parameter([name], own, pieces[0].tensor.shape)
            parameter.slots[WEIGHT] = _replicated(job, name, pieces)
        elif meta and meta.shape is not None:
            parameter = Parameter([name], own, meta.shape)
        else:
            continue
        parameter.is_distributed = meta.is_distributed if meta else None
        first = by_own.setdefault(own, parameter) if own else parameter
        if first is parameter or not _is_tied(first, parameter):
            found[name] = parameter
            continue
        first.names.append(name)
        if pieces:
            both = first.slots[WEIGHT], parameter.slots[WEIGHT]
            first.slots[WEIGHT] = joined(both, both[0].tensor)
    return found


def _replicated(job: Job, name: str, copies: list[Piece]) -> Piece:
    first = copies[0].tensor
    if is_statistic(name) and not all(are_equal(first, each.tensor) for each in copies[1:]):
        job.notes.append(
            f"In {job.folder}, each replica has its own statistics of batch norm. The first "
            "replica's are taken."
        )
        return joined(copies, first)
    return job.one_of(name, copies)


def _is_tied(one: Parameter, other: Parameter) -> bool:
    a, b = one.slots.get(WEIGHT), other.slots.get(WEIGHT)
    return are_equal(a.tensor, b.tensor) if a and b else a is b


def _slot(
    job: Job, parameter: Parameter, slot: str, pieces: dict[Place, Piece], is_flat: bool
) -> Piece | None:
    label = parameter.label(slot)
    if not is_flat and all(each.tensor.shape == parameter.shape for each in pieces.values()):
        return job.one_of(label, list(pieces.values()))
    if not is_flat or any(len(each.tensor.shape) != 1 for each in pieces.values()):
        job.leave_state(label, "the optimizer's state has another shape than its weight")
        return None
    copies: dict[int, list[Piece]] = defaultdict(list)
    for place, piece in pieces.items():
        copies[place.shard].append(piece)
    ranges = [job.one_of(label, copies[shard]) for shard in sorted(copies)]
    flat, size = slicing.concatenated([each.tensor for each in ranges]), math.prod(parameter.shape)
    if flat.size < size:
        raise CheckpointError(
            f"the sharding rank after that of {ranges[-1].file} is missing: {label} has "
            f"{flat.size:,} of its {size:,} values"
        )
    if flat.size - size > MAX_PADDING * job.shards:
        raise CheckpointError(
            f"{ranges[-1].file} may be left from another save: the ranks have {flat.size:,} "
            f"values of {label}, which needs {size:,}"
        )
    return joined(ranges, slicing.reshaped(slicing.narrowed(flat, 0, 0, size), parameter.shape))
