"""Measures the gap and the bound at each place of one traced step, in the order of the step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from sameloss.common.state.distances import distance, size
from sameloss.suite.check.against import bounds
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.against.calls import Call, CallPair, calls_of, comparable, paired_calls
from sameloss.suite.check.against.pairing import Pairing
from sameloss.suite.check.probe.trace import Trace, Value
from sameloss.suite.results import Difference

START, BATCH, INPUT, OUTPUT, LOSS, GRADIENT, UPDATE, BUFFER = STAGES = (
    "starting weights", "batch", "input", "output", "loss", "gradient", "update", "buffer",
)  # fmt: skip


@dataclass(frozen=True)
class Place:
    """One value on both sides. The gap and the bound are distances over the whole tensor."""

    stage: str
    names: tuple[str, str]  # of the tensor or the layer, in the original and in the port
    gap: float
    bound: float
    size: float  # of the original's value
    calls: CallPair | None = None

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
    """One step in each run. Only the first has a fine one."""

    original: Trace
    port: Trace
    fine: Trace | None
    coarse: Trace
    pairing: Pairing
    rounding: Rounding

    def starts(self) -> Iterator[Place]:
        for names in self.pairing.tensors:
            ours, theirs = self.original.before[names[0]], self.port.before[names[1]]
            bound = bounds.epsilon(*self._dtypes(names)) * size(ours)
            yield Place(START, names, distance(ours, theirs), bound, size(ours))

    def forward(self) -> Iterator[Place]:
        """Each call's first input and first output. The others may follow other conventions, as
        masks do, and show in the output if they are wrong."""
        found: list[tuple[int, Place]] = []
        for pair in self.calls:
            entering, leaving = (self.values(pair, leaves)[:1] for leaves in (False, True))
            if pair.is_guess and (not entering or entering[0].differs):
                continue
            if pair.original.span[0] == 0 == pair.port.span[0]:
                entering = [replace(each, stage=BATCH) for each in entering]
            for index, places in zip(pair.original.span, (entering, leaving), strict=True):
                found += [(index, place) for place in places]
        return (place for _, place in sorted(found, key=lambda each: each[0]))

    def values(self, pair: CallPair, leaves: bool) -> list[Place]:
        """Each input or output of the original, against the port's nearest of its shape."""

        def of(call: Call | None) -> list[Value]:
            return (call.leaves if leaves else call.enters).values if call else []

        found = []
        for index, ours in enumerate(of(pair.original)):
            gaps = [_gap(ours, theirs) for theirs in of(pair.port) if comparable(ours, theirs)]
            twins = [of(each.get(pair.original.key))[index : index + 1] for each in self._twins]
            if not gaps or not all(each and each[0].shape == ours.shape for each in twins):
                continue
            coarse, *fine = (distance(ours.sketch, each[0].sketch) for each in twins)
            whole = size(ours.sketch)
            bound = self.rounding.smooth(whole * ours.is_float, next(iter(fine), None), coarse)
            names = pair.original.layer, pair.port.layer
            found.append(Place(OUTPUT if leaves else INPUT, names, min(gaps), bound, whole, pair))
        return found

    def gradients(self) -> Iterator[Place]:
        """Yield the gradients from the last layer to the first, as the backward pass goes."""
        ours, theirs = self.original.gradients, self.port.gradients
        counts = {name: math.prod(self.original.tensors[name].shape) or 1 for name in ours}
        largest = max((size(ours[n]) / math.sqrt(counts[n]) for n in ours), default=0.0)
        twins = [each.gradients for each in (self.coarse, self.fine) if each]
        for names in reversed(self._parameters):
            name = names[0]
            if names[1] not in theirs or not all(name in each for each in (ours, *twins)):
                continue
            gaps = [distance(ours[name], each[name]) for each in twins]
            whole = size(ours[name])
            bound = self.rounding.gradient(whole, gaps, largest * math.sqrt(counts[name]))
            if ours[name] is not None or theirs[names[1]] is not None:
                yield Place(GRADIENT, names, distance(ours[name], theirs[names[1]]), bound, whole)

    def updates(self) -> Iterator[Place]:
        for names in self._parameters:
            if names[0] in self.original.gradients and names[1] in self.port.gradients:
                before, after = self.original.before[names[0]], self.original.after[names[0]]
                theirs = self.port.after[names[1]] - self.port.before[names[1]]
                beta2 = self.original.rules.get(names[0], {}).get("beta2", 0.0)
                whole = size(after - before)
                bound = bounds.update_bound(whole, size(after), self._dtypes(names), beta2)
                yield Place(UPDATE, names, distance(after - before, theirs), bound, whole)

    def buffers(self) -> Iterator[Place]:
        if self.original.passes != self.port.passes:
            return
        for names in self._in_order:
            if self.original.tensors[names[0]].is_buffer:
                ours = self.original.after[names[0]]
                fine = distance(ours, self.fine.after[names[0]]) if self.fine else None
                coarse = distance(ours, self.coarse.after[names[0]])
                bound = self.rounding.smooth(size(ours), fine, coarse)
                gap = distance(ours, self.port.after[names[1]])
                yield Place(BUFFER, names, gap, bound, size(ours))

    @cached_property
    def calls(self) -> list[CallPair]:
        """The paired calls, or none if the two split a step into other micro-batches."""
        if self.original.passes != self.port.passes:
            return []
        return paired_calls(self.original, self.port, self.pairing)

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


def _gap(ours: Value, theirs: Value) -> float:
    forms = [theirs.sketch] + ([] if theirs.swapped is None else [theirs.swapped])
    return min(distance(ours.sketch, each) for each in forms)
