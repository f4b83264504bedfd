"""Array types, and the seeded generator behind all data and weights."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Tensors = dict[str, Array]


def generator(seed: int, purpose: str) -> np.random.RandomState:
    # RandomState's streams are frozen, so interpreters with different NumPy versions agree.
    return np.random.RandomState([seed, zlib.crc32(purpose.encode())])


def largest(values: Array) -> float:
    return float(np.max(np.abs(values), initial=0))
