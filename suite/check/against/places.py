"""Measures the gap and the bound at each place of one traced step, in the order of the step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from sameloss.common.state.distances import distance, size
from sameloss.suite.check.against import bounds
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.against.calls import Call, CallPair, calls_of, paired_calls
from sameloss.suite.check.against.gradients import Gradients, moment_of
from sameloss.suite.check.against.pairing import Pairing
from sameloss.suite.check.against.replicas import Copies, copies, furthest
from sameloss.suite.check.against.values import Compared, compared
from sameloss.suite.check.probe.trace import (
    AFTER,
    BEFORE,
    CLIPPED,
    REACHED,
    Trace,
    Value,
)
from sameloss.suite.results import Difference

START, WEIGHTS, BATCH, INPUT, OUTPUT, LOSS, GRADIENT, CLIP, UPDATE, BUFFER = STAGES = (
    "starting weights", "weights", "batch", "input", "output", "loss", "gradient",
    "clipped gradient", "update", "buffer",
)  # fmt: skip
MEAN_ROUNDING = 1e-12  # of the mean of whole numbers


@dataclass(frozen=True)
class Place:
    """One value on both sides. The gap and the bound are distances over the whole tensor."""

    stage: str
    names: tuple[str, str]  # of the tensor or the layer, in the original and in the port
    gap: float
    bound: float
    size: float  # of the original's value
    calls: CallPair | None = None
    values: Compared | None = field(default=None, compare=False)
    moment: str = ""  # of a tensor: the field of the traces that it was read from

    @property
    def differs(self) -> bool:
        return self.gap > self.bound

    @property
    def is_noise(self) -> bool:
        """Whether rounding alone may change all of it, so that agreement says nothing."""
        return 0 < self.size <= self.bound and not self.differs

    def difference(self, step: int) -> Difference:
        """The gap and the bound as shares of the value."""
        scale = self.size or self.gap or 1.0
        name = self.names[0] or "the model"
        key = self.stage if self.stage in (BATCH, LOSS) else f"{self.stage} of {name}"
        return Difference(key, step, self.gap / scale, self.bound / scale, self.stage)


@dataclass(frozen=True)
class TracedStep:
    """One step, or one evaluation, in each run. Only the first step has a fine one."""

    original: Trace
    port: Trace
    fine: Trace | None
    coarse: Trace
    pairing: Pairing
    rounding: Rounding

    def starts(self) -> Iterator[Place]:
        for names in self.pairing.tensors:
            if self._has(BEFORE, names):
                whole = size(self.original.before[names[0]])
                bound = bounds.epsilon(*self._dtypes(names)) * whole
                yield Place(START, names, self._gap(BEFORE, names), bound, whole, moment=BEFORE)

    def reached(self, is_ignored: Callable[[str], bool]) -> Iterator[Place]:
        """Yield one place for all the weights with which the runs came to a later step, but for the
        ignored. It has the name of the one that is furthest from the original's."""
        ours, coarse = self.original.reached, self.coarse.reached
        known = (names for names in self._parameters if self._has(REACHED, names))
        if pairs := [names for names in known if not any(map(is_ignored, names))]:
            gaps = {names: self._gap(REACHED, names) for names in pairs}
            whole = math.hypot(*(size(ours[name]) for name, _ in pairs))
            moved = math.hypot(*(distance(ours[name], coarse.get(name)) for name, _ in pairs))
            bound, worst = (
                self.rounding.smooth(whole, None, moved),
                max(pairs, key=gaps.__getitem__),
            )
            yield Place(WEIGHTS, worst, math.hypot(*gaps.values()), bound, whole, moment=REACHED)

    def forward(self) -> Iterator[Place]:
        """Each call's first input and first output. The others may follow other conventions, as
        masks do, and show in the output if they are wrong."""
        found: list[tuple[int, Place]] = []
        for pair in self.counted_calls:
            entering, leaving = (self.values(pair, leaves)[:1] for leaves in (False, True))
            for index, places in zip(pair.original.span, (entering, leaving), strict=True):
                found += [(index, place) for place in places]
        ordered = [place for _, place in sorted(found, key=lambda each: each[0])]
        if ordered and self._is_batch(ordered[0]):
            ordered[0] = replace(ordered[0], stage=BATCH)
        return iter(ordered)

    def values(self, pair: CallPair, leaves: bool) -> list[Place]:
        """Each input or output of the original, against the port's nearest of its shape."""

        def of(call: Call | None) -> list[Value]:
            return (call.leaves if leaves else call.enters).values if call else []

        found = []
        for index, ours in enumerate(of(pair.original)):
            twins = [of(each.get(pair.original.key))[index : index + 1] for each in self._twins]
            others = [each[0] for each in twins] if all(twins) else None
            forms = [f for v in of(pair.port) if others for f in compared(ours, v, others)]
            if not forms:
                continue
            form = min(forms, key=lambda each: each.gap)
            coarse, *fine = (distance(form.ours, each) for each in form.twins)
            whole = size(form.ours)
            bound = self.rounding.smooth(whole * ours.is_float, next(iter(fine), None), coarse)
            bound = max(bound, MEAN_ROUNDING * whole) if ours.columns else bound
            names = pair.original.layer, pair.port.layer
            found.append(
                Place(OUTPUT if leaves else INPUT, names, form.gap, bound, whole, pair, form)
            )
        return found

    def gradients(self) -> Iterator[Place]:
        """Yield the gradients from the last layer to the first, as the backward pass goes."""
        moment, gaps = self.backward.judged
        return (Place(GRADIENT, n, *each, moment=moment) for n, each in reversed(gaps.items()))

    def clips(self) -> Iterator[Place]:
        for names, each in self.backward.clipped.items() if self.backward.are_clipped else ():
            yield Place(CLIP, names, *each, moment=CLIPPED)

    def updates(self) -> Iterator[Place]:
        for names in self._parameters:
            is_known = all(map(_is_known, self._sides, names)) and names[0] not in self.unshared
            if is_known and self._has(AFTER, names) and self._has(BEFORE, names):
                ours, theirs = (_changes(*each) for each in zip(self._sides, names, strict=True))
                beta2 = self.original.rules.get(names[0], {}).get("beta2", 0.0)
                whole, weight = size(ours[0]), size(self.original.after[names[0]])
                bound = bounds.update_bound(whole, weight, self._dtypes(names), beta2)
                yield Place(UPDATE, names, furthest(ours, theirs), bound, whole, moment=AFTER)

    def buffers(self) -> Iterator[Place]:
        if self.original.passes != self.port.passes:
            return
        for names in self._in_order:
            if self.original.tensors[names[0]].is_buffer and self._has(AFTER, names):
                ours = self.original.after[names[0]]
                moved = self.fine.after.get(names[0]) if self.fine else None
                fine = None if moved is None else distance(ours, moved)
                coarse = distance(ours, self.coarse.after.get(names[0], ours))
                bound = self.rounding.smooth(size(ours), fine, coarse)
                yield Place(BUFFER, names, self._gap(AFTER, names), bound, size(ours), moment=AFTER)

    @cached_property
    def backward(self) -> Gradients:
        twins = [each for each in (self.coarse, self.fine) if each]
        return Gradients(self.original, self.port, twins, self._parameters, self.rounding)

    @cached_property
    def calls(self) -> list[CallPair]:
        return paired_calls(self.original, self.port, self.pairing)

    @cached_property
    def counted_calls(self) -> list[CallPair]:
        """A guessed pair counts only if its first inputs agree."""
        return [
            pair
            for pair in self.calls
            if not pair.is_guess or any(not p.differs for p in self.values(pair, False)[:1])
        ]

    @cached_property
    def unshared(self) -> list[str]:
        """The original's tensors whose replicas step on different gradients, as in local SGD.

        The other runs get only one of those gradients, so they part from it in this update."""
        found = []
        for (name, _), (_, bound, _) in self.backward.clipped.items():
            own = copies(self.original, moment_of(self.original, CLIPPED, name), name)
            found += [name] if own[1:] and furthest(own[:1], own) > bound else []
        return found

    @cached_property
    def is_pooled(self) -> bool:
        return any(value.columns for event in self.original.events for value in event.values)

    def _is_batch(self, place: Place) -> bool:
        """Whether it is an input that no layer has computed, on either side."""
        if place.stage != INPUT or not place.calls:
            return False
        sides = zip(self._sides, place.calls[:2], strict=True)
        return not any(e.leaves for trace, call in sides for e in trace.events[: call.span[0]])

    def _has(self, moment: str, names: tuple[str, str]) -> bool:
        return all(n in getattr(t, moment) for t, n in zip(self._sides, names, strict=True))

    def _gap(self, moment: str, names: tuple[str, str]) -> float:
        return furthest(
            copies(self.original, moment, names[0]), copies(self.port, moment, names[1])
        )

    @property
    def _sides(self) -> tuple[Trace, Trace]:
        return self.original, self.port

    @cached_property
    def _twins(self) -> list[dict[tuple[str, int], Call]]:
        return [{c.key: c for c in calls_of(each)} for each in (self.coarse, self.fine) if each]

    @cached_property
    def _in_order(self) -> list[tuple[str, str]]:
        """The paired tensors, by the first call of their layer or else of the one before it."""
        called = {e.layer: index for index, e in reversed(list(enumerate(self.original.events)))}
        position, last = {}, 0
        for name, tensor in self.original.tensors.items():
            position[name] = last = called.get(tensor.layer, last)
        return sorted(self.pairing.tensors, key=lambda names: position[names[0]])

    @property
    def _parameters(self) -> list[tuple[str, str]]:
        return [each for each in self._in_order if not self.original.tensors[each[0]].is_buffer]

    def _dtypes(self, names: tuple[str, str]) -> tuple[str, str]:
        return self.original.tensors[names[0]].dtype, self.port.tensors[names[1]].dtype


def _is_known(trace: Trace, name: str) -> bool:
    """Whether the gradient of its update was seen, or it is sure that no optimizer has it."""
    is_left_out = trace.is_complete and bool(trace.rules) and name not in trace.rules
    return name in trace.gradients or is_left_out


def _changes(trace: Trace, name: str) -> Copies:
    before, after = copies(trace, BEFORE, name), copies(trace, AFTER, name)
    starts = before if len(before) == len(after) else before[:1] * len(after)
    return [a - b for a, b in zip(after, starts, strict=True) if a is not None and b is not None]
