"""Reads a folder as the set of its files. One that cannot be read does not stop the others."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.adapters import ADAPTERS
from sameloss.common.checkpoint.adapters.fleet import joining as fleet
from sameloss.common.checkpoint.adapters.rank_files import MODEL, RankFiles
from sameloss.common.checkpoint.formats import dcp, flex, foreign, indexed, safetensors_shards
from sameloss.common.checkpoint.formats.contents import Contents, load_json
from sameloss.common.checkpoint.formats.nesting import Flattener
from sameloss.common.checkpoint.formats.refusals import (
    ForeignFormatError,
    RefusedError,
    foreign_format,
)
from sameloss.common.checkpoint.formats.views import Extent, reading
from sameloss.common.checkpoint.inspection import names, usability
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import CheckpointError

MAX_DEPTH = 32
HAND_WRITTEN = re.compile(r"//|/\*|#|,?\s*[}\]]")  # where a strict parser stops at such JSON


def _read_one(path: Path) -> Contents:
    if kind := formats.recognise(path):
        return formats.read(path, kind)
    if not path.stat().st_size:
        raise CheckpointError(f"{path} is empty")
    foreign.refuse_if_known(path)
    raise CheckpointError(f"{path} is damaged, or of no format that sameloss knows")


def read_json(path: Path) -> Contents:
    with reading(path):
        try:
            saved = load_json(path)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data" and error.doc[error.pos] in "{[":
                raise foreign_format(path, "JSON Lines") from None
            if HAND_WRITTEN.match(error.doc, error.pos):
                raise foreign_format(path, "JSON with comments or trailing commas") from None
            raise
        contents = Flattener(Extent(path, 0, path.stat().st_size), lambda _: None).flatten(saved)
    contents.files[path] = "json"
    return contents


def visible(folder: Path) -> Iterator[Path]:
    return (each for each in folder.iterdir() if not each.name.startswith("."))


def hidden_note(folder: Path) -> list[str]:
    """Name the hidden entries that may hold a checkpoint, such as what a killed save left."""
    found = sorted(
        each.name
        for each in folder.glob(".*")
        if each.is_dir() or (names.CHECKPOINT.fullmatch(each.name) and each.name != dcp.METADATA)
    )
    return [f"Not read, since hidden: {', '.join(found)} in {folder}."] if found else []


def is_checkpoint_file(path: Path) -> bool:
    """Whether it holds tensors or should, by its name or its content."""
    if names.CHECKPOINT.fullmatch(path.name) or names.PART.fullmatch(path.name):
        return True
    if not path.exists():  # a link to nothing
        return bool(names.CHOSEN.search(path.name) or names.WEIGHTS.fullmatch(path.name))
    return os.access(path, os.R_OK) and formats.recognise(path) is not None


def holds_checkpoint(folder: Path) -> bool:
    """Whether there is a checkpoint's file anywhere below it."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(".")]
        shown = (name for name in files if not name.startswith(".") or name == dcp.METADATA)
        if any(is_checkpoint_file(Path(parent, name)) for name in shown):
            return True
    return False


def read_all(root: Path, storage: Storage, without: Collection[Path] = ()) -> Checkpoint:
    """Read a file, or a folder's: then entries get each stem, as in `optimizer/state.0.exp_avg`."""
    reader = _Reader(root, without)
    found, files = reader.found, RankFiles(root, reader.parts, storage)
    if root.is_file():
        reader.parts[root] = _read_one(root)
    else:
        reader.read(root, 0)
    fleet.note_one_rank(files)
    for adapter in () if found.errors or root.is_file() else ADAPTERS:
        try:
            with reading(root):
                adapter(files)
        except CheckpointError as error:
            found.errors.append(error)
    prefixes: set[str] = set()
    for path, part in files.parts.items():
        prefixes.add(prefix := _prefix(path, root, prefixes))
        found.contents.add(part, prefix)
        found.unusable += usability.conflicts_in(path, part)
    found.unusable += files.unusable
    found.unjoined, found.writer = files.unjoined, files.writer
    found.unjoined_weights = [e for e in files.unjoined if e not in files.unjoined_optimizers]
    if not usability.has_flat_weights(found.contents):
        # A joined model holds the values that an emptied one beside it lacks.
        models = {
            p: part for p, part in files.parts.items() if p in files.joined and p.name == MODEL
        }
        judged = models or files.parts
        found.unusable += filter(None, starmap(usability.lacking_values, judged.items()))
    return found


def _prefix(path: Path, root: Path, taken: Collection[str]) -> str:
    name = path.relative_to(root).as_posix()
    stem = re.sub(r"(\.(?!pdopt)[A-Za-z]+)?(\.index\.json)?$", "", name, count=1)
    choices = [f"{stem}/", f"{name}/"]
    if path == root or names.WEIGHTS.fullmatch(name):
        choices.insert(0, "")
    return next((each for each in choices if each not in taken), choices[-1])


