"""Pairs each model's files with its optimizer's, and joins them along one axis after another."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.adapters.fleet import (
    layers,
    ranks,
    series,
    sharding,
    stages,
    tensor_parallel,
)
from sameloss.common.checkpoint.adapters.fleet.pieces import (
    WEIGHT,
    Job,
    Parameter,
    Rank,
)
from sameloss.common.checkpoint.adapters.fleet.records import META, Records
from sameloss.common.checkpoint.adapters.fleet.series import Series
from sameloss.common.checkpoint.adapters.rank_files import MODEL, OPTIMIZER, RankFiles
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.formats.paddle_state import flex_key
from sameloss.common.checkpoint.mapping.storage import TABLE, Split
from sameloss.common.state.dtypes import recast
from sameloss.common.state.slots import MASTER
from sameloss.common.wording import abridged

STEP = "LR_Scheduler.last_epoch"
USUAL = ("model_state", "model", "model_states")  # the stems of the main model's files


def note_one_rank(files: RankFiles) -> None:
    """Say so if the user has named one rank's file or folder, which looks like a whole model."""
    own = [part for path, part in files.parts.items() if series.is_fleets(path, part)]
    axes = series.siblings_axes(files.root) if own else set()
    advice = "Give the folder of all ranks to join them."
    if axes & {"tp", "pp", "layer", "expert"}:
        files.unjoined.append(f"{files.root} has only one rank's part of the model. {advice}")
    elif axes - {"dp"}:
        own[0].notes.append(f"{files.root} is one rank's, and may not have everything. {advice}")


def join(files: RankFiles) -> None:
    for folder, found in series.by_folder(files).items():
        parts = (files.parts[path] for each in found if each.axes for path in each.files.values())
        if not any(part.tensors for part in parts):
            continue
        records = Records.of(folder, files.parts)
        if records.has_experts or any("expert" in each.axes for each in found):
            files.unjoined.append(_refusal(folder, "their ranks hold different experts"))
            continue
        if tp := files.storage.tp:
            records.degrees.setdefault("tp", (tp, "the mapping"))
        found = _without_strays(files, found, records)
        if not any(each.axes for each in found):
            continue
        if not records.degrees and all(each.is_scattered for each in found if each.axes):
            files.unjoined.append(_refusal(folder, "by their numbers, most of them are absent"))
            continue
        notes = series.require_complete([each for each in found if each.axes], records)
        for model, optimizer, is_main in _pairs(files, found):
            job = Job(folder, files.storage, records, notes=list(notes))
            try:
                whole = _join(job, files.parts, model, optimizer)
            except ranks.UnplacedError as reason:
                files.unjoined.append(_refusal(folder, str(reason)))
                continue
            files.unusable += _of_other_steps(files.parts, optimizer) if optimizer else []
            own = f"{model.stem}.pdparams", f"{model.stem}.pdopt"
            saved = [model, optimizer] if optimizer else [model]
            _list(files, job, whole, saved, (MODEL, OPTIMIZER) if is_main else own)


def _refusal(folder: Path, reason: str) -> str:
    return f"The ranks' files in {folder} are not joined: {reason}."


def _without_strays(files: RankFiles, found: list[Series], records: Records) -> list[Series]:
    """Their numbers may be a degree, or the rank of a LoRA. Or else the first rank is lost."""
    strays = {id(each): each for each in series.strays(found, records)}
    rest = [each for each in found if id(each) not in strays]
    has_model = any(each.has_weights for each in rest)
    for each in strays.values():
        if not (each.has_weights and (has_model or files.storage.model)):
            files.leave(
                f"{min(each.files.values())} is not joined, since its folder has no such file of "
                f"rank 0. If the number is no rank, name the model in a mapping's {TABLE}.model.",
                is_optimizer=not each.has_weights,
            )
    return rest


def _pairs(files: RankFiles, found: list[Series]) -> list[tuple[Series, Series | None, bool]]:
    """Also say which is the main model. Others, such as an average, go by their files' name."""
    models = [each for each in found if each.has_weights]
    models = [each for each in models if each.axes] or models
    models.sort(key=lambda each: (each.stem not in USUAL, each.stem))
    optimizers = [each for each in found if each.has_state and each.axes]
    stems, pairs = {each.stem for each in models}, []
    is_clear = len(models) == 1 or any(each.stem in USUAL for each in models)
    for model in models:
        own = [each for each in optimizers if each.stem == model.stem]
        is_main = is_clear and model is models[0]
        if is_main and not own:
            own = [each for each in optimizers if each.stem not in stems]
            own = [each for each in own if each.stem == OPTIMIZER] or own
        optimizer = own[0] if len(own) == 1 and _fit(model, own[0]) else None
        if optimizer:
            optimizers.remove(optimizer)
        if optimizer or model.axes:
            pairs.append((model, optimizer, is_main))
    for each in optimizers:
        files.leave(
            f"{min(each.files.values())} and the other ranks' files like it are not joined: only "
            "a .pdparams of the same ranks says which weight an optimizer's tensor belongs to.",
            is_optimizer=True,
        )
    return pairs


def _fit(model: Series, optimizer: Series) -> bool:
    """Whether they are of the same ranks. An export has other names and orientations."""
    if model.name.endswith(".safetensors"):
        return False
    axes = ("tp",) if "layer" in model.axes else ("tp", "pp")
    is_numbered = "rank" in optimizer.axes
    if model.axes and is_numbered != ("rank" in model.axes):
        return False
    return is_numbered or all(model.count(axis) == optimizer.count(axis) for axis in axes)


