"""Opens one checkpoint, which is a file or a folder."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from sameloss.common.checkpoint import formats, huggingface, portable, portable_model
from sameloss.common.checkpoint.formats.contents import Contents, head, load_json
from sameloss.common.checkpoint.formats.views import BLOCK
from sameloss.common.checkpoint.inspection import trainers, usability
from sameloss.common.checkpoint.inspection.folders import read_all
from sameloss.common.checkpoint.inspection.kinds import has_weights
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.manifest import (
    HUGGINGFACE,
    NAME,
    PORTABLE,
    PORTABLE_MODEL,
    Manifest,
)
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import CheckpointError

MANIFEST_START = b'{"format":'


def open_checkpoint(
    path: Path,
    storage: Storage | None = None,
    without: Collection[Path] = (),
    is_optional: bool = False,
) -> Checkpoint:
    """List it and check its structure. What is wrong with it is in the result's `errors`.

    A folder that `is_optional`, such as a run's `export`, need have no weights that we can read.
    Only our manifest's checksums are checked at once.
    """
    # Once this is freed, glibc keeps a heap of its size. Otherwise it gives back each block's
    # memory, and faulting that in again takes longer than the reading.
    np.empty(16 * BLOCK, np.uint8)
    try:
        return _open(path, storage or Storage(), without, is_optional)
    except CheckpointError as error:
        return Checkpoint(path, errors=[error])


def _open(path: Path, storage: Storage, without: Collection[Path], is_optional: bool) -> Checkpoint:
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    if path.is_file():
        if formats.is_shard(path) and formats.recognise(path.parent):
            return open_checkpoint(path.parent, storage)
        return read_all(path, storage)
    if not path.is_dir():
        raise CheckpointError(f"{path} is neither a file nor a folder")
    if not any(path.iterdir()):
        raise CheckpointError(f"{path} is empty")
    if is_ours(path):
        return _portable_model(path) if portable_model.recognises(path) else _ours(path)
    found = read_all(path, storage, without)
    try:
        found.writer = trainers.writer_of(path, found.contents) or found.writer
        if not (found.errors or found.unusable or has_weights(found.contents)):
            _judge_without_weights(found, is_optional)
    except CheckpointError as error:
        found.errors.append(error)
    return found


def _judge_without_weights(found: Checkpoint, is_optional: bool) -> None:
    if found.foreign:  # the weights may be in these
        if not is_optional:
            found.errors += found.foreign.values()
    elif not found.has_state:
        if not is_optional:
            raise CheckpointError(f"{found.path} holds no checkpoint")
    elif found.writer:
        raise CheckpointError(f"{found.path} has no weights, though {found.writer} saves them")
    elif usability.describes_a_model(found.contents) and not is_optional:
        found.unusable.append(f"{found.path} has a model's configuration, but no weights")


def is_ours(folder: Path) -> bool:
    """Tell our manifest from another trainer's. One that is cut is known by how it starts."""
    if not os.path.isfile(path := folder / NAME):  # which does not raise for a closed folder
        return False
    with suppress(ValueError, TypeError, RecursionError):
        content = load_json(path)
        has_recipe = any(key in content for key in ("recipe", "consumed_samples"))
        return has_recipe or portable_model.recognises(folder)
    return MANIFEST_START.startswith(b"".join(head(path).split())[: len(MANIFEST_START)])


def has_recipe(path: Path) -> bool:
    """Whether it is a checkpoint of the suite's own trainers."""
    return is_ours(path) and not portable_model.recognises(path)


def _with_unlisted(found: Checkpoint, listed: Collection[str]) -> Checkpoint:
    """Name the files that someone has put into a checkpoint of ours."""
    files = {p.relative_to(found.path).as_posix(): p for p in sorted(found.path.rglob("[!.]*"))}
    for name, path in files.items():
        if name != NAME and name not in listed and path.is_file():
            found.others[name] = path
            found.contents.notes.append(f"Not read: {path}, which the manifest leaves out.")
    return found


def _portable_model(folder: Path) -> Checkpoint:
    about, contents = portable_model.read(folder)
    contents.notes.append(f"Saved by {about.framework}, with {about.optimizer or 'no optimizer'}.")
    if about.optimizer:
        contents.values["manifest/optimizer"] = about.optimizer
    found = Checkpoint(folder, contents, PORTABLE_MODEL, verified=len(about.files), about=about)
    return _with_unlisted(found, about.files)


def _ours(folder: Path) -> Checkpoint:
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    contents = Contents()
    if manifest.kind in (PORTABLE, HUGGINGFACE):
        for name in manifest.files:
            if name.endswith(".safetensors") and "/" not in name:
                contents.add(formats.read(folder / name, "safetensors"))
    if manifest.kind == PORTABLE:
        portable.outline(folder, manifest)
    elif manifest.kind == HUGGINGFACE:  # its tensors must be just those of Transformers' class
        shapes = {name: tensor.shape for name, tensor in contents.tensors.items()}
        wanted = huggingface.shapes(manifest.recipe.model)
        if wrong := sorted(name for name, _ in shapes.items() ^ wanted.items()):
            raise CheckpointError(
                f"in {folder}, {wrong[0]} is missing, unexpected or of another shape"
            )
    else:
        shapes = {key: each.shape for key, each in formats.canonical(folder, manifest).items()}
        portable.require_shapes(folder, manifest.recipe, shapes)
        contents = formats.read(folder, manifest.kind)
    others = {}
    for name in manifest.files:
        if (path := folder / name) in contents.files:
            continue
        if "/" not in name and formats.recognise(path) == "pickle":  # Paddle's scheduler and so on
            contents.add(formats.read(path, "pickle"), f"{path.stem}/")
        else:
            others[name] = path
    counts = {"step": manifest.step, "consumed_samples": manifest.consumed_samples}
    counts |= {"scheduler.last_epoch": manifest.schedule["step"]} if manifest.schedule else {}
    scaler = {f"scaler.{key}": value for key, value in (manifest.scaler or {}).items()}
    contents.add(Contents(values={**counts, **scaler}), "manifest/")
    found = Checkpoint(folder, contents, manifest.kind, manifest, others, len(manifest.files))
    return _with_unlisted(found, manifest.files)
