"""Records the inputs and outputs of a rank's layers, in one step or one evaluation."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.columns import Columns, pooled
from sameloss.common.state.dtypes import EPSILONS, dtype_of
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.probe.trace import CallTree, Event, Report, TracePlan, Value
from sameloss.suite.check.probe.values import leaves
from sameloss.suite.check.probe.weights import numbers
from sameloss.suite.live.reader import Reader

MAX_CALLS = 5000
MAX_COLUMNS = 4_000_000  # of all pooled values: 96 MB
MAX_VALUES = 4  # of one call's inputs, and of its outputs


@dataclass
class _Running:
    tree: CallTree
    counts: Counter[str] = field(default_factory=Counter)  # of the calls inside it so far


class Calls:
    """Watches the layers until `stop`. If calls are pooled, each outermost call of a layer adds to
    the first one's record, and so does each call inside it."""

    def __init__(
        self, reader: Reader, layers: Mapping[str, Any], report: Report, plan: TracePlan
    ) -> None:
        self._reader, self._report, self._plan = reader, report, plan
        self.is_listening = True
        self._running = [_Running(CallTree("", children=report.calls))]
        self._trees: dict[tuple[int, str, int], CallTree] = {}
        self._generators, self._draws = reader.process.generators(), 0
        self._columns = 0
        self._last_output: Any = None
        self._awaits_labels = False
        self._handles = [
            handle
            for name, layer in layers.items()
            for handle in reader.hooks.watch(
                layer, partial(self._enters, name), partial(self._leaves, name)
            )
        ]

    def backward(self, has_loss: bool) -> None:
        if not self._report.trace.passes:
            self._report.trace.draws = self._count_draws()
        # Recomputation calls the layers again.
        self.is_listening, self._awaits_labels = False, has_loss
        if not self._plan.pools:
            self.stop()

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enters(self, layer: str, values: Any) -> None:
        if not (self._handles and self.is_listening):  # a copy of the layer has the hooks too
            return
        parent = self._running[-1]
        parent.counts[layer] += len(self._running) > 1 or not self._plan.pools
        key = id(parent.tree), layer, parent.counts[layer]
        if key not in self._trees:
            if len(self._trees) >= MAX_CALLS or self._columns > MAX_COLUMNS:
                self._report.trace.unwatched = "makes too many calls in a pass"
                self.stop()
                return
            self._trees[key] = CallTree(layer, time.time())
            parent.tree.children.append(self._trees[key])
        self._running.append(_Running(self._trees[key]))
        self._record(self._trees[key], False, values)

    def _leaves(self, layer: str, values: Any) -> None:
        if not (self._handles and self.is_listening):
            return
        while len(self._running) > 1:
            if (tree := self._running.pop().tree).layer == layer:  # any other call has raised
                self._record(tree, True, values)
                break
        if len(self._running) == 1 and self._last_output is not None:
            self._last_output.register_hook(self._count_labels)
            self._last_output = None

    def _record(self, tree: CallTree, is_output: bool, given: Any) -> None:
        values = list(itertools.islice(self._values(given, is_output), MAX_VALUES))
        if len(tree.events) <= is_output:
            tree.events.append(Event(tree.layer, is_output, self._count_draws(), values))
            self._columns += sum(each.width for value in values for each in value.columns)
            return
        kept = tree.events[is_output].values
        for index, (old, new) in enumerate(zip(kept, values, strict=False)):
            if old.columns[0].width != new.columns[0].width:
                del kept[index:]
                break
            old.columns = [pooled(old.columns + new.columns)]

    def _values(self, given: Any, is_output: bool) -> Iterator[Value]:
        types = self._report.trace.types
        for leaf in leaves(list(given.values()) if isinstance(given, Mapping) else given):
            dtype = dtype_of(leaf) if self._reader.tensors.is_tensor(leaf) else ""
            types += [dtype] if is_output and dtype in EPSILONS and dtype not in types else []
            if self._plan.is_outline or (values := self._numbers(leaf)) is None:
                continue
            shape, is_float = list(values.shape), values.dtype.kind == "f"
            if not self._plan.pools:
                yield self._in_order(values)
            elif values.ndim:  # one number, such as a mean, depends on how the batch is split
                if is_output and values.ndim > 1 and self._reader.tensors.needs_gradient(leaf):
                    self._last_output = leaf
                columns = [Columns.of(values, self._report.rank)]
                yield Value(shape, is_float, np.zeros(0), columns=columns)

    def _in_order(self, values: Array) -> Value:
        # One side may repeat for each sample what the other broadcasts, as with rotary embeddings.
        if values.ndim > 2 and (values[-1] == values[0]).all() and (values == values[0]).all():
            values = values[:1]
        value = Value(list(values.shape), values.dtype.kind == "f", sketch(values))
        if self._plan.swaps_axes and values.ndim in (2, 3):
            value.swapped = sketch(values.swapaxes(0, 1))
        return value

    def _numbers(self, leaf: Any) -> Array | None:
        tensors = self._reader.tensors
        if not tensors.is_tensor(leaf):
            return None
        if not tensors.is_dense(local := self._reader.tracing.local(leaf)):
            return None
        values = numbers(tensors, local)
        return values if values.dtype.kind in "biuf" and math.prod(values.shape) else None

    def _count_labels(self, gradient: Any) -> None:
        """The first gradient of a backward pass is that of the last output. It has zeros in the
        rows that have no label."""
        if self._awaits_labels and (values := self._numbers(gradient)) is not None:
            self._report.trace.ranks[0].labels.append(int(values.any(-1).sum()))
        self._awaits_labels = False

    def _count_draws(self) -> int:
        generators = self._reader.process.generators()
        self._draws += generators != self._generators
        self._generators = generators
        return self._draws
