"""What a checkpoint holds and whether it is whole: one of ours, or anyone's DCP or flex one."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint import portable
from sameloss.common.checkpoint.convert import locate
from sameloss.common.checkpoint.manifest import NAME, PORTABLE, Manifest
from sameloss.common.errors import CheckpointError
from sameloss.suite.backend import FRAMEWORKS, backend_for


@dataclass(frozen=True)
class Inspection:
    """Without a `manifest` there are no checksums, so only the structure was checked."""

    folder: Path
    kind: str
    manifest: Manifest | None
    tensors: dict[str, tuple[str, Shape]]
    objects: tuple[str, ...] = ()


def reader_of(folder: Path) -> Any:
    readers = (backend_for(framework).module("reader") for framework in FRAMEWORKS)
    return next((reader for reader in readers if reader.recognises(folder)), None)


def inspect(path: Path) -> Inspection:
    """Raises CheckpointError for one that is not whole."""
    folder = locate(path)
    reader, manifest = reader_of(folder), None
    if not reader and not (folder / NAME).exists():
        raise CheckpointError(f"{folder} has neither a {NAME} nor the metadata of DCP or flex")
    if not reader or _is_ours(folder / NAME):
        manifest = Manifest.read(folder)
        manifest.verify(folder)
        if manifest.kind == PORTABLE:
            return Inspection(folder, PORTABLE, manifest, portable.outline(folder, manifest))
        reader = backend_for(manifest.framework).module("reader")
        shapes = {key: each.shape for key, each in reader.canonical(folder, manifest).items()}
        portable.require_shapes(folder, manifest.recipe, shapes)
    contents = reader.read(folder)
    tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in contents.tensors.items()}
    return Inspection(folder, contents.kind, manifest, tensors, contents.objects)


def _is_ours(path: Path) -> bool:
    """Other trainers may keep a file of that name. One that is not even JSON counts as damaged."""
    if not path.exists():
        return False
    with suppress(ValueError, TypeError, RecursionError):
        return any(key in json.loads(path.read_bytes()) for key in ("recipe", "consumed_samples"))
    return True
