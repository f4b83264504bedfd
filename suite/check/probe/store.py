"""The folder through which whole weights and gradients pass from one run to another.

Each rank leaves the elements that it holds. Of several replicas, only the first is kept.
"""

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
        np.save(opened, np.zeros(0, np.uint8) if held is None else np.packbits(held))
        np.save(opened, values if held is None else values[held])


def take(files: Iterable[Path], shape: Sequence[int]) -> Array | None:
    """Put a tensor together from its files, if it has any."""
    whole = None
    for file in files:
        with file.open("rb") as opened:
            held, values = np.load(opened), np.load(opened)
        if not held.size:
            return np.asarray(values.reshape(shape))
        whole = np.zeros(shape, values.dtype) if whole is None else whole
        whole[np.unpackbits(held, count=whole.size).view(bool).reshape(shape)] = values
    return whole
