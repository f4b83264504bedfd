"""Reads Paddle's flex checkpoint, one shard at a time."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.checkpoint.formats.contents import (
    Contents,
    StoredShard,
    StoredTensor,
    beside,
    containers_of,
)
from sameloss.common.checkpoint.formats.paddle_files import read_arrays
from sameloss.common.checkpoint.formats.unpickling import Record, read_pickle, text
from sameloss.common.checkpoint.formats.views import View, numpy_type
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region

# Both carry the number of the save, and a shard its rank before that.
FILE = re.compile(r"(\d{1,9})\.metadata|\d+_(\d{1,9})\.(?:distcp|safetensors)")
Locator = tuple[str, tuple[int, ...], Any]


def recognises(path: Path) -> bool:
    return any(each.suffix != ".safetensors" for each in _files(path))


def _files(folder: Path) -> dict[Path, int]:
    matches = {path: FILE.fullmatch(path.name) for path in sorted(folder.glob("[0-9]*"))}
    return {path: int(match[1] or match[2]) for path, match in matches.items() if match}


def read(path: Path) -> Contents:
    # A folder may hold several saves. Paddle loads the one with the highest number.
    saves = _files(path)
    index = path / f"{max(saves.values(), default=0)}.metadata"
    if not index.is_file():
        raise CheckpointError(f"{index} is missing: the save is unfinished")
    contents = Contents(files=dict.fromkeys(saves, "flex"))
    if len(set(saves.values())) > 1:
        contents.notes.append(f"{path} holds several saves. Only the last is read: {index.name}.")
    metadata = read_pickle(index).state
    contents.containers |= containers_of(metadata.get("flat_mapping"))
    holders: dict[Locator, dict[Path, None]] = {}  # several, if the replicas were saved too
    for entry, name in metadata["storage_metadata"].items():
        locator = _locator(entry.state["tensor_key"], entry.state)
        holders.setdefault(locator, {})[beside(index, name)] = None
    # A rank opens its own file in a load, even if the metadata names nothing in it.
    own = (file for file in saves if saves[file] == saves[index] and file != index)
    files = {file: read_arrays(file) for file in dict.fromkeys(chain(own, *holders.values()))}
    for key, entries in metadata["state_dict_metadata"].items():
        parts = {_locator(key, entry.state): entry.state for entry in entries}
        boxes = {locator: _integers(part["local_shape"]) for locator, part in parts.items()}
        ends = [np.add(offset, box) for (_, offset, _), box in boxes.items()]
        first, shards = entries[0].state, []
        shape, dtype = _integers(first.get("global_shape") or np.max(ends, 0)), first.get("dtype")
        for locator, box in boxes.items():
            for file in holders[locator]:
                if key not in files[file]:
                    raise CheckpointError(f"{file} lacks its shard of {key}")
                view = _as(dtype := dtype or files[file][key].dtype, files[file][key])
                shards.append(StoredShard(Region(shape, locator[1], box, locator[2]), view))
        contents.tensors[key] = StoredTensor(dtype, shape, tuple(shards))
    return contents


def _as(dtype: str, view: View) -> View:
    """Only the metadata knows a type that NumPy lacks."""
    if view.dtype != dtype and not (dtype.startswith("float8") and "int8" in view.dtype):
        raise ValueError(f"a shard is {view.dtype}, and should be {numpy_type(dtype)}")
    return replace(view, dtype=dtype)


def _locator(key: str, fields: dict[str, Any]) -> Locator:
    flat = fields.get("flattened_range") if fields.get("is_flattened") else None
    return text(key), _integers(fields["global_offset"]), flat and _integers(flat)


def _integers(values: Iterable[Any]) -> tuple[int, ...]:
    """Stage 1 V2 writes some offsets as NumPy scalars, which unpickle to a type and its bytes."""
    return tuple(
        int(np.frombuffer(each.arguments[1], numpy_type(each.arguments[0].arguments[0]))[0])
        if isinstance(each, Record)
        else int(each)
        for each in values
    )
