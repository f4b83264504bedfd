"""Opens whatever is at a path: a file, one checkpoint's folder, or a folder of checkpoints."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sameloss.common.checkpoint import formats, huggingface, portable, portable_model
from sameloss.common.checkpoint.formats import dcp, flex
from sameloss.common.checkpoint.formats.arrays import BLOCK
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.inspection import trainers
from sameloss.common.checkpoint.inspection.folders import Folder, read_file, visible
from sameloss.common.checkpoint.inspection.kinds import has_weights
from sameloss.common.checkpoint.manifest import (
    HUGGINGFACE,
    NAME,
    PORTABLE,
    PORTABLE_MODEL,
    Manifest,
)
from sameloss.common.checkpoint.store import LATEST, Store
from sameloss.common.errors import CheckpointError

# The name of one of a run's checkpoints. A bare number, as in `optimizer_0`, is more often a rank.
NUMBERED = re.compile(
    r"(step|epoch|iter|iteration|update)s?[-_=]?\d|^(tmp-)?(checkpoint|ckpt|save)[-_=]?\d|^\d+$"
    r"|\.ckpt$",
    re.I,
)


@dataclass
class Checkpoint:
    path: Path
    contents: Contents
    writer: str = ""  # the trainer, or the kind in our manifest
    manifest: Manifest | None = None
    others: dict[str, Path] = field(default_factory=dict)  # the files that hold no state
    verified: int = 0  # how many files matched the checksums of our manifest

    @property
    def format(self) -> str:
        if self.manifest:
            return self.manifest.kind
        kinds = ", ".join(k for k in dict.fromkeys(self.contents.files.values()) if k != "json")
        return f"{self.writer} ({kinds})" if self.writer else kinds

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.contents.tensors.values())


def open_checkpoint(path: Path, without: Collection[Path] = ()) -> Checkpoint:
    """List it and check its structure. Only our manifest's checksums are checked at once."""
    # Once this is freed, glibc keeps a heap of its size. Otherwise it gives back each block's
    # memory, and faulting that in again takes longer than the reading.
    np.empty(16 * BLOCK, np.uint8)
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    if path.is_file():
        is_part = dcp.FILE.fullmatch(path.name) or flex.FILE.fullmatch(path.name)
        if is_part and formats.recognise(path.parent):
            return open_checkpoint(path.parent)
        return Checkpoint(path, read_file(path))
    if not path.is_dir():
        raise CheckpointError(f"{path} is neither a file nor a folder")
    if not any(path.iterdir()):
        raise CheckpointError(f"{path} is empty")
    if portable_model.recognises(path):
        return _portable_model(path)
    if is_ours(path):
        return _ours(path)
    folder = Folder(path, without)
    writer = trainers.writer_of(path, folder.contents)
    if set(folder.contents.files.values()) <= {"json"}:
        raise CheckpointError(f"{path} holds no checkpoint")
    if writer and not has_weights(folder.contents):
        raise CheckpointError(f"{path} has no weights, though {writer} saves them")
    return Checkpoint(path, folder.contents, writer, None, folder.others)


def members_of(path: Path) -> list[Path]:
    """The checkpoints in a run's folder, in numeric order. There are none if it is one itself."""
    if not path.is_dir() or is_ours(path) or formats.recognise(path):
        return []
    members = [
        each
        for each in visible(path)
        if (NUMBERED.search(each.name) and (each.is_dir() or _is_saved(each))) or is_ours(each)
    ]
    if (path / "trainer_state.json").exists() or (path / "random_states_0.pkl").exists():
        members = [each for each in members if not each.name.startswith("global_step")]
    return sorted(members, key=_by_number)


def latest_of(path: Path) -> Path | None:
    return Store(path).latest() if (path / LATEST).is_file() else None


def _is_saved(file: Path) -> bool:
    return bool(re.search(r"\.(pth?|ckpt|safetensors|pdparams|pdopt|bin|tar)$", file.name, re.I))


def _by_number(path: Path) -> list[tuple[int, int | str]]:
    parts = re.split(r"(\d+)", path.name.lower())
    return [(0, int(each)) if each.isdecimal() else (1, each) for each in parts]


def is_ours(folder: Path) -> bool:
    """Tell our manifest from another trainer's. Invalid JSON counts as ours, and as damaged."""
    if not (folder / NAME).is_file():
        return False
    with suppress(ValueError, TypeError, RecursionError):
        content = json.loads((folder / NAME).read_bytes())
        has_recipe = any(key in content for key in ("recipe", "consumed_samples"))
        return has_recipe or portable_model.recognises(folder)
    return True


def _portable_model(folder: Path) -> Checkpoint:
    about, contents = portable_model.read(folder)
    contents.notes.append(f"Saved by {about.framework}, with {about.optimizer or 'no optimizer'}.")
    if about.optimizer:
        contents.values["manifest/optimizer"] = about.optimizer
    return Checkpoint(folder, contents, PORTABLE_MODEL, verified=len(about.files))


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
    return Checkpoint(folder, contents, manifest.kind, manifest, others, len(manifest.files))
