"""The files of `PipelineLayer.save_state_dict`: one for each layer and TP rank, with no stage."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sameloss.common.checkpoint.adapters.fleet import sharding
from sameloss.common.checkpoint.adapters.fleet.pieces import Job, Place, Rank, is_scalar, is_zero
from sameloss.common.checkpoint.adapters.fleet.ranks import Grid, add_weights, numbered
from sameloss.common.checkpoint.adapters.fleet.series import Series
from sameloss.common.checkpoint.adapters.replicas import are_equal
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.wording import abridged


def placed(job: Job, series: Series, parts: dict[Path, Contents], optimizers: Grid) -> Grid:
    """Give each layer to the process whose optimizer has its state, or else a stage of its own."""
    files = list(numbered(series))
    layers = {
        numbers["layer"]: set(parts[path].paddle_names.values())
        for numbers, path in files
        if not numbers.get("tp")
    }
    if gaps := [each for each in range(max(layers)) if each not in layers]:
        job.notes.append(
            f"{job.folder} has no file for layer {abridged(gaps, 3)}. That is right only for a "
            "function, or for a shared layer with a `forward_func`."
        )
    stages = _stages(layers, optimizers) if optimizers and "chunk" not in series.axes else None
    if optimizers and not stages:
        reason = "the layers' files do not show which stage had which layer"
        job.leave_state("the optimizer's state", reason)
    grid = defaultdict(Rank, optimizers if stages else {})
    for numbers, path in files:
        layer = numbers["layer"]
        place = Place(stages[layer] if stages else layer, numbers.get("tp", 0))
        add_weights(grid[place], path, parts[path], f"{layer}.")
    _drop_unsaved_layers(job, grid)
    return dict(grid)


def _stages(layers: dict[int, set[str]], optimizers: Grid) -> dict[int, int] | None:
    """Each process numbers its parameters from 0 again. Only one division may fit those names."""
    known = set().union(*layers.values())
    stepped: list[set[str]] = [set() for _ in range(1 + max(optimizers).pp)]
    for place, rank in optimizers.items():
        stepped[place.pp] |= {sharding.owner_of(key, known)[0] for key in rank.state}
    trained = set().union(*stepped)
    layers = {layer: names & trained for layer, names in layers.items()}
    earliest = _fill(layers.items(), stepped, range(len(stepped)))
    latest = _fill(reversed(layers.items()), stepped, reversed(range(len(stepped))))
    if not earliest or not latest:
        return None
    # Layer 0 is in the first stage, though the last one has state for it too if it is shared.
    is_unique = all(earliest[each] == latest[each] for each in layers if each and layers[each])
    return earliest if is_unique and not earliest.get(0) else None


def _fill(
    layers: Iterable[tuple[int, set[str]]], stepped: list[set[str]], order: Iterable[int]
) -> dict[int, int] | None:
    stages, found = iter(order), {}
    stage: int | None = next(stages)
    used: set[str] = set()
    for layer, names in layers:
        while stage is not None and (names & used or not names <= stepped[stage]):
            stage, used = next(stages, None), set()
        if stage is None:
            return None
        found[layer] = stage
        used |= names
    return found


def _drop_unsaved_layers(job: Job, grid: Grid) -> None:
    """A later stage has state for a shared layer, but no file. It repeats the first's, or idles."""
    owners: dict[int, set[str]] = defaultdict(set)
    first = defaultdict(list)
    for place, rank in grid.items():
        owners[place.pp] |= set(rank.own_names.values())
        for key, piece in rank.state.items() if not place.pp else ():
            first[place.tp, key].append(piece.tensor)
    for place, rank in grid.items():
        for key, piece in list(rank.state.items()) if place.pp else ():
            owner, slot = sharding.owner_of(key, owners[0])
            if not owner or owner in owners[place.pp]:
                continue
            is_copy = any(are_equal(piece.tensor, each) for each in first[place.tp, key])
            if is_copy or is_scalar(slot) or is_zero(piece.tensor):
                job.dropped.append(rank.state.pop(key))
