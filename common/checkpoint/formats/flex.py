"""Reads Paddle's flex checkpoint, one shard at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.paddle_files import integers, read_arrays, read_pickle
from sameloss.common.checkpoint.formats.paddle_state import canonical as canonical
from sameloss.common.checkpoint.formats.unpickling import reading
from sameloss.common.errors import CheckpointError
from sameloss.common.recording.shards import Region


def recognises(folder: Path) -> bool:
    return any(folder.glob("[0-9]*.metadata"))


def read(folder: Path) -> Contents:
    # A folder may hold several saves. Paddle loads the one with the highest number.
    path = max(folder.glob("[0-9]*.metadata"), key=lambda each: (len(each.name), each.name))
    files: dict[str, dict[str, Any]] = {}
    tensors = {}
    with reading(path):
        metadata = read_pickle(path).state
        file_names = {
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
                    file_names[locator],
                )
                if Path(name).name != name:
                    raise CheckpointError(f"{path} points outside its folder, to {name}")
                if name not in files:
                    files[name] = read_arrays(folder / name)
                if key not in files[name]:
                    raise CheckpointError(f"{folder / name} lacks its shard of {key}")
                shards.append(StoredShard(region, files[name][key]))
            tensors[key] = StoredTensor(parts[0].get("dtype", "unknown"), shape, tuple(shards))
    return Contents(tensors)


def _locator(key: str, fields: dict[str, Any]) -> tuple[str, Any, Any]:
    flat = fields.get("flattened_range") if fields.get("is_flattened") else None
    return key, integers(fields["global_offset"]), flat and integers(flat)
