"""The checkpoint formats, each read by one module and without its framework."""

from pathlib import Path
from typing import Protocol

from sameloss.common.checkpoint.formats import (
    dcp,
    fleet,
    flex,
    foreign,
    indexed,
    paddle_binary,
    paddle_files,
    paddle_state,
    safetensors,
    safetensors_shards,
    torch_file,
)
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.formats.views import reading
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import CheckpointError


class Format(Protocol):
    def recognises(self, path: Path) -> bool:
        """Whether the file or folder is of this format, even if it is damaged further on."""

    def read(self, path: Path) -> Contents:
        """List the contents. The tensors' values are read when they are asked for."""


# The first that recognises a path reads it. Torch's older format is a pickle too.
FORMATS: dict[str, Format] = {
    "dcp": dcp,
    "flex": flex,
    "fleet": fleet,
    "shards": safetensors_shards,
    "index": indexed,
    "safetensors": safetensors,
    "torch": torch_file,
    "pickle": paddle_files,
    "paddle binary": paddle_binary,
    "foreign": foreign,
}
# For those that our trainers write: the tensors under canonical keys.
CANONICAL = {"dcp": dcp.canonical, "flex": paddle_state.canonical, "fleet": paddle_state.canonical}


def recognise(path: Path) -> str | None:
    return next((kind for kind, each in FORMATS.items() if each.recognises(path)), None)


def is_shard(path: Path) -> bool:
    """Whether it is one part of a sharded checkpoint, which is read as a whole folder."""
    return bool(dcp.FILE.fullmatch(path.name) or flex.FILE.fullmatch(path.name))


def read(path: Path, kind: str) -> Contents:
    """List the contents. Raise CheckpointError for damage, and RefusedError if it is not read."""
    with reading(path):
        contents = FORMATS[kind].read(path)
        contents.require_complete(path)
    return contents


def canonical(folder: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    if (kind := manifest.kind) not in CANONICAL:
        raise CheckpointError(f"{folder} has the format {kind!r}, which this sameloss cannot read")
    return CANONICAL[kind](read(folder, kind), manifest)
