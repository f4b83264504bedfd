"""Reads a folder as the set of its files."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats import indexed
from sameloss.common.checkpoint.formats.arrays import Extent, reading
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.nesting import Flattener
from sameloss.common.errors import CheckpointError

MAX_DEPTH = 6
MAX_JSON = 256 << 20
# The file or folder of the weights. Their names get no prefix, so they match in any format.
WEIGHTS = re.compile(
    r"(pytorch_|adapter_)?model(_state)?(\.(safetensors|bin|pdparams|pth?))?(\.index\.json)?", re.I
)
# A file with such a name that no reader recognises is damaged. Others are just not ours to read.
CHECKPOINT = re.compile(
    r".*\.(pth?|ckpt|safetensors|pdparams|pdopt|pkl|distcp|metadata)"
    r"|.*(model|optim|sched|args|state|sampler|scaler).*\.bin",
    re.I,
)
TOKENIZER = ("tokenizer.json", "vocab.json")  # too long to list value by value
PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")


def read_file(path: Path) -> Contents:
    if kind := formats.recognise(path):
        return formats.read(path, kind)
    if not path.stat().st_size:
        raise CheckpointError(f"{path} is empty")
    raise CheckpointError(f"{path} is damaged, or of no format that sameloss reads")


class Folder:
    """`contents` has each file's entries after its stem, as in `optimizer/state.0.exp_avg`."""

    def __init__(self, root: Path, without: Collection[Path] = ()) -> None:
        self.root, self.contents = root, Contents()
        self.others: dict[str, Path] = {}  # the files that hold no state
        self._prefixes: set[str] = set()
        self._without, self._seen = set(without), {root.resolve()}
        self._read(root, 0)

    def _read(self, folder: Path, depth: int) -> None:
        if kind := formats.recognise(folder):
            self._add(folder, formats.read(folder, kind))
        paths = sorted(visible(folder), key=lambda p: (not indexed.recognises(p), p.is_dir(), p))
        for path in paths:
            name = path.relative_to(self.root).as_posix()
            if path in self.contents.files or path in self._without:
                continue
            if not path.exists():
                raise CheckpointError(f"{path} is a link to nothing")
            if path.is_dir():
                self._descend(path, depth + 1)
            elif part := PART.fullmatch(path.name):
                self._add(folder / f"{part[1]}{part[4]}", _without_index(folder, part))
            elif formats.recognise(path) or CHECKPOINT.fullmatch(path.name):
                self._add(path, read_file(path))
            elif path.is_file() and path.suffix.lower() == ".json" and path.name not in TOKENIZER:
                self._add(path, read_json(path))
            elif path.is_file():
                self.others[name] = path

    def _descend(self, folder: Path, depth: int) -> None:
        if folder.resolve() in self._seen:  # a link back
            return
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{folder} is over {MAX_DEPTH} folders deep: name one checkpoint")
        self._seen.add(folder.resolve())
        is_consolidated = any(each.parent == folder.parent for each in self.contents.files)
        if folder.name == "sharded" and is_consolidated and formats.recognise(folder) == "shards":
            self.contents.notes.append(f"Not read: {folder}, from which it was consolidated.")
        else:
            self._read(folder, depth)

    def _add(self, path: Path, part: Contents) -> None:
        name = path.relative_to(self.root).as_posix()
        stem = re.sub(r"(\.(?!pdopt)[A-Za-z]+)?(\.index\.json)?$", "", name, count=1)
        is_weights = path == self.root or WEIGHTS.fullmatch(name)
        choices = [""] * bool(is_weights) + [f"{stem}/", f"{name}/"]
        prefix = next((each for each in choices if each not in self._prefixes), choices[-1])
        self._prefixes.add(prefix)
        self.contents.add(part, prefix)


def visible(folder: Path) -> Iterator[Path]:
    return (each for each in folder.iterdir() if not each.name.startswith("."))


def _without_index(folder: Path, part: re.Match[str]) -> Contents:
    """Transformers writes the index last, and needs it. DCP's Hugging Face reader does not."""
    stem, _, count, suffix = part.groups()
    if int(count) > 1 and (folder / "config.json").exists():
        index = folder / f"{stem}{suffix}{indexed.SUFFIX}"
        if index.exists():  # the part is left from an earlier save
            return Contents(notes=[f"Not read: {folder / part[0]}, which the index leaves out."])
        raise CheckpointError(f"{index} is missing: the save is unfinished")
    contents = Contents()
    for number in range(1, max(int(count), int(part[2])) + 1):
        with reading(path := folder / f"{stem}-{number:05}-of-{count}{suffix}"):
            contents.add(read_file(path))
    return contents


def read_json(path: Path) -> Contents:
    if (size := path.stat().st_size) > MAX_JSON:
        raise CheckpointError(f"{path} is larger than {MAX_JSON >> 20} MiB")
    with reading(path):
        saved = json.loads(path.read_bytes())
        contents = Flattener(Extent(path, 0, size), lambda _: None).flatten(saved)
    contents.files[path] = "json"
    return contents
