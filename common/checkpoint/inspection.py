"""Lists a checkpoint's contents and checks for damage: ours, or anyone's in DCP or flex format."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint import formats, huggingface, portable
from sameloss.common.checkpoint.convert import locate
from sameloss.common.checkpoint.manifest import HUGGINGFACE, NAME, PORTABLE, Manifest
from sameloss.common.errors import CheckpointError


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. Without a manifest's checksums, only the structure was checked."""

    folder: Path
    kind: str
    manifest: Manifest | None
    tensors: dict[str, tuple[str, Shape]]
    objects: tuple[str, ...] = ()


def inspect(path: Path) -> Inspection:
    """Describe the checkpoint at `path`. Raise CheckpointError if it is incomplete or damaged."""
    folder = locate(path)
    kind, manifest = formats.recognise(folder), None
    if not kind and not (folder / NAME).exists():
        raise CheckpointError(f"{folder} has neither a {NAME} nor the metadata of DCP or flex")
    if not kind or _is_ours(folder / NAME):
        manifest = Manifest.read(folder)
        manifest.verify(folder)
        if manifest.kind == PORTABLE:
            return Inspection(folder, PORTABLE, manifest, portable.outline(folder, manifest))
        if manifest.kind == HUGGINGFACE:
            return Inspection(folder, HUGGINGFACE, manifest, _exported(folder, manifest))
        kind = manifest.kind
        shapes = {key: each.shape for key, each in formats.canonical(folder, manifest).items()}
        portable.require_shapes(folder, manifest.recipe, shapes)
    contents = formats.read(folder, kind)
    tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in contents.tensors.items()}
    return Inspection(folder, kind, manifest, tensors, contents.objects)


def _exported(folder: Path, manifest: Manifest) -> dict[str, tuple[str, Shape]]:
    """List an export's tensors, which must be just those of Transformers' class."""
    tensors, wanted = huggingface.outline(folder), huggingface.shapes(manifest.recipe.model)
    shapes = {name: shape for name, (_, shape) in tensors.items()}
    if wrong := sorted(name for name, _ in shapes.items() ^ wanted.items()):
        raise CheckpointError(f"in {folder}, {wrong[0]} is missing, unexpected or of another shape")
    return tensors


def _is_ours(path: Path) -> bool:
    """Tell our manifest from another trainer's. Invalid JSON counts as ours, and as damaged."""
    if not path.exists():
        return False
    with suppress(ValueError, TypeError, RecursionError):
        return any(key in json.loads(path.read_bytes()) for key in ("recipe", "consumed_samples"))
    return True
