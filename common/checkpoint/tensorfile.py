"""Safetensors files, written and read one tensor at a time.

The `safetensors` package holds all tensors in memory to write them, and a rank's interpreter
need not have it. The tests check these files against it.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.errors import CheckpointError

CODES = {"float32": "F32", "int64": "I64"}
# The types that NumPy lacks, which others' files may hold, are read as raw bits.
_TYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iuf" for size in (2, 4, 8)
}
_TYPES |= {code: np.dtype("u1") for code in ("U8", "I8", "BOOL", "F8_E4M3", "F8_E5M2")}
_TYPES["BF16"] = np.dtype("u2")
MAX_HEADER = 100_000_000  # the format's own limit

Outline = Mapping[str, tuple[str, Shape]]


def write(path: Path, outline: Outline, tensors: Iterable[Array]) -> str:
    """Write the tensors that `outline` announces by type and shape. Returns the SHA-256."""
    header, end = {}, 0
    for key, (dtype, shape) in outline.items():
        start, end = end, end + math.prod(shape) * _TYPES[CODES[dtype]].itemsize
        header[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    digest, stream = hashlib.sha256(text), iter(tensors)
    with path.open("wb") as file:
        file.write(text)
        for key, (dtype, shape) in outline.items():
            values = next(stream)
            if values.shape != shape or values.dtype != dtype:
                raise CheckpointError(
                    f"{key} is {values.dtype}{list(values.shape)}, not {dtype}{list(shape)}"
                )
            raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
            digest.update(raw)
            file.write(raw)
            del values, raw  # free this tensor before the next one is made
    return digest.hexdigest()


class TensorFile(Mapping[str, Array]):
    """A safetensors file as a mapping. Each tensor is read only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outline: dict[str, tuple[str, Shape]] = {}
        self._starts: dict[str, int] = {}
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            text = file.read(min(length, size, MAX_HEADER))
        try:
            for key, entry in json.loads(text).items():
                if key == "__metadata__":
                    continue
                dtype, shape = _TYPES[entry["dtype"]], tuple(map(int, entry["shape"]))
                start, stop = (8 + length + edge for edge in entry["data_offsets"])
                if (
                    stop - start != math.prod(shape) * dtype.itemsize
                    or not 0 < start <= stop <= size
                ):
                    raise ValueError(f"{key} lies outside it")
                self.outline[key], self._starts[key] = (str(dtype), shape), start
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{path} is no whole safetensors file ({error})") from None

    def __getitem__(self, key: str) -> Array:
        dtype, shape = self.outline[key]
        values = np.fromfile(self.path, dtype, math.prod(shape), offset=self._starts[key])
        return values.reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.outline)

    def __len__(self) -> int:
        return len(self.outline)
