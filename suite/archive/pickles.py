"""Checks every pickle in an archived checkpoint, before a framework runs it.

Our own readers allow any name, since they call nothing. A framework calls what a pickle names,
so these lists have only the names that its checkpoints need.
"""

import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats.unpickling import Window, unpickle
from sameloss.common.checkpoint.formats.views import reading
from sameloss.common.errors import CheckpointError

TORCH = re.compile(
    r"torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|_MEM_FORMAT_ENCODING|(Bytes|Chunk|Tensor)StorageMetadata)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo|pathlib(\._local)?\.PosixPath"
    r"|torch\.(Size|serialization\._get_layout|_utils\._rebuild_tensor_v2)"
    r"|torch\.(Float|Half|BFloat16|Long|Byte)Storage|torch\.(float32|b?float16|int64|uint8)"
)
PADDLE = re.compile(
    r"paddle\.distributed\.(flex_checkpoint\.dcp|checkpoint)\.metadata\."
    r"(Metadata|LocalTensorMetadata|LocalTensorIndex)|paddle\.base\.libpaddle\.GeneratorState"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))"
)


def require_allowed(kind: str, files: Mapping[str, bytes], source: Path) -> None:
    """Raise CheckpointError unless the framework would run nothing but what is allowed."""
    if kind not in ("dcp", "flex", "fleet"):
        raise CheckpointError(f"{source} is refused: it holds no native checkpoint")
    with reading(source):
        (_check_dcp if kind == "dcp" else _check_paddle)(files, source)


def _check_dcp(files: Mapping[str, bytes], source: Path) -> None:
    for name in files:
        if not re.fullmatch(r"manifest\.json|\.metadata|__\d+_\d+\.distcp", name):
            raise CheckpointError(f"{source} is refused: DCP writes no file called {name}")
    metadata = _read(files[".metadata"], TORCH, source / ".metadata")
    for stored in (each.state for each in metadata.state["storage_data"].values()):
        name, start, length = (stored[key] for key in ("relative_path", "offset", "length"))
        if name not in files or stored.get("transform_descriptors") or min(start, length) < 0:
            raise CheckpointError(f"{source} is refused: its metadata points outside its files")
        _check_saved_by_torch(files[name][start : start + length], source / name)


def _check_saved_by_torch(item: bytes, source: Path) -> None:
    """DCP keeps each value as `torch.save` writes it: a zip, with a pickle in it."""
    members = zipfile.ZipFile(io.BytesIO(item))
    # Torch unpickles what does not start as a zip, and would not skip bytes before one as we do.
    if not item.startswith(b"PK\x03\x04") or min(m.header_offset for m in members.filelist):
        raise CheckpointError(f"{source} is refused: a value in it is no zip of `torch.save`")
    for member in members.filelist:
        name = member.filename.partition("/")[2].lower()
        if member.compress_type != zipfile.ZIP_STORED or (
            name.endswith(".pkl") and name != "data.pkl"
        ):
            raise CheckpointError(f"{source} is refused: a value in it holds {name[:100]!r}")
        if name == "data.pkl":
            _read(members.read(member), TORCH, source)


def _check_paddle(files: Mapping[str, bytes], source: Path) -> None:
    for name, content in files.items():
        if re.fullmatch(r"manifest\.json|rank-\d+\.index\.json", name):
            continue
        read = _read(content, PADDLE, source / name)
        pickles = {each for each in files if not each.endswith(".json")}
        if "metadata" in name and not set(read.state["storage_metadata"].values()) <= pickles:
            raise CheckpointError(f"{source} is refused: its metadata points outside its files")


def _read(content: bytes, allowed: re.Pattern[str], source: Path) -> Any:
    return unpickle(Window(io.BytesIO(content)), source, allowed)
