"""The folder through which whole weights and gradients pass from one run to another.

Each rank leaves the elements that it holds. Of several replicas, only the first is kept.
"""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.fingerprints import digest


def folder_of(store: str, what: str, tensor: str) -> Path:
    return Path(store, what, digest(tensor.encode()))


def leave(file: Path, values: Array, held: Array | None) -> None:
    """Store the elements that `held` marks, or all of them."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), file.open("xb") as opened:
        # Plain marks would take as much room as the values do, once there are 32 shards.
        marks = b"" if held is None else zlib.compress(np.packbits(held).tobytes())
        np.save(opened, np.frombuffer(marks, np.uint8))
        np.save(opened, values if held is None else values[held])


def take(files: Iterable[Path], shape: Sequence[int]) -> Array | None:
    """Put a tensor together from its files, if it has any."""
    whole = None
    for file in files:
        with file.open("rb") as opened:
            marks, values = np.load(opened), np.load(opened)
        if not marks.size:
            return np.asarray(values.reshape(shape))
        whole = np.zeros(shape, values.dtype) if whole is None else whole
        held = np.frombuffer(zlib.decompress(marks.tobytes()), np.uint8)
        whole[np.unpackbits(held, count=whole.size).view(bool).reshape(shape)] = values
    return whole
