"""Safetensors files, written and read one tensor at a time.

The `safetensors` package holds all tensors in memory to write them, and a rank's interpreter
need not have it. The tests check these files against it.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.views import numpy_type
from sameloss.common.errors import CheckpointError

# The types that both frameworks hand to NumPy.
CODES = {dtype: code for code, dtype in safetensors.TYPES.items() if not re.match("F[48]", code)}

Outline = Mapping[str, tuple[str, Shape]]


def write(path: Path, outline: Outline, tensors: Iterable[Array]) -> str:
    """Write the tensors that `outline` announces by type and shape. Returns the SHA-256."""
    header, end = {}, 0
    for key, (dtype, shape) in outline.items():
        start, end = end, end + math.prod(shape) * numpy_type(dtype).itemsize
        header[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    digest, stream = hashlib.sha256(text), iter(tensors)
    with path.open("wb") as file:
        file.write(text)
        for key, (dtype, shape) in outline.items():
            values = next(stream)
            if values.shape != shape or values.dtype != numpy_type(dtype):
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
        self._views = safetensors.read_views(path)[0]
        self.outline = {key: (view.dtype, view.shape) for key, view in self._views.items()}

    def __getitem__(self, key: str) -> Array:
        return self._views[key].read().reshape(self._views[key].shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.outline)

    def __len__(self) -> int:
        return len(self.outline)
