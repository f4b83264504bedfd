"""Converts one of our native checkpoints to a portable one, without starting any ranks."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import formats, portable
from sameloss.common.checkpoint.formats.views import Start
from sameloss.common.checkpoint.manifest import HUGGINGFACE, NAME, PORTABLE, Manifest
from sameloss.common.checkpoint.store import LATEST, Store, aside, displaced, recover
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state


def locate(path: Path) -> Path:
    """The checkpoint at `path`, or the one that its `latest` names."""
    if not path.is_dir():
        raise CheckpointError(f"{path} {'is no folder' if path.exists() else 'does not exist'}")
    if not any(path.iterdir()):
        raise CheckpointError(f"{path} is empty")
    if (path / LATEST).is_file():
        return Store(path).latest()
    if not (path / NAME).exists() and (inside := sorted(path.glob(f"[!.]*/{NAME}"))):
        raise CheckpointError(f"{path} has no '{LATEST}': name one, such as {inside[0].parent}")
    return path


def convert(
    source: Path, target: Path, overwrite: bool = False, start: Start = lambda _: lambda _: None
) -> Manifest:
    source = locate(source)
    manifest = Manifest.read(source)
    if manifest.kind == HUGGINGFACE:
        raise CheckpointError(
            f"{source} is a Hugging Face export: it has only the weights, "
            "and a portable checkpoint needs the rest of the training state"
        )
    if manifest.recipe.optimizer.state_bits == 8:
        raise CheckpointError(
            f"{source} has 8-bit optimizer state, and a portable checkpoint has no place for "
            "its codes and scales"
        )
    target = Path(os.path.realpath(target))
    prepare_target(source.resolve(), target)
    _require_replaceable(target, overwrite)
    manifest.check_sizes(source)
    # Hashing releases the GIL, so the source is verified while it is converted. The target is
    # put in place only if that went well.
    with ThreadPoolExecutor(1) as background, portable.writing(target) as folder:
        verified = background.submit(manifest.verify, source)
        try:
            if manifest.kind == PORTABLE:
                tensor = portable.read(source, manifest).__getitem__
            else:
                stored = formats.canonical(source, manifest)
                shapes = {key: tensor.shape for key, tensor in stored.items()}
                portable.require_shapes(source, manifest.recipe, shapes)
                tensor = lambda key: stored[key].read()  # noqa: E731
            shapes = state.tensor_shapes(manifest.recipe)
            advance = start(sum(4 * math.prod(shape) for shape in shapes.values()))

            def counted(key: str) -> Array:
                advance((values := tensor(key)).nbytes)
                return values

            portable.write(folder, manifest, counted, manifest.extra_files(source))
        finally:
            verified.result()  # a wrong checksum explains any other failure best
        _require_replaceable(target, overwrite)  # files may have appeared there since
    return manifest


def prepare_target(source: Path, target: Path) -> None:
    """Refuse a target whose writing could harm other files, and undo a killed replacement."""
    touched = (target, aside(target), displaced(target))
    if any(map(source.is_relative_to, touched)) or target.is_relative_to(source):
        raise CheckpointError(f"the target {target} overlaps the source {source}")
    portable.require_own_leftovers(target)
    recover(target)


def _require_replaceable(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise CheckpointError(f"{target} exists: choose another target, or pass --force")
    refusal = f"{target} is no portable checkpoint, so even --force leaves it"
    try:
        manifest = Manifest.read(target)
    except CheckpointError as error:
        raise CheckpointError(f"{refusal}: {error}") from None
    if manifest.kind != PORTABLE:
        raise CheckpointError(refusal)
    if path := portable.foreign_file(target, manifest):
        raise CheckpointError(
            f"sameloss did not write {path}, so even --force leaves it: "
            "move it, or choose another target"
        )
