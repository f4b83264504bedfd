"""Reads a state that is cut into several files, by its index: Hugging Face's `weight_map`."""

import json
from pathlib import Path

from sameloss.common.checkpoint.formats import paddle_files, safetensors, torch_file
from sameloss.common.checkpoint.formats.arrays import reading
from sameloss.common.checkpoint.formats.contents import Contents, beside
from sameloss.common.errors import CheckpointError

SUFFIX = ".index.json"


def recognises(path: Path) -> bool:
    """Its keys may come in any order, so it is known by its name, as its loaders know it."""
    return path.name.lower().endswith(SUFFIX) and path.is_file()


def read(path: Path) -> Contents:
    contents = Contents(files={path: "index"})
    places = json.loads(path.read_bytes())["weight_map"]
    parts = {name: _part(beside(path, name)) for name in dict.fromkeys(places.values())}
    for key, name in places.items():
        if key not in parts[name].tensors and key not in parts[name].values:
            raise CheckpointError(f"{path.parent / name} lacks {key}, which its index lists")
    for part in parts.values():
        contents.add(part)
    return contents


def _part(path: Path) -> Contents:
    with reading(path):
        for reader in (safetensors, torch_file, paddle_files):
            if reader.recognises(path):
                contents: Contents = reader.read(path)
                return contents
    raise CheckpointError(f"{path} is damaged: it does not start as a file of tensors does")