class _Reader:
    def __init__(self, root: Path, without: Collection[Path]) -> None:
        self.root, self.found = root, Checkpoint(root)
        self.parts: dict[Path, Contents] = {}
        self._indexes: dict[Path, tuple[Path, Contents | None]] = {}  # by their `single_file`
        self._series: set[tuple[Path, str]] = set()  # parts without an index, by their count
        self._done, self._seen = set(without), {root.resolve()}

    def read(self, folder: Path, depth: int) -> None:
        paths = sorted(visible(folder), key=lambda p: (not indexed.recognises(p), p.is_dir(), p))
        self.found.contents.notes += hidden_note(folder)
        if kind := formats.recognise(folder):
            self._done.update(each for each in paths if _is_shard(each, kind))
            with self._noting_errors(folder):
                self.add(folder, formats.read(folder, kind))
        for path in paths:
            if path not in self._done:
                with self._noting_errors(path):
                    if path.is_dir():
                        self._descend(path, depth + 1)
                    else:
                        self._read_file(path)

    @contextmanager
    def _noting_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ForeignFormatError as error:
            self.found.foreign[path] = error
            self._leave(path)
        except CheckpointError as error:
            self.found.errors.append(error)
        except PermissionError as error:
            reason = f"{error.filename} is not read: there is no permission to"
            self.found.errors.append(RefusedError(reason))

    def _descend(self, folder: Path, depth: int) -> None:
        if (real := folder.resolve()) in self._seen:  # a link back
            return
        if depth > MAX_DEPTH:
            raise RefusedError(f"{folder} is not read: it is over {MAX_DEPTH} folders deep")
        self._seen.add(real)
        is_source = folder.name == "sharded" and formats.recognise(folder) == "shards"
        if is_source and any(folder.parent.glob("*.safetensors")):
            self.found.contents.notes.append(f"Not read: {folder}, from which it was consolidated.")
        elif folder.name != "lost+found":  # only root may list it
            self.read(folder, depth)

    def _read_file(self, path: Path) -> None:
        if not is_checkpoint_file(path):
            self._read_side_file(path)
        elif not path.exists():
            raise CheckpointError(f"{path} is a link to nothing")
        elif indexed.recognises(path):
            self._read_index(path)
        elif part := names.PART.fullmatch(path.name):
            self._read_parts(path, part)
        else:
            contents = _read_one(path)
            self.add(path, contents)
            index, sharded = self._indexes.get(path, (path, None))
            if sharded:
                self.found.unusable += usability.stale_beside(index, sharded, path, contents)

    def _read_side_file(self, path: Path) -> None:
        is_json = path.suffix.lower() == ".json" and path.name not in names.TOKENIZER
        if not (is_json and path.is_file() and os.access(path, os.R_OK)):
            self._leave(path)
            return
        try:
            self.add(path, read_json(path))
        except CheckpointError as error:
            if names.NEEDED_JSON.search(path.name) and not isinstance(error, RefusedError):
                raise
            self._leave(path)

    def _read_index(self, path: Path) -> None:
        single = indexed.single_file(path)
        self._indexes[single] = path, None  # its parts are its own, even if it fails
        contents = formats.read(path, "index")
        self._indexes[single] = path, contents
        self.add(path, contents)

    def _read_parts(self, path: Path, part: re.Match[str]) -> None:
        """Transformers writes the index last, and needs it. DCP's Hugging Face reader does not."""
        stem, number, count, suffix = part.groups()
        single = path.with_name(stem + suffix)
        if single in self._indexes or (single, count) in self._series:
            self._leave(path)  # it is left from an earlier save, or the others have failed
            return
        self._series.add((single, count))
        if int(count) > 1 and path.with_name("config.json").exists():
            raise CheckpointError(f"{single}{indexed.SUFFIX} is missing: the save is unfinished")
        contents, first = Contents(), min(int(number), 1)
        last = max(int(number), first + int(count) - 1)
        for each in range(first, last + 1):
            with reading(file := path.with_name(f"{stem}-{each:05}-of-{count}{suffix}")):
                contents.add_shard(_read_one(file))
        self.add(single, contents)

    def add(self, path: Path, part: Contents) -> None:
        self.parts[path] = part
        self._done.update(part.files)

    def _leave(self, path: Path) -> None:
        self.found.others[path.relative_to(self.root).as_posix()] = path


def _is_shard(file: Path, kind: str) -> bool:
    """Whether the file belongs to the sharded checkpoint that its folder is."""
    if kind == "shards":
        return file.match(safetensors_shards.FILES)
    return bool((dcp if kind == "dcp" else flex).FILE.fullmatch(file.name))
