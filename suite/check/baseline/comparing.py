"""Compares a run with a baseline: at the places of `--against`, with the bounds of the file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from sameloss.common.arrays import Array
from sameloss.common.state.columns import Columns, pooled
from sameloss.common.state.distances import size
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.against.calls import CallPair
from sameloss.suite.check.against.gradients import Gaps, Gradients, moment_of
from sameloss.suite.check.against.pairing import Pairing
from sameloss.suite.check.against.places import INPUT, LOSS, OUTPUT, Place, TracedStep
from sameloss.suite.check.against.values import Compared, side_by_side
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.baseline import hashes
from sameloss.suite.check.baseline.contents import (
    Activation,
    Baseline,
    Model,
    Step,
    Summary,
    Traced,
)
from sameloss.suite.check.baseline.folding import fold, folded, unpacked
from sameloss.suite.check.probe.exchange import fit
from sameloss.suite.check.probe.trace import CLIPPED, Replica, Trace, Value


@dataclass(frozen=True)
class StoredStep(TracedStep):
    """A step whose original is in a baseline. What has no bound there is not compared."""

    model: Model

    @property
    def stored(self) -> Traced:
        return self.model.steps[self.original.index]

    def starts(self) -> Iterator[Place]:
        return _bounded(super().starts(), self.model.start)

    def values(self, pair: CallPair, leaves: bool) -> list[Place]:
        found: list[Place] = []
        names = pair.original.layer, pair.port.layer
        given = (pair.port.leaves if leaves else pair.port.enters).values
        for stored in self.stored.events[pair.original.span[leaves]].values:
            ours = unpacked(stored.sums)
            forms = [Compared(ours, form, []) for each in given for form in _forms(each, stored)]
            if stored.bound is None or not forms:
                if not found:  # a later value must not stand in for the first
                    break
                continue
            form, stage = min(forms, key=lambda each: each.gap), OUTPUT if leaves else INPUT
            found.append(Place(stage, names, form.gap, stored.bound, size(ours), pair, form))
        return found

    def updates(self) -> Iterator[Place]:
        return _bounded(super().updates(), self.stored.after)

    def buffers(self) -> Iterator[Place]:
        return _bounded(super().buffers(), self.stored.after)

    @cached_property
    def backward(self) -> Gradients:
        given = self.original, self.port, [self.original], self._parameters, self.rounding
        return _StoredGradients(*given, self.stored)

    @cached_property
    def unshared(self) -> list[str]:
        """Each replica makes its own update here, so it can be judged."""
        return []

    @cached_property
    def is_pooled(self) -> bool:
        """Whether ranks or micro-batches may explain a difference. The calls are always pooled."""
        ours, theirs = self.original, self.port
        return max(len(ours.ranks), len(theirs.ranks)) > 1 or ours.passes != theirs.passes


@dataclass(frozen=True)
class _StoredGradients(Gradients):
    stored: Traced

    def _gaps(self, moment: str) -> Gaps:
        stored = self.stored.clipped if moment == CLIPPED else self.stored.gradients
        return {
            names: (gap, bound, whole)
            for names, (gap, _, whole) in super()._gaps(moment).items()
            if (bound := _bound(stored, names[0])) is not None
        }


@dataclass(frozen=True)
class StoredRun(WholeRun):
    baseline: Baseline

    @cached_property
    def losses(self) -> dict[int, Place]:
        found = {}
        for ours, theirs in zip(self.baseline.steps, self.port.steps, strict=False):
            if (bound := self._bound(ours)) is not None and not self.is_ignored.word(LOSS):
                gap = abs(theirs.loss * self._factor - ours.loss)
                gap = math.inf if math.isnan(gap) else gap
                found[ours.number] = Place(LOSS, ("", ""), gap, bound, abs(ours.loss))
        return found

    @cached_property
    def same_starts(self) -> set[int]:
        """The steps up to the last one that starts from the recorded bits."""
        steps = zip(self.baseline.steps, hashes.of_steps(self.port), strict=False)
        same = [ours.number for ours, (start, _) in steps if start and start == ours.start]
        return {step.number for step in self.baseline.steps if same and step.number <= same[-1]}

    @cached_property
    def shared_inputs(self) -> dict[int, int]:
        """Count the model's inputs that have the recorded samples, bit for bit, in each step."""
        steps = zip(self.baseline.steps, hashes.of_batches(self.port), strict=False)
        return {ours.number: len({*ours.batch} & {*theirs}) for ours, theirs in steps}

    def batches_apart(self) -> list[int] | None:
        """An input that differs from the first step on may only be rounded or stored otherwise."""
        steps, shared = self.baseline.steps, self.shared_inputs
        if not (first := shared[steps[0].number]):
            return None
        return [s.number for s in steps if shared.get(s.number, first) < min(first, len(s.batch))]

    def _bound(self, step: Step) -> float | None:
        """No rounding has added up before a step with the recorded start, as in the first step."""
        first = self.baseline.steps[0]
        if self.rtol is not None:
            return self.rtol * abs(step.loss)
        if step.number not in self.same_starts or first.bound is None or not first.loss:
            return step.bound
        fresh = first.bound * max(1, abs(step.loss / first.loss))
        return fresh if step.bound is None else min(fresh, step.bound)


def fitted(original: Trace, new: Trace, pairing: Pairing) -> Trace:
    """Fold a trace, and fit its gradients to the recorded ones, as a port's ranks do to the stored
    ones. That shows the factor of a clip that is written by hand."""
    new = replace(folded(new), ranks=[replace(rank, fits={}) for rank in new.ranks])
    for ours, theirs in pairing.tensors:
        recorded = original.clipped.get(ours, original.gradients.get(ours))
        moment = moment_of(new, CLIPPED, theirs)
        if recorded is None or (sums := getattr(new, moment).get(theirs)) is None:
            continue
        whole = [Replica(new.tensors[theirs].ranks, sums)]
        for replica in new.replicas.get(moment, {}).get(theirs, whole):
            for rank in replica.ranks:
                new.ranks[rank].fits[theirs] = fit(replica.sketch, recorded, None)
    return new


def _bounded(places: Iterable[Place], stored: Mapping[str, Summary]) -> Iterator[Place]:
    for place in places:
        if (bound := _bound(stored, place.names[0])) is not None:
            yield replace(place, bound=bound)


def _bound(stored: Mapping[str, Summary], name: str) -> float | None:
    return stored[name].bound if name in stored else None


def _forms(value: Value, stored: Activation) -> Iterator[Array]:
    """Yield the value's sums, in each way in which its ranks' features can be the recorded ones."""
    width = stored.shape[-1] if len(stored.shape) > 1 else 1
    own = value.columns[0].width
    if value.is_float != stored.is_float or not width:
        return
    if own == width:
        yield fold(value.sketch)
    elif own < width:
        yield from (fold(sketch(table)) for table, _ in side_by_side(value.columns, width))
    elif not own % width:  # the recorded ranks had a part each, and were pooled
        table = pooled(value.columns).table
        parts = [Columns(0, 1, table[:, at : at + width].ravel()) for at in range(0, own, width)]
        yield fold(sketch(pooled(parts).flat))