def _join(
    job: Job, parts: dict[Path, Contents], model: Series, optimizer: Series | None
) -> list[Parameter]:
    grid: ranks.Grid = defaultdict(Rank)
    for numbers, path in ranks.numbered(optimizer) if optimizer else ():
        ranks.add_state(grid[ranks.place_of(numbers)], path, parts[path])
    if "layer" in model.axes:
        grid = layers.placed(job, model, parts, grid)
    else:
        for numbers, path in ranks.numbered(model):
            ranks.add_weights(grid[ranks.place_of(numbers)], path, parts[path])
        if "rank" in (optimizer or model).axes:
            grid = ranks.arranged(job, grid)
        stages.without_chunks(job, grid)
    _require_tp(job, grid, {*model.axes, *(optimizer.axes if optimizer else ())})
    job.shards = 1 + max(place.shard for place in grid)
    groups: dict[int, dict[int, ranks.Grid]] = defaultdict(lambda: defaultdict(dict))
    for place in sorted(grid):
        groups[place.pp][place.tp][place] = grid[place]
    pieces = [[sharding.gathered(job, each) for each in pp.values()] for pp in groups.values()]
    return stages.merged(job, tensor_parallel.joined_stages(job, pieces))


def _require_tp(job: Job, grid: ranks.Grid, axes: set[str]) -> None:
    """Hold the mapping against the files. One TP rank may be what is left of several."""
    count, said = 1 + max(place.tp for place in grid), job.storage.tp
    if said and said != count:
        raise ranks.UnplacedError(f"their TP degree is {count}, but {TABLE}.tp is {said}")
    ways = (job.storage.split_of(name) for rank in grid.values() for name in rank.weights)
    may_be_lost = count == 1 and not said and axes & {"tp", "rank"}
    if may_be_lost and any(isinstance(each, Split) for each in ways):
        raise ranks.UnplacedError(
            "the mapping splits tensors, but only one TP rank is there. If no file is lost, "
            f"put `tp = 1` under [{TABLE}]"
        )


def _of_other_steps(parts: dict[Path, Contents], optimizer: Series) -> list[str]:
    """Stages and sharding ranks may share no tensor that would show a file of an earlier save."""
    steps = {str(parts[path].values.get(STEP)): path for path in optimizer.files.values()}
    if len(steps) == 1:
        return []
    one, other, *_ = steps.values()
    return [f"the replicas of {STEP} differ between {one} and {other}"]


def _list(
    files: RankFiles,
    job: Job,
    whole: list[Parameter],
    saved: list[Series],
    names: tuple[str, str],
) -> None:
    """Put the whole tensors in the place of their pieces."""
    for piece in (*job.dropped, *(each for one in whole for each in one.slots.values())):
        for path, key in piece.sources:
            files.parts[path].tensors.pop(key, None)
    weights, state = Contents(), Contents()
    for parameter in whole:
        tensors = {slot: piece.tensor for slot, piece in parameter.slots.items()}
        if WEIGHT not in tensors and MASTER in tensors:
            master = tensors[MASTER]
            tensors[WEIGHT] = slicing.computed("bfloat16", master.shape, partial(_rounded, master))
            job.notes.append(f"In {job.folder}, the weights are their masters, rounded to bf16.")
        for name in parameter.names:
            for slot, tensor in tensors.items():
                (state if slot else weights).tensors[flex_key(name, slot)] = tensor
            if parameter.own:
                weights.paddle_names[name] = parameter.own
    if lacking := [each.names[0] for each in whole if each.names[0] not in weights.tensors]:
        job.notes.append(f"No file in {job.folder} has {abridged(lacking)}, which {META} lists.")
    is_counted = "shard" in job.records.degrees or not {"shard", "rank"} & set(saved[-1].axes)
    bare = [e.names[0] for e in whole if len(e.slots) == 1 and e.own.endswith((".w_0", ".b_0"))]
    if state.tensors and bare and not is_counted:
        job.notes.append(
            f"In {job.folder}, no rank has optimizer state for {abridged(bare)}. Unless that was "
            "frozen, the files of the last sharding rank are missing."
        )
    files.parts[min(saved[0].files.values())].notes += dict.fromkeys(job.notes)
    for each, name, contents in zip(saved, names, (weights, state), strict=False):
        if contents.tensors:
            _take_over(files.parts, list(each.files.values()), contents)
            files.whole(job.folder, name).add(contents)
    files.unusable += job.replicas.faults()
    files.unjoined += job.unjoined
    for (reason, is_optimizer), left in job.left.items():
        files.leave(
            f"Not joined in {job.folder}: {abridged(list(left))}, as {reason}.", is_optimizer
        )


def _rounded(master: StoredTensor) -> Array:
    return recast(master.read(), master.dtype, "bfloat16")


def _take_over(parts: dict[Path, Contents], paths: list[Path], whole: Contents) -> None:
    """List once what every rank has saved alike, such as the scheduler, and drop emptied files."""
    own = [parts[path] for path in paths if path in parts]
    for key, value in list(own[0].values.items()) if own else ():
        if all(key in each.values and each.values[key] == value for each in own):
            whole.values[key] = value
            for each in own:
                del each.values[key]
    for path in paths:
        if path in parts and not (parts[path].tensors or parts[path].values):
            whole.add(parts.pop(path))
