"""Brings the losses of two layouts to one scale.

A trainer may sum or average its loss over ranks and over micro-batches. The hooks see only each
backward pass's share, so the same loss may show as a multiple that the two layouts explain.
"""

import math
from dataclasses import replace
from fractions import Fraction

from sameloss.suite.check.recording import Ranks, Recording


def factor(run: Recording, reference: Recording, rtol: float) -> Fraction:
    """Find the multiple that makes the run's first loss that of the reference, or else 1."""
    number = run.numbers[0]
    if number not in reference.entries:
        return Fraction(1)
    ours, theirs = run.steps[0].loss, reference.by_number[number].loss
    counts = [_shares(each.entries[number]) for each in (run, reference)]
    if counts[0] == counts[1]:
        return Fraction(1)
    divisors = _divisors(math.prod(counts[0]) * math.prod(counts[1]))
    factors = sorted({Fraction(a, b) for a in divisors for b in divisors}, key=_height)
    fitting = (each for each in factors if math.isclose(ours * each, theirs, rel_tol=rtol))
    return next(fitting, Fraction(1))


def scaled(run: Recording, by: Fraction) -> Recording:
    """Multiply each loss."""
    entries = {
        number: {r: replace(e, losses=[x * by for x in e.losses]) for r, e in ranks.items()}
        for number, ranks in run.entries.items()
    }
    return run if by == 1 else replace(run, entries=entries)


def _shares(ranks: Ranks) -> tuple[int, int]:
    """Count the ranks that have a loss, and the micro-batches of one."""
    with_loss = [entry for entry in ranks.values() if entry.losses]
    return len(with_loss), max(len(with_loss[0].losses), len(with_loss[0].micro_batches))


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return [*small, *(number // each for each in small)]


def _height(fraction: Fraction) -> int:
    return fraction.numerator * fraction.denominator
