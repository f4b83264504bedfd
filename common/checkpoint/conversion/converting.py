"""Writes anyone's checkpoint as a portable model, or its weights as Hugging Face's files."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sameloss.common.checkpoint import portable, portable_model, tensorfile
from sameloss.common.checkpoint.conversion import origin, single_file
from sameloss.common.checkpoint.conversion.extracting import extract
from sameloss.common.checkpoint.conversion.remapping import remapped, require_oriented
from sameloss.common.checkpoint.conversion.saved_model import SavedModel
from sameloss.common.checkpoint.conversion.verifying import verifying_aside
from sameloss.common.checkpoint.convert import prepare_target
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import Advance, Start
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.mapping.rules import Rules
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import CheckpointError, UsageError

PORTABLE, SAFETENSORS = "portable", "safetensors"
MAX_SHARD = 5_000_000_000  # bytes


@dataclass
class Converted:
    model: SavedModel
    containers: list[str]  # of the weights, and of the optimizer's state
    left_out: Counter[str]  # how many entries, by their key


def convert_model(
    checkpoint: Checkpoint, target: Path, form: str, rules: Rules, overwrite: bool, start: Start
) -> Converted:
    """Write `target` whole or not at all."""
    single_file.complete(checkpoint)
    if errors := checkpoint.damage or checkpoint.refused or checkpoint.unusable:
        raise CheckpointError(errors[0])
    target = Path(os.path.realpath(target))
    prepare_target(checkpoint.path.resolve(), target)
    _require_free(target, form, overwrite)
    try:
        found = _planned(checkpoint, form, rules)
    except UsageError as error:
        raise CheckpointError(f"cannot convert {checkpoint.path}: {error}") from None
    tensors = found.model.weights | found.model.slots_by_key()
    with verifying_aside(tensors.values()) as verified:

        def before_the_end() -> None:
            verified.result()
            _require_free(target, form, overwrite)  # files may have appeared there since

        write = _write_portable if form == PORTABLE else _write_safetensors
        write(found.model, target, start, before_the_end)
    return found


def _planned(checkpoint: Checkpoint, form: str, rules: Rules) -> Converted:
    found = extract(checkpoint, rules.storage)
    model, left_out = found.model, found.left_out(checkpoint)
    if form == SAFETENSORS:
        if model.slots:
            left_out["the optimizer's state"] = sum(map(len, model.slots.values()))
        model.drop_optimizer()
        if model.framework != origin.TORCH:
            require_oriented(model, model.untied)
    elif found.obstacle:
        raise CheckpointError(
            f"{found.obstacle}. For the weights alone, pass --to {SAFETENSORS}, or a mapping with "
            f'{TABLE}.optimizer = ""'
        )
    new, dropped = remapped(model, rules)
    if not new.weights:
        raise CheckpointError("the mapping leaves no weights")
    left_out.update(dropped)
    for key, tensor in (new.weights | new.slots_by_key()).items():
        if tensor.dtype not in tensorfile.ALL_CODES:
            raise CheckpointError(f"{key} is {tensor.dtype}, which safetensors files cannot hold")
    return Converted(new, found.containers[: 2 if new.optimizer else 1], left_out)


def _require_free(target: Path, form: str, overwrite: bool) -> None:
    """`portable_model.write` sees to it that a portable model is still as it was written."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if form != PORTABLE or not portable_model.recognises(target):
        raise CheckpointError(f"{target} exists: choose another target")
    if not overwrite:
        raise CheckpointError(f"{target} exists: choose another target, or pass --force")


def _write_portable(
    model: SavedModel, target: Path, start: Start, before_the_end: Callable[[], None]
) -> None:
    files = model.weights_by_key(), model.slots_by_key()
    advance = start(sum(each.nbytes for file in files for each in file.values()))
    portable_model.write(target, model.manifest(), *files, advance=advance, then=before_the_end)


def _write_safetensors(
    model: SavedModel, target: Path, start: Start, before_the_end: Callable[[], None]
) -> None:
    """Write each matrix as Torch's own layer has it, and a tied tensor under each of its names."""
    for name in model.in_out if model.framework == origin.TORCH else ():
        model.turn(name)
    model.retie()
    size = sum(each.nbytes for each in model.weights.values())
    with portable.writing(target) as folder:
        places = _write_shards(folder, _shards(model.weights), start(size))
        if len(set(places.values())) > 1:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        before_the_end()


def _shards(weights: Mapping[str, StoredTensor]) -> list[dict[str, StoredTensor]]:
    shards: list[dict[str, StoredTensor]] = []
    room = -1
    for name, tensor in weights.items():
        if tensor.nbytes > room:
            shards.append({})
            room = MAX_SHARD
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _write_shards(
    folder: Path, shards: list[dict[str, StoredTensor]], advance: Advance
) -> dict[str, str]:
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"model{part}.safetensors"
        tensorfile.write_for_torch(path, shard, advance)
        places |= dict.fromkeys(shard, path.name)
    return places
