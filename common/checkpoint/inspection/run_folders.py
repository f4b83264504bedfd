"""Sorts a run's folder into its checkpoints: the numbered ones, and others such as `best`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats.contents import head
from sameloss.common.checkpoint.inspection import names
from sameloss.common.checkpoint.inspection.folders import (
    hidden_note,
    holds_checkpoint,
    is_checkpoint_file,
    visible,
)
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.opening import is_ours, open_checkpoint
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.checkpoint.store import LATEST
from sameloss.common.errors import CheckpointError

POINTERS = (LATEST, "latest_checkpointed_iteration.txt")  # the second is Megatron's and verl's
SAVED = re.compile(r"\.(pth?|ckpt|safetensors|pdparams|pdopt|bin|tar)$", re.I)


@dataclass(frozen=True)
class Member:
    """One checkpoint of a run."""

    name: str  # below the run's folder; "." for the files that lie in the folder itself
    path: Path
    is_numbered: bool = False
    without: frozenset[Path] = frozenset()  # what is in `path`, but belongs to other members

    def open(self, storage: Storage | None = None) -> Checkpoint:
        return open_checkpoint(self.path, storage, self.without, is_optional=not self.is_numbered)


@dataclass
class Run:
    path: Path
    members: list[Member] = field(default_factory=list)  # the numbered ones first, in order
    others: list[Path] = field(default_factory=list)  # files and folders with no checkpoint
    latest: Path | None = None
    damage: list[str] = field(default_factory=list)  # of the file `latest`
    notes: list[str] = field(default_factory=list)

    def chosen(self) -> Member:
        """The checkpoint that stands for the run: the one that `latest` names, or the only one."""
        if self.damage:
            raise CheckpointError(self.damage[0])
        found = [each for each in self.members if each.path == self.latest] or self.members
        if len(found) > 1:
            example = max(reversed(found), key=lambda each: each.is_numbered).path
            raise CheckpointError(f"{self.path} holds several checkpoints: name one, as {example}")
        return found[0]


def open_run(path: Path) -> Run | None:
    """List a run's checkpoints. Return None if the path is one checkpoint itself."""
    if not path.is_dir() or is_ours(path) or formats.recognise(path):
        return None
    entries = sorted(visible(path), key=_by_number)
    numbered = _numbered(path, entries)
    pointer = next((path / name for name in POINTERS if _is_pointer(path / name)), None)
    if not numbered and (not pointer or holds_checkpoint(path)):
        return None
    run = Run(path, notes=hidden_note(path))
    run.members = [
        Member(each.name, each, bool(names.NUMBERED.search(each.name))) for each in numbered
    ]
    taken = set(numbered)
    if pointer:
        taken.add(pointer)
        try:
            run.latest = _target(pointer, entries)
        except CheckpointError as error:
            run.damage.append(str(error))
    rest = [each for each in entries if each not in taken]
    folders, files = [e for e in rest if e.is_dir()], [e for e in rest if not e.is_dir()]
    if any(map(is_checkpoint_file, files)):
        run.members.append(Member(".", path, without=frozenset((*taken, *folders))))
    else:
        run.others += files
    for folder in folders:
        if holds_checkpoint(folder):
            run.members.append(Member(folder.name, folder))
        else:
            run.others.append(folder)
    return run if run.members or run.damage else None


def _numbered(path: Path, entries: list[Path]) -> list[Path]:
    """A folder with no checkpoint in it is an unfinished save only if it is named like a save."""
    named = [each for each in entries if names.NUMBERED.search(each.name)]
    # Fleet's ranks are joined, which needs their files together.
    named = [e for e in named if not (e.match("*.pd*") and names.RANK_FILE.search(e.name))]
    saved = {e for e in named if (holds_checkpoint(e) if e.is_dir() else SAVED.search(e.name))}
    patterns = {_pattern(each) for each in saved}
    saved.update(
        each
        for each in named
        if each.is_dir() and (_pattern(each) in patterns or names.CHOSEN.search(each.name))
    )
    # Any checkpoint of ours counts, whatever its tag.
    found = [each for each in entries if each in saved or (each.name != LATEST and is_ours(each))]
    if (path / "trainer_state.json").exists() or (path / "random_states_0.pkl").exists():
        return [each for each in found if not each.name.startswith("global_step")]
    return found


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _is_pointer(latest: Path) -> bool:
    """Some trainers give this name to a checkpoint itself."""
    if latest.is_symlink():
        return not latest.exists() or latest.resolve().parent == latest.parent.resolve()
    return latest.is_file() and not formats.recognise(latest)


def _target(pointer: Path, entries: list[Path]) -> Path:
    """What a link or a line of text names: an entry, its stem or its number."""
    if pointer.is_symlink():
        text = str(pointer.readlink())
    else:
        text = head(pointer, 4096).decode("utf-8-sig", "replace").strip()
    folder, parts = pointer.parent, Path(text).parts
    by_name = {each.stem: each for each in entries} | {each.name: each for each in entries}
    del by_name[pointer.name]
    # The start of a full path is out of date once the run has moved.
    for at, name in enumerate(parts):
        if name in by_name and os.path.exists(by_name[name].joinpath(*parts[at + 1 :])):
            return by_name[name]
    if parts and os.path.exists(folder / text):
        return folder / text
    if text.isdecimal():
        for each in entries:
            if names.NUMBERED.search(each.name) and (0, int(text)) in _by_number(each):
                return each
    raise CheckpointError(f"{pointer} points to {text[:100]!r}, which is not there")


def _by_number(path: Path) -> list[tuple[int, int | str]]:
    parts = re.split(r"(\d+)", path.name.lower())
    return [(0, int(each)) if each.isdecimal() else (1, each) for each in parts]
