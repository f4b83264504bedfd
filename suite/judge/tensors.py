"""Comparing what the ranks hold with what they should hold, shard by shard."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.assertions import describe_gap
from sameloss.common.recording.history import Snapshot
from sameloss.common.recording.state import display_name, kind_of
from sameloss.common.referee.bounds import Bounded
from sameloss.common.state.keys import Kind
from sameloss.suite.results import Difference


class Comparison(NamedTuple):
    """The result of comparing one tensor, at its worst element."""

    difference: Difference
    how: str = ""  # ends a sentence about the tensor; empty if it is within its bound

    def __str__(self) -> str:
        where = f" ({self.difference.where})" if self.difference.where else ""
        return f"{display_name(self.difference.key)}{where} {self.how}"


def exactly(snapshot: Snapshot) -> dict[str, Bounded]:
    return {key: Bounded(value, 0.0) for key, value in snapshot.tensors.items()}


def compare_snapshot(snapshot: Snapshot, expected: Mapping[str, Bounded]) -> list[Comparison]:
    """Return a comparison for each expected tensor that is not identical.

    Finding the rank with the worst element is done only for those that can be reported: all that
    exceed their bound, and the one that is nearest to it.
    """
    found: dict[str, Comparison] = {}
    for key, (value, bound) in expected.items():
        whole = snapshot.tensors.get(key)
        if whole is None or whole.shape != value.shape:
            how = "is missing, or a shard of it is" if whole is None else f"has shape {whole.shape}"
            how = "differs" if whole is not None and kind_of(key) is Kind.RNG else how
            where = "" if whole is None else snapshot.layout.describe(snapshot.shards[key][0][0])
            found[key] = Comparison(Difference(key, snapshot.step, math.inf, 0.0, where), how)
        elif key in snapshot.disagreements:
            found[key] = _worst_shard(snapshot, key, value, bound)
        elif not (whole == value).all():
            found[key] = compare_values(key, snapshot.step, "", whole, value, bound)
            if found[key].how:
                found[key] = _worst_shard(snapshot, key, value, bound)
        elif not np.isfinite(whole).all():
            found[key] = compare_values(key, snapshot.step, "", whole, value, bound)
    if near := [key for key in found if not found[key].how]:
        key = max(near, key=lambda each: found[each].difference.ratio)
        found[key] = _worst_shard(snapshot, key, *expected[key])
    return list(found.values())


def _worst_shard(snapshot: Snapshot, key: str, value: Array, bound: Array | float) -> Comparison:
    compared = (
        compare_values(
            key,
            snapshot.step,
            snapshot.layout.describe(rank),
            values,
            region.cut(value),
            region.cut(bound) if isinstance(bound, np.ndarray) else bound,
        )
        for rank, (_, region, values) in snapshot.shards[key]
        if values.size
    )
    return max(compared, key=lambda each: each.difference.ratio)


def compare_values(
    key: str, step: int, where: str, actual: Array, expected: Array, bound: Array | float
) -> Comparison:
    if actual.shape != expected.shape:
        return Comparison(Difference(key, step, math.inf, 0.0, where), f"has shape {actual.shape}")
    with np.errstate(all="ignore"):
        gap = np.abs(actual.astype(np.float64) - expected)
        worst = int(np.argmax(gap / (bound + 1e-300)))  # argmax takes a NaN for the largest
    allowed = float(bound.flat[worst] if isinstance(bound, np.ndarray) else bound)
    difference = Difference(key, step, float(gap.flat[worst]), allowed, where)
    if difference.ratio <= 1:
        return Comparison(difference)
    if kind_of(key) is Kind.RNG:
        return Comparison(difference, "differs")
    if actual.ndim and not actual.any():
        return Comparison(difference, "is all zeros")
    values = describe_gap(float(actual.flat[worst]), float(expected.flat[worst]), allowed)
    return Comparison(difference, f"{'has an element of' if actual.ndim else 'is'} {values}")
