"""The portable checkpoint: whole tensors under canonical names. See docs/formats.md."""

from __future__ import annotations

import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common import state
from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint import tensorfile
from sameloss.common.checkpoint.manifest import EXTRA, PORTABLE, Manifest, list_files
from sameloss.common.checkpoint.store import aside, put_in_place
from sameloss.common.errors import CheckpointError
from sameloss.common.locking import locking
from sameloss.common.recipe import Recipe

FILES = {"parameters": "parameters.safetensors", "optimizer": "optimizer.safetensors"}


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A folder that becomes `target` if the block ends well, and vanishes if not."""
    folder = aside(target)
    folder.mkdir(parents=True, exist_ok=True)
    with locking(folder) as ours:
        if not ours:
            raise CheckpointError(f"another process is writing {target}")
        try:
            for leftover in folder.iterdir():  # of a writer that was killed
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield folder
            put_in_place(target)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def write(
    folder: Path,
    manifest: Manifest,
    tensor: Callable[[str], Array],
    extra: Mapping[str, Path] | None = None,
) -> None:
    """Fill `folder`, asking for one tensor at a time."""
    shapes, checksums = state.tensor_shapes(manifest.recipe), {}
    for kind, name in FILES.items():
        outline = {
            key: ("float32" if shape else "int64", shape)
            for key, shape in shapes.items()
            if state.kind_of(key) == kind
        }
        checksums[name] = tensorfile.write(folder / name, outline, map(tensor, outline))
    for name, source in (extra or {}).items():
        (folder / EXTRA / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / EXTRA / name)
    replace(manifest, kind=PORTABLE, files=list_files(folder, checksums)).write(folder)


def outline(folder: Path, manifest: Manifest) -> dict[str, tuple[str, Shape]]:
    """The type and shape of each tensor, which must be those of the manifest's recipe."""
    found = {key: entry for file in _files(folder, manifest) for key, entry in file.outline.items()}
    require_shapes(folder, manifest.recipe, {key: shape for key, (_, shape) in found.items()})
    return found


def read(folder: Path, manifest: Manifest) -> Mapping[str, Array]:
    """All of the state under canonical keys. Tensors are read when they are asked for."""
    outline(folder, manifest)
    scalars = {state.SCHEDULER_STEP: np.array(manifest.schedule["step"])}
    scalars |= {f"scaler/{key}": np.array(value) for key, value in (manifest.scaler or {}).items()}
    parts: list[Any] = [scalars, *_files(folder, manifest)]
    return ChainMap(*parts)


def require_shapes(folder: Path, recipe: Recipe, found: Mapping[str, Shape]) -> None:
    wanted = state.tensor_shapes(recipe)
    for key in wanted | dict(found):
        if found.get(key) != wanted.get(key):
            has, needs = (list(side[key]) if key in side else "absent" for side in (found, wanted))
            raise CheckpointError(
                f"{folder} does not match the model: {state.spoken(key)} is {has}, not {needs}"
            )


def _files(folder: Path, manifest: Manifest) -> list[tensorfile.TensorFile]:
    names = [name for name in manifest.files if name.endswith(".safetensors") and "/" not in name]
    return [tensorfile.TensorFile(folder / name) for name in names]
