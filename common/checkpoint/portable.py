"""The portable checkpoint: whole tensors under canonical names. See docs/formats.md."""

import os
import re
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint import tensorfile
from sameloss.common.checkpoint.manifest import (
    EXTRA,
    NAME,
    PORTABLE,
    Manifest,
    checksum,
    list_files,
)
from sameloss.common.checkpoint.store import aside, displaced, put_in_place, recover
from sameloss.common.errors import CheckpointError
from sameloss.common.locking import locking
from sameloss.common.recording import state
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.keys import Kind

FILES = {Kind.PARAMETERS: "parameters.safetensors", Kind.OPTIMIZER: "optimizer.safetensors"}
WEIGHTS_ALONE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")  # of `convert`
RANK_FILE = re.compile(r"rank-\d{5,}\.safetensors")  # of a portable model that was saved in shards


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target` if the block succeeds, and is removed if it fails."""
    require_own_leftovers(target)
    folder = aside(target)
    folder.mkdir(parents=True, exist_ok=True)
    with locking(folder) as ours:
        if not ours:
            raise CheckpointError(f"another process is writing {target}")
        try:
            for leftover in folder.iterdir():  # left by a writer that was killed
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield folder
            put_in_place(target)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            recover(target)
            raise


def require_own_leftovers(target: Path) -> None:
    """Refuse if the two hidden folders that writing `target` clears hold someone else's files."""
    for folder in (aside(target), displaced(target)):
        if os.path.lexists(folder) and (path := _foreign_in_leftover(folder)):
            raise CheckpointError(
                f"sameloss did not write {path}: move it, or choose another target"
            )


def foreign_file(folder: Path, manifest: Manifest) -> Path | None:
    """Find a file that someone added to the checkpoint, or that replaced one of its extras."""
    own = {Path(name) for name in (NAME, *manifest.files)}
    parents = {parent for name in own for parent in name.parents}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_symlink() or name not in (own if path.is_file() else parents):
            return path
        is_extra = name in own and name.parts[0] == EXTRA
        if is_extra and checksum(path) != manifest.files[name.as_posix()]["sha256"]:
            return path
    return None


def _foreign_in_leftover(folder: Path) -> Path | None:
    if folder.is_symlink() or not folder.is_dir():
        return folder
    with suppress(CheckpointError):
        manifest = Manifest.read(folder)
        return foreign_file(folder, manifest) if manifest.kind == PORTABLE else folder
    # The folder is incomplete, so judge by the file names. Our writer writes the tensors first.
    paths = sorted(folder.iterdir())
    tensors = {path for path in paths if RANK_FILE.fullmatch(path.name)}
    tensors = tensors or {folder / name for name in FILES.values()}
    later = {folder / EXTRA, folder / NAME} if all(map(Path.is_file, tensors)) else set()
    if folder.name.endswith(".partial"):  # such weights never replace anything
        tensors |= {path for path in paths if WEIGHTS_ALONE.fullmatch(path.name)}
    return next((path for path in paths if path.is_symlink() or path not in tensors | later), None)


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
            if state.kind_of(key) is kind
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
                f"{folder} does not match the model: "
                f"{state.display_name(key)} is {has}, not {needs}"
            )


def _files(folder: Path, manifest: Manifest) -> list[tensorfile.TensorFile]:
    names = [name for name in manifest.files if name.endswith(".safetensors") and "/" not in name]
    return [tensorfile.TensorFile(folder / name) for name in names]
