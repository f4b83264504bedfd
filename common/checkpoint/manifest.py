"""The JSON manifest that every checkpoint of ours has, native or portable."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any

from sameloss.common.errors import CheckpointError
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe

FORMAT = 2
NAME = "manifest.json"
PORTABLE = "portable"
HUGGINGFACE = "huggingface"
PORTABLE_MODEL = "portable model"  # a user's model, which has a manifest of another form
EXTRA = "extra"

Files = dict[str, dict[str, int | str]]  # each file's "bytes" and "sha256"


@dataclass(frozen=True)
class Manifest:
    """Describes a checkpoint: who saved it, how far training had come, and which files it has."""

    kind: str  # "portable", "huggingface", or the name of the native format
    framework: str
    layout: Layout
    recipe: Recipe
    step: int
    consumed_samples: int
    schedule: dict[str, int]
    scaler: dict[str, float] | None = None
    files: Files = field(default_factory=dict)
    device: str = ""  # the kind that it was saved on, if that is known

    def has_generators_for(self, layout: Layout, device: str) -> bool:
        """Whether its generators fit: each is valid only on the saver's rank and device kind."""
        return self.layout.sizes == layout.sizes and self.device in ("", device)

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        # All optimizer implementations keep the same state, so the manifest omits which one ran.
        del content["recipe"]["optimizer"]["implementation"]
        write_json(folder, content)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / NAME
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, text: bytes, path: Path) -> Manifest:
        try:
            content = json.loads(text)
            if content.get("kind") == PORTABLE_MODEL:
                raise CheckpointError(f"{path.parent} is a user's model, for load_portable to read")
            verify_json(path, content, FORMAT)
            content.setdefault("device", "")
            content["layout"] = Layout(**content["layout"])
            content["recipe"] = Recipe.from_dict(content["recipe"])
            manifest = cls(**{each.name: content[each.name] for each in fields(cls)})
            for name, entry in manifest.files.items():
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise ValueError(f"{name} is outside the checkpoint")
                int(entry["bytes"]), str(entry["sha256"])
        except CheckpointError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"no {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(f"{path} is no sameloss manifest ({reason})") from None
        return manifest

    def check_sizes(self, folder: Path) -> None:
        check_sizes(folder, self.files)

    def verify(self, folder: Path) -> None:
        verify(folder, self.files)

    def extra_files(self, folder: Path) -> dict[str, Path]:
        prefix = f"{EXTRA}/"
        return {n.removeprefix(prefix): folder / n for n in self.files if n.startswith(prefix)}


def write_json(folder: Path, content: dict[str, Any]) -> None:
    """Write a manifest of either form, with a checksum of its own."""
    (folder / NAME).write_text(json.dumps(content | {"sha256": digest(content)}, indent=1) + "\n")


def verify_json(path: Path, content: dict[str, Any], newest: int) -> None:
    """Refuse a manifest that is too new or was changed. Its checksum is taken out of `content`."""
    if (version := content["format"]) > newest:
        raise CheckpointError(
            f"{path} has format {version}, but this sameloss reads only up to {newest}"
        )
    if content.pop("sha256") != digest(content):
        raise CheckpointError(f"{path} fails its own checksum")


def digest(content: object) -> str:
    """Hash the parsed content, so that a change of line endings or indentation does no harm."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def check_sizes(folder: Path, files: Files) -> None:
    for name, entry in files.items():
        path = folder / name
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        if (size := path.stat().st_size) != entry["bytes"]:
            how = "truncated" if size < int(entry["bytes"]) else "too long"
            raise CheckpointError(f"{path} is {how}: {size} bytes, not {entry['bytes']}")


def verify(folder: Path, files: Files) -> None:
    check_sizes(folder, files)
    for name, entry in files.items():
        if checksum(folder / name) != entry["sha256"]:
            raise CheckpointError(f"{folder / name} fails its checksum")


def checksum(path: Path) -> str:
    summed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            summed.update(block)
    return summed.hexdigest()


def list_files(folder: Path, known: dict[str, str] | None = None) -> Files:
    """The size and checksum of each file. `known` has the checksums that need no computing."""
    paths = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}
    return {
        name: {"bytes": path.stat().st_size, "sha256": (known or {}).get(name) or checksum(path)}
        for name, path in paths.items()
    }
