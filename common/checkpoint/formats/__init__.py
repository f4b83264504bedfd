"""The frameworks' checkpoint formats, each read by one module and without its framework."""

from pathlib import Path
from typing import Protocol

from sameloss.common.checkpoint.formats import dcp, fleet, flex
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import CheckpointError


class Format(Protocol):
    def recognises(self, folder: Path) -> bool: ...

    def read(self, folder: Path) -> Contents:
        """List the tensors, whose values are read when they are asked for."""

    def canonical(self, contents: Contents, manifest: Manifest) -> dict[str, StoredTensor]:
        """The tensors of a checkpoint that our trainer wrote, under canonical keys."""


FORMATS: dict[str, Format] = {"dcp": dcp, "flex": flex, "fleet": fleet}


def recognise(folder: Path) -> str | None:
    return next((kind for kind, each in FORMATS.items() if each.recognises(folder)), None)


def read(folder: Path, kind: str) -> Contents:
    """List the contents. Raise CheckpointError for a damaged file or a missing shard."""
    if kind not in FORMATS:
        raise CheckpointError(f"{folder} has the format {kind!r}, which this sameloss cannot read")
    contents = FORMATS[kind].read(folder)
    contents.require_complete(folder)
    return contents


def canonical(folder: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    contents = read(folder, manifest.kind)
    return FORMATS[manifest.kind].canonical(contents, manifest)
