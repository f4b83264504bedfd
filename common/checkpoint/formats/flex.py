"""Reads flex checkpoints and a pipeline's layer files without Paddle, one shard at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats import paddle_state
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, scalar
from sameloss.common.checkpoint.formats.unpickling import Extent, reading, unpickle
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.checkpoint.tensorfile import TensorFile
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state
from sameloss.common.recording.shards import Region
from sameloss.common.transformer import EMBEDDING, is_linear_weight, parameter_shapes

ALLOWED = re.compile(
    r"paddle\.distributed\.(flex_checkpoint\.dcp|checkpoint)\.metadata\.\w+"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\._reconstruct)"
)
NAME_TABLE = "StructuredToParameterName@@"


def recognises(folder: Path) -> bool:
    return any(folder.glob("[0-9]*.metadata"))


def read(folder: Path) -> Contents:
    contents = _read_flex(folder) if recognises(folder) else _read_fleet(folder)
    contents.require_complete(folder)
    return contents


def canonical(folder: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    """The tensors of a checkpoint that our trainer wrote, under canonical keys."""
    tensors, found = read(folder).tensors, {}
    names = {key for key in tensors if not key.endswith("_0")} | set(
        parameter_shapes(manifest.recipe.model)
    )
    for name in names:
        keys = {
            state.optimizer_key(name, slot): each
            for slot, each in paddle_state.ACCUMULATORS.items()
        }
        has_master = paddle_state.flex_key(name, paddle_state.MASTER) in tensors
        for key, accumulator in {
            **keys,
            state.parameter_key(name): paddle_state.MASTER if has_master else None,
        }.items():
            if tensor := tensors.get(paddle_state.flex_key(name, accumulator)):
                found[key] = _turned(tensor) if is_linear_weight(name) else tensor
                if name == EMBEDDING:
                    found[key] = _without_padding(tensor, manifest)
        powers = [tensors.get(paddle_state.flex_key(name, power)) for power in paddle_state.POWERS]
        if all(powers):
            found[state.optimizer_key(name, "step")] = scalar(partial(_steps, powers, manifest))
    return found


def _steps(powers: list[Any], manifest: Manifest) -> int:
    return paddle_state.steps_of(
        [power.read().item() for power in powers], manifest.recipe.optimizer.betas
    )


def _turned(tensor: StoredTensor) -> StoredTensor:
    shards = (replace(each, region=replace(each.region, transposed=True)) for each in tensor.shards)
    return StoredTensor(tensor.dtype, tensor.shape[::-1], tuple(shards))


def _without_padding(table: StoredTensor, manifest: Manifest) -> StoredTensor:
    """A flex checkpoint keeps the rows that make the tensor-parallel shards equal."""
    rows, shards = manifest.recipe.model.vocabulary, manifest.layout.tp
    if not rows % shards or table.shape[:1] != (rows + -rows % shards,):
        return table
    region = Region.all_of((rows, *table.shape[1:]))
    return StoredTensor(
        table.dtype, region.shape, (StoredShard(region, lambda: table.read()[:rows]),)
    )


def _read_flex(folder: Path) -> Contents:
    # A folder may hold several saves. Paddle loads the one with the highest number.
    path = max(folder.glob("[0-9]*.metadata"), key=lambda each: (len(each.name), each.name))
    files: dict[str, dict[str, Any]] = {}
    tensors = {}
    with reading(path):
        metadata = _unpickle(path).state
        homes = {
            _locator(index.state["tensor_key"], index.state): name
            for index, name in metadata["storage_metadata"].items()
        }
        for key, entries in metadata["state_dict_metadata"].items():
            parts = [entry.state for entry in entries]
            ends = [np.add(part["global_offset"], part["local_shape"]) for part in parts]
            shape = tuple(map(int, parts[0].get("global_shape") or np.max(ends, 0)))
            shards = []
            for part in parts:
                _, offset, flat = locator = _locator(key, part)
                region, name = (
                    Region(shape, offset, tuple(part["local_shape"]), flat),
                    homes[locator],
                )
                if Path(name).name != name:
                    raise CheckpointError(f"{path} points outside its folder, to {name}")
                if name not in files:
                    files[name] = _arrays(folder / name)
                if key not in files[name]:
                    raise CheckpointError(f"{folder / name} lacks its shard of {key}")
                shards.append(StoredShard(region, files[name][key]))
            tensors[key] = StoredTensor(parts[0].get("dtype", "unknown"), shape, tuple(shards))
    return Contents("flex", tensors)


def _locator(key: str, fields: dict[str, Any]) -> tuple[str, Any, Any]:
    flat = fields.get("flattened_range") if fields.get("is_flattened") else None
    return key, tuple(fields["global_offset"]), flat and tuple(flat)


def _read_fleet(folder: Path) -> Contents:
    """Auto-numbered names repeat from stage to stage, so each rank's index lists its own files."""
    shards: dict[str, list[StoredShard]] = {}
    for path in folder.glob("rank-*.index.json"):
        with reading(path):
            index = json.loads(path.read_bytes())
            for name in index["files"]:
                for own_name, load in _arrays(folder / Path(name).name, by_own_name=True).items():
                    entry = index["tensors"][own_name]
                    whole, offset, box = (tuple(entry[part]) for part in ("whole", "offset", "box"))
                    region = Region(whole, offset, box)
                    trimmed = partial(
                        lambda load, size: load().reshape(-1)[:size], load, region.size
                    )
                    shards.setdefault(entry["key"], []).append(StoredShard(region, trimmed))
    tensors = {
        key: StoredTensor("float32", each[0].region.whole, tuple(each))
        for key, each in shards.items()
    }
    return Contents("fleet", tensors)


def _unpickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return unpickle(file, ALLOWED, path)


def _arrays(path: Path, by_own_name: bool = False) -> dict[str, Any]:
    """A function to read each array of a file. Large ones stay on disk until then."""
    with reading(path):
        if path.suffix == ".safetensors":
            return _safetensors(path)
        saved = _unpickle(path)
        own_names = saved.pop(NAME_TABLE, {})
        return {
            own_name if by_own_name else key: partial(_load, path, record)
            for key, own_name, record in _entries(saved, own_names)
        }


def _entries(saved: dict[str, Any], own_names: dict[str, str]) -> Iterator[tuple[str, str, Any]]:
    for key, value in saved.items():
        if isinstance(value, dict):  # master weights
            yield from _entries(value, {})
        elif isinstance(value, tuple):
            yield key, value[0], value[1]
        else:
            yield key, own_names.get(key, key), value


def _safetensors(path: Path) -> dict[str, Any]:
    file = TensorFile(path)
    return {key: partial(file.__getitem__, key) for key in file}


def _load(path: Path, record: Any) -> Array:
    with reading(path):
        _, shape, type_record, by_column, raw = record.state
        dtype = np.dtype(str(type_record.arguments[0]))
        if isinstance(raw, Extent):
            with path.open("rb") as file:
                file.seek(raw.offset)
                raw = file.read(raw.length)
        return np.frombuffer(raw, dtype).reshape(shape, order="F" if by_column else "C")
