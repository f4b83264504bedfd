"""Reads a state that is cut into several files, by its index: Hugging Face's `weight_map`."""

import re
from pathlib import Path

from sameloss.common.checkpoint.formats import foreign, paddle_files, safetensors, torch_file
from sameloss.common.checkpoint.formats.contents import MAX_JSON, Contents, beside, head, load_json
from sameloss.common.checkpoint.formats.views import reading
from sameloss.common.errors import CheckpointError

SUFFIX = ".index.json"
NAME = re.compile(r"(?P<stem>.*?)(?P<suffix>\.\w+)?\.index(?P<variant>\.\w+)?\.json", re.I)
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pdparams", ".pdopt")


def recognises(path: Path) -> bool:
    """Whether it is a loader's index. Other things have indexes, so an unusual one is opened."""
    if not ((name := NAME.fullmatch(path.name)) and path.is_file()):
        return False
    is_usual = (name["suffix"] or "").lower() in TENSOR_SUFFIXES
    return is_usual or b'"weight_map"' in head(path, min(path.stat().st_size, MAX_JSON))


def single_file(index: Path) -> Path:
    """Where the same state would be if it were not cut into several files."""
    return index.with_name(NAME.sub(r"\g<stem>\g<variant>\g<suffix>", index.name))


def read(path: Path) -> Contents:
    contents = Contents(files={path: "index"})
    places = load_json(path)["weight_map"]
    parts = {name: _part(beside(path, name)) for name in dict.fromkeys(places.values())}
    for key, name in places.items():
        if key not in parts[name].tensors and key not in parts[name].values:
            raise CheckpointError(f"{path.parent / name} lacks {key}, which its index lists")
    holders: dict[str, str] = dict(places)
    for name, part in parts.items():
        for key in [key for key in part.tensors if holders.setdefault(key, name) != name]:
            copy, listed = part.tensors.pop(key), parts[holders[key]].tensors.get(key)
            if not (listed and listed.has_same_bits(copy)):
                part.tensors[f"{key}@{name}"] = copy
                contents.conflicts.append(f"{key} is in both {holders[key]} and {name}")
    for part in parts.values():
        contents.add_shard(part)
    return contents


def _part(path: Path) -> Contents:
    with reading(path):
        for reader in (safetensors, torch_file, paddle_files, foreign):
            if reader.recognises(path):
                contents: Contents = reader.read(path)
                return contents
    foreign.refuse_if_known(path)
    raise CheckpointError(f"{path} is damaged: it does not start as a file of tensors does")
