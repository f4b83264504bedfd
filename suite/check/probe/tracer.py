"""Records a trainer's first steps layer by layer, for `--against`.

It only reads the original. To a port it gives the original's gradients, once it has recorded the
port's own: then each update has agreeing inputs, and rounding cannot grow from step to step.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.probe import describing, log, trace, weights
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.trace import Event, Tensor, Trace, TracePlan, Value
from sameloss.suite.check.probe.values import leaves
from sameloss.suite.live.protocol import Settings
from sameloss.suite.live.reader import Reader

MAX_EVENTS = 10_000  # of a step: two for each call
MAX_VALUES = 4  # of one call's inputs, and of its outputs


class Tracer:
    """Traces the layers in each step, from a forward pass to an update or a call of the probe."""

    def __init__(self, folder: Path) -> None:
        self._plan: TracePlan = trace.read(folder / trace.PLAN)
        self._folder, self._index, self._ended = folder, -1, True
        self._trace: Trace | None = None  # of the step that is under way, if it is traced
        self._reader: Reader  # from the first forward pass on
        self._layers: dict[str, Any] = {}
        self._parts: dict[str, weights.Part] = {}  # by their first names
        self._outline = Trace()  # what all steps share
        self._handles: list[Any] = []
        self._generators: object = None

    def forward(self, objects: Inventory, layer: Any, world: int) -> None:
        if not self._ended:
            return
        self.step_ends()  # again, for a second optimizer or an average of the weights
        before = self._trace.after if self._trace else None
        self._index, self._ended, self._trace = self._index + 1, False, None
        if not self._index:
            self._outline.obstacle = "has ranks" if world > 1 else self._meet(objects, layer)
            if self._outline.obstacle and world == 1:
                trace.write(trace.step_file(self._folder, 0), self._outline)
        if self._index >= self._plan.steps or self._outline.obstacle:
            return
        outline = self._outline
        self._trace = Trace(outline.framework, "", outline.unwatched, tensors=outline.tensors)
        self._trace.before = self._start() if before is None else before
        self._generators = self._reader.process.generators()
        for name, each in self._layers.items():
            self._trace.layers[name] = describing.described(each, self._reader.models)
            if not outline.unwatched:
                reports = (partial(self._event, name, leaves) for leaves in (False, True))
                self._handles += self._reader.hooks.watch(each, *reports)

    def backward(self) -> None:
        if self._trace and self._handles:
            self._trace.draws = self._draws(self._trace)
        self._stop_watching()  # recomputation would call the layers again

    def backward_ends(self, scale: float) -> None:
        """Take the gradients before clipping: Torch clips outside the update, Paddle inside."""
        if not self._trace or self._ended:
            return
        self._trace.passes += 1
        if self._trace.passes != self._plan.passes:
            return
        for name, part in self._parts.items():
            gradient = self._reader.gradient(part.entry.tensor)
            if gradient is None:
                self._trace.gradients[name] = None
            elif self._reader.tensors.is_dense(gradient):
                values = part.read(gradient)
                values /= scale
                self._trace.gradients[name] = sketch(values)
                if (given := self._exchange(name, f"gradient-{self._index}", values)) is not None:
                    given *= scale
                    part.write(gradient, given)

    def update_starts(self, optimizer: Any) -> None:
        if not self._parts:
            return
        rules: dict[int, Settings] = {}
        for each in self._reader.optimizers.inside(optimizer):
            rules |= self._reader.optimizers.rules(each)
        held = {n: rules.get(id(part.entry.tensor)) for n, part in self._parts.items()}
        used = {name: describing.plain(rule) for name, rule in held.items() if rule}
        if self._trace:
            self._trace.rules |= used
        rates = {rule["learning rate"] for rule in used.values() if "learning rate" in rule}
        log.append(self._folder / trace.RATES, [self._index, sorted(rates)])

    def step_ends(self) -> None:
        self._ended = True
        self._stop_watching()
        if self._trace:
            self._trace.after = self._sketches()
            trace.write(trace.step_file(self._folder, self._index), self._trace)

    def _meet(self, objects: Inventory, called: Any) -> str:
        """Find the models of the called layer's framework. Return what prevents tracing them."""
        self._reader = next(each for each in objects.readers if each.models.layers(called))
        self._outline.framework = self._reader.framework
        models = [
            (f"{n}: " if n else "", layers[""])
            for n, r, layers in objects.models()
            if r is self._reader
        ]
        tensors = self._reader.tensors
        first_names: dict[tuple[int, int], str] = {}
        for prefix, model in models:
            if self._reader.models.is_compiled(model):
                self._outline.unwatched = "is compiled"
            names: dict[int, str] = {}
            for name, layer in self._reader.neutral_layers(model):
                if id(layer) not in names:
                    names[id(layer)] = prefix + name
                    self._layers[prefix + name] = layer
            for entry in self._reader.neutral_tensors(model):
                dtype, obstacle = dtype_of(entry.tensor), tensors.obstacle(entry.tensor)
                if obstacle or dtype.startswith("float8"):
                    self._parts = {}
                    return f"has a tensor that {obstacle or 'is in float8'} ({entry.name})"
                parts = self._reader.models.fused_names(entry)
                for index, name in enumerate(prefix + each for each in parts):
                    first = first_names.setdefault((id(entry.tensor), index), name)
                    part = weights.Part(tensors, entry, index, len(parts))
                    self._parts.setdefault(first, part)
                    self._outline.tensors[name] = Tensor(
                        part.shape,
                        dtype,
                        names[id(entry.layer)],
                        first,
                        entry.is_buffer,
                        not entry.is_buffer and tensors.needs_gradient(entry.tensor),
                    )
        return ""

    def _start(self) -> dict[str, Array]:
        plan, random = self._plan, np.random.RandomState(self._plan.seed)
        for name, part in self._parts.items():
            tensor = part.entry.tensor
            if plan.same_start:
                given = self._exchange(name, "start", part.read(tensor))
                if given is not None:
                    part.write(tensor, given)
            if plan.perturbation and not part.index and not part.entry.is_buffer:
                weights.perturb(self._reader.tensors, tensor, plan.perturbation, random)
        return self._sketches()

    def _exchange(self, name: str, what: str, own: Array) -> Array | None:
        """Leave the original's values in the store, or return them from there."""
        if name not in self._plan.slots:
            return None
        file = Path(self._plan.store, f"{what}-{self._plan.slots[name]}.npy")
        if self._plan.fills_store:
            np.save(file, own)
            return None
        return np.load(file) if file.exists() else None

    def _sketches(self) -> dict[str, Array]:
        return {name: sketch(part.read(part.entry.tensor)) for name, part in self._parts.items()}

    def _event(self, layer: str, is_output: bool, values: Any) -> None:
        if not self._trace or not self._handles:  # a copy of the layer has the hooks too
            return
        if len(self._trace.events) >= MAX_EVENTS:
            self._trace.unwatched = f"makes more than {MAX_EVENTS // 2} calls in a pass"
            return
        recorded = list(itertools.islice(self._values(values), MAX_VALUES))
        self._trace.events.append(Event(layer, is_output, self._draws(self._trace), recorded))

    def _values(self, given: Any) -> Iterator[Value]:
        for leaf in leaves(list(given.values()) if isinstance(given, Mapping) else given):
            if self._reader.tensors.is_tensor(leaf) and self._reader.tensors.is_dense(leaf):
                values = weights.numbers(self._reader.tensors, leaf)
                if values.dtype.kind in "biuf" and math.prod(values.shape):
                    value = Value(list(values.shape), values.dtype.kind == "f", sketch(values))
                    if self._plan.swaps_axes and values.ndim in (2, 3):
                        value.swapped = sketch(values.swapaxes(0, 1))
                    yield value

    def _draws(self, step: Trace) -> int:
        generators = self._reader.process.generators()
        step.draws += generators != self._generators
        self._generators = generators
        return step.draws

    def _stop_watching(self) -> None:
        while self._handles:
            self._handles.pop().remove()
