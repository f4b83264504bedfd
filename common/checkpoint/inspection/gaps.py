"""How far two tensors of one shape are apart, and whether a usual mistake explains it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import Advance
from sameloss.common.checkpoint.inspection import numbers
from sameloss.common.state.distances import unequal
from sameloss.common.state.dtypes import FRACTION_BITS, HALVES, recast


@dataclass
class Gap:
    differs: bool = False
    largest: float = 0.0  # infinite where only one side is a number
    scales: tuple[float, float] = (0.0, 0.0)  # each side's largest finite magnitude
    has_nan: bool = False
    # Which side may be the other one rounded, and to what type.
    roundings: list[tuple[str, str]] = field(default_factory=list)

    @property
    def relative(self) -> float:
        if not self.differs:
            return 0.0
        return self.largest / self.scales[0] if self.scales[0] else math.inf


def measure(old: StoredTensor, new: StoredTensor, advance: Advance) -> Gap:
    gap, are_floats = Gap(), numbers.is_float(old.dtype) and numbers.is_float(new.dtype)
    if are_floats and "complex" not in old.dtype + new.dtype:
        finer = (("new", old.dtype), ("old", new.dtype))
        gap.roundings = [(side, half) for side, dtype in finer for half in HALVES if dtype != half]
        if old.dtype == new.dtype and old.dtype in HALVES:
            gap.roundings = []
    for a, b in _pairs(old, new):
        advance(a.nbytes + b.nbytes)
        same_bits = old.dtype == new.dtype and _have_same_bits(a, b)
        tops = [numbers.largest(a, old.dtype)]
        tops.append(tops[0] if same_bits else numbers.largest(b, new.dtype))
        if not same_bits or not math.isfinite(tops[0]):
            with np.errstate(all="ignore"):
                tops = _widen(gap, numbers.typed(a, old.dtype), numbers.typed(b, new.dtype), tops)
        gap.scales = max(gap.scales[0], tops[0]), max(gap.scales[1], tops[1])
    return gap


def _have_same_bits(a: Array, b: Array) -> bool:
    kind = "u1" if a.nbytes % 8 else "u8"
    x, y = a.view(kind), b.view(kind)
    return bool(x[0] == y[0]) and np.array_equal(x, y)


def _widen(gap: Gap, a: Array, b: Array, tops: list[float]) -> list[float]:
    """Take one pair of blocks into the gap. Returns their largest finite magnitudes."""
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        if (differs := a != b).any():  # as floats, two large counts could be equal
            gap.differs, apart = True, np.abs(a[differs].astype(float) - b[differs].astype(float))
            gap.largest = max(gap.largest, 1.0, float(apart.max()))
        return tops
    wide = np.result_type(a.dtype, b.dtype, np.float32)
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    if not all(map(math.isfinite, tops)):
        tops = [float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in (a, b)]
        differs = unequal(a, b)
        gap.has_nan |= bool(np.isnan(a[~differs]).any())
        a, b = a[differs], b[differs]
    apart = numbers.largest(a - b, "float") if a.size else 0.0
    if apart:
        gap.differs, gap.largest = True, max(gap.largest, math.inf if math.isnan(apart) else apart)
        gap.roundings = [each for each in gap.roundings if _is_rounded(a, b, *each)]
    return tops


def _is_rounded(old: Array, new: Array, side: str, half: str) -> bool:
    exact, rounded = (old, new) if side == "new" else (new, old)
    zeros = FRACTION_BITS["float32"] - FRACTION_BITS[half]  # the lowest bits that rounding clears
    if (rounded[:64].astype(np.float32).view(np.uint32) % (1 << zeros)).any():
        return False
    return np.array_equal(recast(recast(exact, exact.dtype.name, half), half, "float32"), rounded)


def is_transposed(old: StoredTensor, new: StoredTensor, rtol: float = 0.0) -> bool:
    if len(old.shape) != 2 or old.shape != new.shape[::-1] or not old.size:
        return False
    turned, gap = old.read().reshape(old.shape).T, Gap()
    rows = (
        np.ascontiguousarray(turned[at : at + 64]).reshape(-1) for at in range(0, len(turned), 64)
    )
    for a, b in _aligned(rows, new.blocks()):
        tops = [numbers.largest(a, old.dtype), numbers.largest(b, new.dtype)]
        with np.errstate(all="ignore"):
            tops = _widen(gap, numbers.typed(a, old.dtype), numbers.typed(b, new.dtype), tops)
        gap.scales = max(gap.scales[0], tops[0]), 0.0
    return gap.relative <= rtol


def _pairs(old: StoredTensor, new: StoredTensor) -> Iterator[tuple[Array, Array]]:
    ours, theirs = old.by_region, new.by_region
    if ours.keys() != theirs.keys():
        yield from _aligned(old.blocks(), new.blocks())
        return
    for region, shard in ours.items():
        yield from _aligned(shard.array.blocks(), theirs[region].array.blocks())


def _aligned(left: Iterator[Array], right: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """Cut two streams of as many values into blocks of equal lengths, and read both to the end."""
    b = np.empty(0)
    for a in left:
        while a.size:
            b = b if b.size else next(right)
            count = min(a.size, b.size)
            yield a[:count], b[:count]
            a, b = a[count:], b[count:]
    next(right, None)  # a checksum is checked after the last block
