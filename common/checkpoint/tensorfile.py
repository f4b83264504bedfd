"""Safetensors files, written and read one tensor at a time.

The `safetensors` package holds all tensors in memory to write them, and a rank's interpreter
need not have it. The tests check these files against it.
"""

import hashlib
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import Advance, blocks_of, numpy_type
from sameloss.common.errors import CheckpointError

ALL_CODES = {dtype: code for code, dtype in safetensors.TYPES.items() if code != "F4"}
# The types that both frameworks hand to NumPy.
CODES = {dtype: code for dtype, code in ALL_CODES.items() if not code.startswith("F8")}
MOST_WAITING = 8  # blocks that are written, and not hashed yet

Outline = Mapping[str, tuple[str, Shape]]


def write(path: Path, outline: Outline, tensors: Iterable[Array]) -> str:
    """Write the tensors that `outline` announces by type and shape. Returns the SHA-256."""

    def blocks() -> Iterator[Array]:
        stream = iter(tensors)
        for key, (dtype, shape) in outline.items():
            values = next(stream)
            if values.shape != shape or values.dtype != numpy_type(dtype):
                raise CheckpointError(
                    f"{key} is {values.dtype}{list(values.shape)}, not {dtype}{list(shape)}"
                )
            yield from blocks_of(values)
            del values  # free this tensor before the next one is made

    return _write(path, _header(outline, {}), blocks())


def write_stored(
    path: Path, tensors: Mapping[str, StoredTensor], advance: Advance = lambda _: None
) -> str:
    """Copy whole tensors from where they are, block by block. Returns the SHA-256."""
    return _write(path, _header(_outline(tensors), {}), _blocks(tensors, advance))


def write_for_torch(path: Path, tensors: Mapping[str, StoredTensor], advance: Advance) -> None:
    """Do the same with the metadata that `from_pretrained` asks for, and no checksum."""
    with path.open("wb") as file:
        file.write(_header(_outline(tensors), {"format": "pt"}))
        file.writelines(block.view(np.uint8).data for block in _blocks(tensors, advance))


def _outline(tensors: Mapping[str, StoredTensor]) -> Outline:
    return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}


def _blocks(tensors: Mapping[str, StoredTensor], advance: Advance) -> Iterator[Array]:
    for tensor in tensors.values():
        for block in tensor.blocks():
            advance(block.nbytes)
            yield block
            del block  # which may be a view of its whole tensor


def _header(outline: Outline, metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for key, (dtype, shape) in outline.items():
        start, end = end, end + math.prod(shape) * numpy_type(dtype).itemsize
        header[key] = {"dtype": ALL_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write(path: Path, header: bytes, blocks: Iterable[Array]) -> str:
    """Hashing takes longest, and releases the GIL. So it runs beside the reading and writing."""
    digest, waiting = hashlib.sha256(header), deque[Future[None]]()
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        file.write(header)
        for block in blocks:
            raw = block.tobytes()  # a copy, since a view would keep its whole tensor in memory
            waiting.append(hasher.submit(digest.update, raw))
            file.write(raw)
            if len(waiting) > MOST_WAITING:
                waiting.popleft().result()
            del block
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
