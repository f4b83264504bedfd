"""Reads a distributed checkpoint (DCP) without PyTorch, one shard at a time."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, scalar
from sameloss.common.checkpoint.formats.unpickling import reading, unpickle
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state
from sameloss.common.recording.shards import Region
from sameloss.common.spec.recipe import AVERAGE

METADATA = ".metadata"
SLOTS = {"momentum": "momentum_buffer"}  # Torch's names, where they are not the canonical ones
ALLOWED = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+|pathlib(\._local)?\.\w*Path"
    r"|torch\.(Size|serialization\._get_layout|_utils\._rebuild_tensor_v[23]|\w+Storage)"
    r"|torch\.storage\.UntypedStorage|torch\.(bool|(b?float|u?int|complex|quint|qint)\d\w*)"
)


def recognises(folder: Path) -> bool:
    return bool(_metadata_files(folder))


def _metadata_files(folder: Path) -> list[Path]:
    """Find the metadata: one file, or one per rank if the save used no collectives."""
    joint = folder / METADATA
    return [joint] if joint.exists() else sorted(folder.glob(f"__[0-9]*{METADATA}"))


def read(folder: Path) -> Contents:
    tensors: dict[str, StoredTensor] = {}
    objects: dict[str, None] = {}
    for path in _metadata_files(folder) or [folder / METADATA]:
        for name, tensor in _entries(path):
            if tensor is None:
                objects[name] = None
            else:
                known_shards = tensors[name].shards if name in tensors else ()
                tensors[name] = replace(tensor, shards=known_shards + tensor.shards)
    return Contents(tensors, tuple(objects))


def _entries(path: Path) -> Iterator[tuple[str, StoredTensor | None]]:
    with reading(path), path.open("rb") as file:
        metadata, extents = unpickle(file, ALLOWED, path).state, {}
        for index, stored in metadata["storage_data"].items():
            offset = index.state.get("offset")
            extents[index.state["fqn"], offset and _size(offset)] = _extent(
                path.parent, stored.state
            )
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.name.endswith("BytesStorageMetadata"):
                yield name, None
                continue
            shape, properties = _size(entry.state["size"]), entry.state["properties"].state
            dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
            dtype, shards = dtype.removeprefix("torch."), []
            for chunk in entry.state["chunks"]:
                region = Region(shape, _size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
                if region.size and (extent := extents.get((name, region.offset))):
                    shards.append(StoredShard(region, partial(_load, *extent, dtype)))
            yield name, StoredTensor(dtype, shape, tuple(shards))


def canonical(contents: Contents, manifest: Manifest) -> dict[str, StoredTensor]:
    found, slots = {}, {theirs: ours for ours, theirs in SLOTS.items()}
    for key, tensor in contents.tensors.items():
        if key.startswith("model."):
            found[state.parameter_key(key.removeprefix("model."))] = tensor
        elif key.startswith(AVERAGE):
            found[state.parameter_key(key)] = tensor
        elif key.startswith("optimizer.state."):
            name, _, slot = key.removeprefix("optimizer.state.").rpartition(".")
            if slot == "step":
                tensor = scalar(partial(lambda count: int(count.read()), tensor))
            found[state.optimizer_key(name, slots.get(slot, slot))] = tensor
    return found


def _size(record: Any) -> Shape:
    return tuple(map(int, record.arguments[0]))


def _extent(folder: Path, stored: dict[str, Any]) -> tuple[Path, int, int]:
    name, end = Path(stored["relative_path"]), stored["offset"] + stored["length"]
    if name.is_absolute() or ".." in name.parts:
        raise CheckpointError(f"{folder / METADATA} points outside its folder, to {name}")
    with reading(folder / name):
        size = (folder / name).stat().st_size
    if size < end:
        raise CheckpointError(f"{folder / name} is truncated: {size} bytes, but needs {end}")
    return folder / name, stored["offset"], stored["length"]


class _Window(io.RawIOBase):
    """Presents a byte range of a file as a file of its own."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._end = file, start, start + length
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, base + offset)) - self._start

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))


def _load(path: Path, start: int, length: int, dtype: str) -> Array:
    """Read a shard, which `torch.save` wrote as a zip of a small pickle and the raw storage."""
    with reading(path), path.open("rb") as file:
        window = _Window(file, start, length)
        archive = zipfile.ZipFile(window)
        root = archive.namelist()[0].partition("/")[0]
        record = unpickle(io.BytesIO(archive.read(f"{root}/data.pkl")), ALLOWED, path)
        (_, _, key, *_), first, shape, strides = record.arguments[:4]
        # Read the file directly: `archive.read` would copy the storage and checksum it again.
        entry = archive.getinfo(f"{root}/data/{key}")
        window.seek(entry.header_offset + 26)
        skipped = sum(int.from_bytes(window.read(2), "little") for _ in range(2))
        window.seek(skipped, io.SEEK_CUR)
        storage, size = window.read(entry.file_size), np.dtype(dtype).itemsize
        strides = [stride * size for stride in strides]
        return np.ndarray(
            shape, dtype, storage, first * size, strides if math.prod(shape) > 1 else None
        )
