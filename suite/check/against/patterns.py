"""Recognises the usual mistakes of parallel training in the values that differ.

Each function returns a sentence only if the numbers bear it out.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.distances import distance, size
from sameloss.common.state.dtypes import EPSILONS
from sameloss.common.wording import abridged
from sameloss.suite.check.against import layouts
from sameloss.suite.check.against.gradients import is_clipped, moment_of
from sameloss.suite.check.against.places import (
    BATCH,
    CLIP,
    GRADIENT,
    LOSS,
    OUTPUT,
    START,
    UPDATE,
    Place,
    TracedStep,
)
from sameloss.suite.check.against.replicas import copies
from sameloss.suite.check.against.values import CLEAR, NEAR, factor_of
from sameloss.suite.check.probe.trace import AFTER, BEFORE, Trace

SIDES = ("original", "port")
MOST_LISTED = 8
UNSEEN_CLIP = "A clip that is written by hand has scaled all gradients alike. That was taken out."


def found(step: TracedStep, place: Place, rearranged: Sequence[Place]) -> list[str]:
    """Word the patterns at the first place that differs. `rearranged` has those before it that
    count as laid out otherwise."""
    if place.stage in layouts.FORWARD:
        return list(_activation(step, place, rearranged))
    if place.stage in (LOSS, GRADIENT, CLIP):
        causes = [*_labels(step), *_own_norm(step, place)]
        if place.stage == LOSS:
            return causes or list(_factor(step, next(step.gradients(), place)))
        if place.stage == CLIP:
            return causes or list(_clip(step))
        causes = causes or [*_replicas(step, place)] or [*_factor(step, place), *_coarse(step)]
        return causes + ([UNSEEN_CLIP] if step.backward.unseen_clip else [])
    return [*_replicas(step, place), *(_update(step, place) if place.stage == UPDATE else ())]


def on_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > MOST_LISTED:
        return f"ranks {abridged(ranks, MOST_LISTED - 1)}"
    return (
        f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
        if ranks[1:]
        else f"rank {ranks[0]}"
    )


def _activation(step: TracedStep, place: Place, rearranged: Sequence[Place]) -> Iterator[str]:
    if not (values := place.values):
        return
    tables = [part.flat for part, _ in values.parts]
    are_same = all(np.array_equal(each, tables[0]) for each in tables)
    if place.stage == BATCH:
        ours = place.calls.original.enters.values[0].columns if place.calls else []
        if tables[1:] and are_same and values.parts[0][0].rows < sum(each.rows for each in ours):
            yield "All the port's ranks have the same samples."
        return
    if count := values.shares(place.bound):
        yield f"The values of {count} ranks add up to the original's: they were never summed."
    elif (factor := factor_of(values.ours, values.theirs, place.bound) or 1) != 1:
        yield f"It is {_times(factor)} times the original's."
    elif rearranged and layouts.is_partial(last := rearranged[-1]):
        still = "" if are_same else ", and the ranks still differ here"
        yield f"The output of `{last.names[1]}` is right once it is summed over the ranks{still}."
    if place.stage == OUTPUT and step.is_pooled:
        yield from _batch_statistics(step, place)


def _batch_statistics(step: TracedStep, place: Place) -> Iterator[str]:
    splits = [len(each.ranks) * each.passes for each in (step.original, step.port)]
    layers = step.original.layers[place.names[0]], step.port.layers[place.names[1]]
    local = [each for each in layers if each.kind.startswith("BatchNorm")]
    if splits[0] != splits[1] and local and all(each.settings.get("training") for each in local):
        yield "A BatchNorm takes its statistics from one rank's micro-batch, and the splits differ."


def _replicas(step: TracedStep, place: Place) -> Iterator[str]:
    trace, name = step.port, place.names[1]
    moment = moment_of(trace, place.moment, name)
    if place.stage == GRADIENT:
        pairs = [each for each in step.backward.judged[1] if each[0] == place.names[0]]
        ours, names = step.backward.of(place.names)[0][0], [theirs for _, theirs in pairs]
        own = [g for each in pairs for g in step.backward.of(each)[1] if g is not None]
        if own[1:] and place.size > CLEAR * place.bound:
            ranks = sorted({rank for each in names for rank in trace.tensors[each].ranks})
            who = f"The gradients of {' and '.join(f'`{n}`' for n in names)}"
            who = who if names[1:] else "The gradients of its replicas"
            who += f" on {on_ranks(ranks)}" if trace.ranks[1:] else ""
            if outcome := _unreduced(ours, own, place.bound):
                yield f"{who} {outcome}."
                return
    sides = zip(SIDES, (step.original, trace), place.names, strict=True)
    for side, each, own_name in sides:
        replicas = each.replicas.get(moment, {}).get(own_name, [])
        if any(distance(other.sketch, replicas[0].sketch) > place.bound for other in replicas):
            ranks = sorted({rank for replica in replicas for rank in replica.ranks})
            verb = "start from different values" if place.stage == START else "differ"
            yield f"In the {side}, its replicas on {on_ranks(ranks)} {verb}."


def _unreduced(ours: Array | None, replicas: Sequence[Array], bound: float) -> str:
    """The replicas may already be reduced along another axis, so that some are the same."""
    distinct = list({each.tobytes(): each for each in replicas}.values())
    total = np.sum(distinct, 0)
    if not any(distance(each, distinct[0]) > CLEAR * bound for each in distinct):
        return ""
    if distance(ours, total) <= bound:
        return "add up to the original's: they were never summed"
    if distance(ours, total / len(distinct)) <= bound:
        return "have the original's as their mean: they were never averaged"
    return ""


def _factor(step: TracedStep, place: Place) -> Iterator[str]:
    if place.stage != GRADIENT or (factor := _gradients_factor(step, place)) is None:
        return
    clear = [each for each in step.gradients() if each.size > CLEAR * each.bound]
    same = [each for each in clear if _fits(step, each, factor)]
    if len(same) < len(clear):
        others = [f"`{each.names[0]}`" for each in same if each.names != place.names]
        also = f", and so {'are those' if others[1:] else 'is that'} of {abridged(others, 2)}"
        yield f"It is {_times(factor)} times the original's{also if others else ''}."
        return
    yield f"Each gradient is {_times(factor)} times the original's."
    for side, trace in zip(SIDES, (step.original, step.port), strict=True):
        counts = {"ranks": len(trace.ranks) // trace.stages, "micro-batches": trace.passes}
        equal = [
            f"{count} {what}"
            for what, count in counts.items()
            if count > 1 and math.isclose(max(factor, 1 / factor), count, rel_tol=0.02)
        ]
        if equal:
            yield f"The {side} has {' and '.join(equal)}: look at how it averages over them."


def _coarse(step: TracedStep) -> Iterator[str]:
    shares = [each.gap / each.size for each in step.gradients() if each.size > CLEAR * each.bound]
    half = EPSILONS["bfloat16"]
    if shares[1:] and step.rounding.fine_share < half / 8 < min(shares) <= max(shares) < half:
        yield (
            f"All gradients differ by {min(shares):.2%} to {max(shares):.2%}, which is the size of "
            "bfloat16's rounding."
        )


def _labels(step: TracedStep) -> Iterator[str]:
    """A mean of the micro-batches' mean losses is not the mean over all their labels."""
    traces = step.original, step.port
    for side, trace, other in zip(SIDES, traces, traces[::-1], strict=True):
        ranks = [each for each in trace.ranks if each.losses]
        losses = [x for each in ranks for x in each.losses]
        labels = [count for each in ranks for count in each.labels]
        theirs = [x for each in other.ranks for x in each.losses]
        if len(losses) != len(labels) or len(set(labels)) < 2 or not theirs or not sum(theirs):
            continue
        means = np.average(losses, weights=labels), np.mean(losses)
        # Each may have been divided by the number of ranks or micro-batches.
        counts = {1, len(losses), len(ranks), len(losses) // len(ranks)}
        wanted = (sum(theirs), float(np.mean(theirs)), *(sum(r.losses) for r in other.ranks))
        weighted, plain = (
            min(abs(mean * n / right - 1) for n in counts for right in wanted if right)
            for mean in means
        )
        if (
            CLEAR * weighted < plain
            and weighted <= step.rounding.multiple * step.rounding.fine_share
        ):
            what = "micro-batches" if len(losses) > len(ranks) else "ranks"
            yield (
                f"In the {side}, the {what} were weighted equally, and their numbers of labels "
                f"differ: {abridged(labels, 8)}."
            )


def _own_norm(step: TracedStep, place: Place) -> Iterator[str]:
    """A rank that clips by the norm of its own gradients is left with the whole limit."""
    traces, near = (step.original, step.port), max(NEAR, step.rounding.fine_share)
    for side, trace, other in zip(SIDES, traces, traces[::-1], strict=True):
        norms, limit = [each.norm for each in trace.ranks], other.norm
        is_at_limit = math.isclose(max(norms, default=0), limit, rel_tol=near)
        may_clip = is_clipped(other) or not other.clipped
        if place.stage != LOSS and is_at_limit and may_clip and trace.norm > limit * (1 + 4 * near):
            yield (
                f"In the {side}, the clip used one rank's norm: rank {norms.index(max(norms))} "
                f"alone is left with {limit:.4g}, and all ranks together with {trace.norm:.4g}."
            )


def _clip(step: TracedStep) -> Iterator[str]:
    ours, theirs = (_clipping(each) for each in (step.original, step.port))
    yield f"The original {ours}, and the port {theirs}. Look at clipping."


def _clipping(trace: Trace) -> str:
    if not is_clipped(trace):
        return "leaves the gradients as they are"
    before = np.concatenate([g for n, g in trace.gradients.items() if n in trace.clipped])
    after = np.concatenate([trace.clipped[n] for n in trace.gradients if n in trace.clipped])
    factor = factor_of(before, after, NEAR * size(after))
    scales = f"scales the gradients by {factor:.4g}" if factor else "scales them unequally"
    return f"{scales}, to a norm of {trace.norm:.4g}"


def _update(step: TracedStep, place: Place) -> Iterator[str]:
    traces = step.original, step.port
    changes = [t.after[n] - t.before[n] for t, n in zip(traces, place.names, strict=True)]
    for side, trace, name in zip(SIDES, traces, place.names, strict=True):
        start = copies(trace, BEFORE, name)[0]
        if not all(distance(start, each) for each in copies(trace, AFTER, name)):
            replicas = trace.replicas.get(AFTER, {}).get(name, ())
            stale = [r for each in replicas if not distance(start, each.sketch) for r in each.ranks]
            yield f"The {side} leaves it as it is{f' on {on_ranks(stale)}' if stale else ''}."
            return
    if (factor := factor_of(changes[0], changes[1], place.bound) or 1) != 1:
        yield f"It is {_times(factor)} times the original's."


def _gradients_factor(step: TracedStep, place: Place) -> float | None:
    ours, theirs = _gradients(step, place)
    factor = factor_of(ours, theirs, place.bound)
    return None if factor == 1 else factor


def _fits(step: TracedStep, place: Place, factor: float) -> bool:
    ours, theirs = _gradients(step, place)
    return ours is not None and distance(ours * factor, theirs) <= abs(factor) * place.bound


def _gradients(step: TracedStep, place: Place) -> tuple[Array | None, Array | None]:
    ours, theirs = step.backward.of(place.names)
    return ours[0], theirs[0]


def _times(factor: float) -> str:
    digits = max(3, math.ceil(-math.log10(abs(factor - 1))) + 2)
    return str(float(f"{factor:.{digits}g}"))
