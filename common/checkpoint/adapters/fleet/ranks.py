"""Sorts the files' tensors by the process that saved them, and finds each one's place."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from sameloss.common.checkpoint.adapters.fleet import sharding, splits
from sameloss.common.checkpoint.adapters.fleet.pieces import (
    Job,
    Piece,
    Place,
    Rank,
    is_scalar,
    is_statistic,
)
from sameloss.common.checkpoint.adapters.fleet.series import Series, is_state
from sameloss.common.checkpoint.adapters.replicas import is_varied, sample
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import CheckpointError
from sameloss.common.state.wrappers import plain_name

Grid = dict[Place, Rank]


class UnplacedError(Exception):
    """The files do not say which rank is where. The text says why, and what would help."""


def numbered(series: Series) -> Iterator[tuple[dict[str, int], Path]]:
    for numbers, path in sorted(series.files.items()):
        yield dict(zip(series.axes, numbers, strict=True)), path


def add_weights(rank: Rank, path: Path, part: Contents, prefix: str = "") -> None:
    # Beside Paddle's tensors, a plain array is something else, such as a generator's state.
    keys = [k for k in part.tensors if k in part.paddle_names or not part.paddle_names]
    keys = [key for key in keys if not is_state(key)]
    around = [c for c in part.containers if all(key.startswith(c) for key in keys)]
    for key in keys:
        name = prefix + plain_name(key.removeprefix(max(around, key=len, default="")))
        name = key if name in rank.weights else name
        rank.weights[name] = Piece(path, part.tensors[key], ((path, key),))
        rank.own_names[name] = part.paddle_names.get(key, "")


def add_state(rank: Rank, path: Path, part: Contents) -> None:
    for key, tensor in part.tensors.items():
        _, masters, owner = key.rpartition(sharding.MASTERS)
        if is_state(key) or path.suffix == ".pdopt":
            name = masters + owner if masters else part.paddle_names.get(key, key)
            rank.state[key if name in rank.state else name] = Piece(path, tensor, ((path, key),))


def place_of(numbers: dict[str, int]) -> Place:
    if "rank" in numbers:  # until `arranged` knows better
        return Place(dp=numbers["rank"])
    return Place(*(numbers.get(axis, 0) for axis in Place._fields))


def arranged(job: Job, grid: Grid) -> Grid:
    """Place ranks that are only numbered. In fleet's order, TP ranks are neighbours."""
    stages: dict[frozenset[str], list[Rank]] = defaultdict(list)
    first = grid[Place()].weights
    for place in sorted(grid):
        stages[frozenset(grid[place].weights or first)].append(grid[place])
    counts = [len(ranks) for ranks in stages.values()]
    if len(set(counts)) > 1:
        raise CheckpointError(
            f"in {job.folder}, the file of rank {len(grid)} is missing, or the ranks are of "
            f"different models: one stage has {min(counts)} of them, and another {max(counts)}"
        )
    tp = job.storage.tp or _tp_degree(job, list(stages.values()))
    if counts[0] % tp:
        raise CheckpointError(
            f"in {job.folder}, the file of rank {len(grid)} is missing, if the TP degree is {tp}"
        )
    found = {}
    for pp, ranks in enumerate(stages.values()):
        shards = _sharding_degree(ranks[::tp])
        for index, rank in enumerate(ranks):
            found[Place(pp, index % tp, *divmod(index // tp, shards))] = rank
    return found


def _tp_degree(job: Job, stages: list[list[Rank]]) -> int:
    """Pieces differ within a TP group, and repeat from one group to the next."""
    periods, is_any_split, is_any_unsplit = set(), False, False
    for ranks in stages:
        holders = [each for each in ranks if each.weights]
        if len(holders) < 2 or _layout(ranks[0]) != _layout(ranks[1]):
            continue  # neighbours that divide the optimizer's state are not a TP group
        names = holders[0].own_names
        split = {name for name, own in names.items() if splits.is_said_split(job, name, own)}
        if not split and 2 * _fewest_shards(ranks[0]) > len(ranks):
            continue  # it takes all of them to hold the slices
        found = {}
        for name, piece in holders[0].weights.items():
            samples = [sample(each.weights[name].tensor) for each in holders]
            if is_varied(piece.tensor) and not is_statistic(name):
                period = _period(samples)
                found[name] = period if len(set(samples)) == period else 0
        split &= found.keys()
        # TP keeps a layer norm whole. If that differs too, these are replicas that have drifted.
        has_norm = any(names[name].startswith("layer_norm") for name in found)
        if split or not has_norm or 1 in found.values():
            periods |= set(found.values()) - {0, 1}
        is_any_split |= bool(split)
        is_any_unsplit |= any(found[name] == 1 for name in split)
    if len(periods) > 1 or is_any_unsplit or (is_any_split and not periods):
        raise UnplacedError(
            f"they do not show how many ranks form a TP group. Say it in the mapping, as `tp = 2` "
            f"under [{TABLE}]"
        )
    return max(periods, default=1)


def _sharding_degree(ranks: list[Rank]) -> int:
    """The fewest ranks that hold all of the optimizer's state. The others are replicas of them."""
    period = _period([_layout(each) for each in ranks])
    needed = _fewest_shards(ranks[0])
    fitting = (n for n in range(period, len(ranks), period) if n >= needed and not len(ranks) % n)
    return next(fitting, len(ranks))


def _fewest_shards(rank: Rank) -> int:
    """Stage 3 gives every rank a slice of the same size."""
    sizes = {rank.own_names[name]: each.tensor.size for name, each in rank.weights.items()}
    counts = [1]
    for key, piece in rank.state.items():
        owner, slot = sharding.owner_of(key, sizes)
        if owner and sharding.SLICE in key and not is_scalar(slot):
            counts.append(math.ceil(sizes[owner] / max(piece.tensor.size, 1)))
    return max(counts)


def _layout(rank: Rank) -> object:
    return [(key, piece.tensor.shape) for key, piece in rank.state.items()]


def _period(items: Sequence[object]) -> int:
    steps = (step for step in range(1, len(items) + 1) if not len(items) % step)
    return next(step for step in steps if items[step:] == items[: len(items) - step])
