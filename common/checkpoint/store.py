"""A folder of checkpoints, with a file `latest` that names the newest whole one.

A checkpoint is written to a hidden folder, synced and renamed into place. `latest` changes last,
so a kill at any moment leaves the earlier checkpoints as they were.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint.manifest import Manifest, list_files
from sameloss.common.errors import CheckpointError

LATEST = "latest"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(target: Path) -> Path:
    """The hidden folder in which `target` is written before it is renamed into place."""
    return target.with_name(f".{target.name}.partial")


def displaced(target: Path) -> Path:
    """The hidden folder to which the old `target` moves while it is being replaced."""
    return target.with_name(f".{target.name}.old")


def recover(target: Path) -> None:
    """Undo the first of the two renames that replace `target`, if a kill came between them."""
    if displaced(target).exists() and not target.exists():
        displaced(target).rename(target)


def put_in_place(target: Path) -> None:
    """Sync what was written aside and rename it to `target`, replacing what is there."""
    source, old = aside(target), displaced(target)
    for path in (*source.rglob("*"), source):
        sync(path)
    if target.exists():
        shutil.rmtree(old, ignore_errors=True)
        target.rename(old)
    source.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def begin(self, tag: str) -> None:
        """Make an empty folder to write in, and clear what killed saves left."""
        for leftover in self.root.glob(".*.partial"):
            shutil.rmtree(leftover)
        aside(self.root / tag).mkdir(parents=True)

    def commit(self, tag: str, manifest: Manifest) -> None:
        folder = aside(self.root / tag)
        replace(manifest, files=list_files(folder)).write(folder)
        put_in_place(self.root / tag)
        self.point_at(tag)

    def point_at(self, tag: str) -> None:
        pointer = self.root / f".{LATEST}.new"
        pointer.write_text(tag + "\n")
        sync(pointer)
        pointer.rename(self.root / LATEST)
        sync(self.root)

    def latest(self) -> Path:
        pointer = self.root / LATEST
        if not pointer.is_file():
            raise CheckpointError(f"{pointer} is missing")
        tag = pointer.read_text("utf-8-sig", "replace").strip()
        if not tag.isprintable() or tag not in os.listdir(self.root):
            raise CheckpointError(f"{pointer} points to {tag[:100]!r}, which is not there")
        return self.root / tag

    def newest_first(self) -> list[Path]:
        """Sort by the manifest's step (by name, 10 would precede 2). Unreadable ones come last."""

        def step(folder: Path) -> int:
            with suppress(CheckpointError):
                return Manifest.read(folder).step
            return -1

        folders = [path for path in self.root.glob("[!.]*") if path.is_dir()]
        return sorted(folders, key=lambda folder: (step(folder), folder.name), reverse=True)

    def find(self, tag: str | None) -> tuple[Path | None, list[str]]:
        """Return the checkpoint to load, or None, and the damage found while looking for it.

        Without a `tag`, a damaged checkpoint falls back to an older one. With a `tag`, it does not.
        """
        for old in self.root.glob(".*.old"):
            recover(self.root / old.stem[1:])
        damage: list[str] = []
        for folder in [self.root / tag] if tag else self._candidates(damage):
            try:
                Manifest.read(folder).verify(folder)
                return folder, damage
            except CheckpointError as error:
                damage.append(str(error))
        return None, damage

    def prune(self, keep: int) -> None:
        """Remove all before the last `keep` whole checkpoints. Damaged ones do not count."""
        for folder in list(self._candidates([])):
            if keep == 0:
                folder.rename(aside(folder))
                shutil.rmtree(aside(folder))
            elif self.find(folder.name)[0]:
                keep -= 1

    def _candidates(self, damage: list[str]) -> Iterator[Path]:
        latest = None
        try:
            latest = self.latest()
            yield latest
        except CheckpointError as error:
            damage.append(str(error))
        yield from (folder for folder in self.newest_first() if folder != latest)
