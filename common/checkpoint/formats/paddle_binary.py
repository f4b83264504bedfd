"""Reads Paddle's binary tensors: `.pdiparams` of `paddle.jit.save`, and `use_binary_format`."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor, head
from sameloss.common.checkpoint.formats.refusals import UnsupportedError
from sameloss.common.checkpoint.formats.unpickling import Window
from sameloss.common.checkpoint.formats.views import Extent, View

# Before each tensor: two versions and a count of LoD levels, all 0, and its description's length.
PREFIX = struct.Struct("<16sI")
TYPES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), 20)),
    32: "float8_e4m3fn",
    33: "float8_e5m2",
}
NOTE = (
    "Paddle's binary format has no names and no count, so its tensors are numbered, "
    "and a cut between two of them is not seen."
)


def recognises(path: Path) -> bool:
    return bool(re.match(rb"\0{16}[^\0]\0{3}\x08", head(path)))


def read(path: Path) -> Contents:
    contents = Contents(files={path: "Paddle's binary"}, notes=[NOTE])
    with path.open("rb") as file:
        window = Window(file)
        while window.at < window.end:
            zeros, length = PREFIX.unpack(window.read(PREFIX.size))
            if any(zeros) or length > 1024:
                raise ValueError("a tensor does not start where it should")
            dtype, shape = _described(window.read(length))
            view = View(Extent(path, window.at, window.end - window.at), dtype, shape)
            view = replace(view, extent=Extent(path, window.at, view.nbytes))
            contents.tensors[str(len(contents.tensors))] = StoredTensor.of(view)
            window.seek(view.nbytes, io.SEEK_CUR)
    return contents


def _described(description: bytes) -> tuple[str, tuple[int, ...]]:
    """A protobuf message of varints, each after its tag: the type, and then every axis."""
    code, *shape = list(_varints(description))[1::2]
    if code not in TYPES:
        raise UnsupportedError(f"a tensor has Paddle's type number {code}")
    return TYPES[code], tuple(shape)


def _varints(raw: bytes) -> Iterator[int]:
    for digits in re.findall(rb"[\x80-\xff]*[\x00-\x7f]", raw):
        yield sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))
