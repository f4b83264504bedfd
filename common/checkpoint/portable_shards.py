"""The files of a portable model that several ranks saved: one for each rank, with its shards.

Ranks share no file, since writes of several hosts into one are unsafe on network file systems.
"""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sameloss.common.checkpoint import store, tensorfile
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, head
from sameloss.common.checkpoint.formats.views import numpy_type, reading
from sameloss.common.checkpoint.manifest import NAME, Files
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region

AT = "@"  # between a tensor's key and a shard's offset


def file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def reserve(folder: Path, ranks: int) -> str:
    """Make the ranks' files. Each holds the token that is returned, until its rank writes it."""
    token = secrets.token_hex(16)
    for rank in range(ranks):
        (folder / file_name(rank)).write_text(token)
    return token


def write(folder: Path, token: str, rank: int, tensors: Mapping[str, StoredTensor]) -> Files:
    """Write the shards that these tensors have, which must be plain boxes."""
    path = folder / file_name(rank)
    with suppress(OSError):  # a network file system looks again at a folder that is listed
        os.listdir(folder.parent), os.listdir(folder)
    if head(path) != token.encode():
        raise CheckpointError(
            f"{folder.parent} does not show what rank 0 has written: "
            "all ranks must name the same folder, on a file system that they share"
        )
    shards = {}
    for key, tensor in tensors.items():
        for shard in tensor.shards:
            name, box = f"{key}{AT}{','.join(map(str, shard.region.offset))}", shard.region.box
            alone = StoredShard(Region.all_of(box), shard.array)
            shards[name] = StoredTensor(tensor.dtype, box, (alone,))
    checksum = tensorfile.write_stored(path, shards)
    store.sync(path)
    return {path.name: {"bytes": path.stat().st_size, "sha256": checksum}}


def read(folder: Path, files: Iterable[str], outline: tensorfile.Outline) -> Contents:
    contents = Contents()
    with reading(folder / NAME):
        wholes = {key: (dtype, tuple(shape)) for key, (dtype, shape) in outline.items()}
        for dtype, shape in wholes.values():
            numpy_type(dtype)
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("a tensor has an impossible shape")
    shards: dict[str, list[StoredShard]] = {key: [] for key in wholes}
    for path in (folder / name for name in files):
        contents.files[path] = "safetensors"
        with reading(path):
            for name, view in safetensors.read_views(path)[0].items():
                key, _, place = name.rpartition(AT)
                (dtype, shape), offset = wholes[key], tuple(int(n) for n in place.split(",") if n)
                if (view.dtype, len(view.shape), len(offset)) != (dtype, len(shape), len(shape)):
                    raise ValueError(f"{name} is not as the manifest describes it")
                shards[key].append(StoredShard(Region(shape, offset, view.shape), view))
    contents.tensors = {key: StoredTensor(*wholes[key], tuple(shards[key])) for key in wholes}
    contents.require_complete(folder)
    return contents
