"""Reads a safetensors file, or one that starts in the middle of a DCP shard."""

import json
import re
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor, head
from sameloss.common.checkpoint.formats.refusals import UnsupportedError
from sameloss.common.checkpoint.formats.views import Extent, View, reading
from sameloss.common.errors import CheckpointError

MAX_HEADER = 100_000_000  # the format's own limit
TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
# What a writer puts in the metadata about itself, and not about the state.
WRITERS_OWN = re.compile(r"format|DCP_\w+")


def recognises(path: Path) -> bool:
    return starts_one(head(path))


def starts_one(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and int.from_bytes(start[:8], "little") <= MAX_HEADER


def read(path: Path) -> Contents:
    views, metadata = read_views(path)
    contents = Contents(files={path: "safetensors"})
    contents.tensors = {name: StoredTensor.of(view) for name, view in views.items()}
    for key, value in sorted(metadata.items()):
        if not WRITERS_OWN.fullmatch(key):
            contents.values[contents.free_name(f"__metadata__.{key}")] = str(value)
    return contents


def read_views(path: Path, offset: int = 0) -> tuple[dict[str, View], dict[str, Any]]:
    """The tensors and the metadata. The tensors must fill the rest of the file exactly."""
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        file.seek(offset)
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, size, MAX_HEADER)))
        metadata, start, end = header.pop("__metadata__", None), offset + 8 + length, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = entry["data_offsets"]
            if first != end or last < first:
                raise ValueError(f"{name} is not where it should be")
            if start + last > size:
                raise CheckpointError(f"{path} is truncated, in {name}")
            end = last
        if start + end != size:
            raise ValueError(f"it has {size} bytes, and its header says {start + end}")
        views = {name: _view(path, start, name, entry) for name, entry in header.items()}
        return views, dict(metadata or {})


def _view(path: Path, start: int, name: str, entry: dict[str, Any]) -> View:
    (first, last), code, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
    if code not in TYPES:
        raise UnsupportedError(f"the safetensors type of {name} is {code!r:.100}")
    if code == "F4":  # two to a byte
        if shape[-1] % 2:
            raise UnsupportedError(f"{name} is of the type F4, with rows that end inside a byte")
        shape = (*shape[:-1], shape[-1] // 2)
    view = View(Extent(path, start + first, last - first), TYPES[code], shape)
    if view.nbytes != last - first:
        raise ValueError(f"{name} has too many bytes")
    return view
