"""`load_portable`: checks a portable model against a user's model, and only then assigns it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint import portable_model
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.files import Given
from sameloss.common.checkpoint.tensorfile import CODES
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.dtypes import dtype_of, is_exact, recast
from sameloss.suite.live.protocol import ModelTensor
from sameloss.suite.portable.links import CARRIED_COUNTS, COUNT, Link, LinkedModel


def load_portable(
    folder: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    *,
    mapping: Given = None,
) -> None:
    """Load what `save_portable` wrote, in either framework, into this model and its optimizer.

    `mapping` turns the model's names into the stored ones. All that does not fit is listed in one
    ValueError, before anything is changed. See docs/porting.md.
    """
    linked = LinkedModel(model, optimizer, mapping)
    load = _Load(Path(folder), linked)
    load.check()
    linked.require_no_problems(f"{folder} does not fit the model, so nothing was loaded")
    load.assign()


class _Load:
    def __init__(self, folder: Path, linked: LinkedModel) -> None:
        self.linked, self.problems, self.optimizer = linked, linked.problems, linked.optimizer
        self.about, contents = portable_model.read(folder)
        self.trained = set(self.about.trained)
        self.weights: dict[str, StoredTensor] = {}
        self.slots: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, tensor in contents.tensors.items():
            name = key.partition("/")[2]
            if key == state.parameter_key(name):
                self.weights[name] = tensor
            else:
                name, _, slot = name.rpartition("/")
                self.slots[name][slot] = tensor
        self.sources: list[tuple[Link, list[str]]] = []  # each link, with the stored names it takes
        self.users: dict[str, Link] = {}  # the link that takes each stored name

    def check(self) -> None:
        if self.optimizer and self.optimizer.kind != self.about.optimizer:
            self.problems.append(
                f"the optimizer is {self.optimizer.kind}, "
                f"but the state is of {self.about.optimizer or 'no optimizer'}"
            )
            self.optimizer = None
        for link in self.linked.links:
            names = [self._find(link, each) for each in link.names]
            if all(names):
                self.sources.append((link, names))
                weights = [self.weights[name] for name in names]
                types = [self._weight_type(part) for part in link.parts]
                if self._check_tensors(link, names, weights, types):
                    self._check_state(link, names)
        taken = self.users.keys() | self.linked.counts_to_carry().keys()
        taken |= {self._stored_as(n) for n in self.weights if self.linked.rules.leaves_out(n)}
        for name, tensor in self.weights.items():
            if name not in self.about.tied and name not in taken:
                self.problems.append(f"left over: {name} {list(tensor.shape)}")

    def assign(self) -> None:
        tensors, optimizer = self.linked.reader.tensors, self.optimizer
        for link, names in self.sources:
            weights = [self.weights[name] for name in names]
            for part, values in zip(link.parts, link.from_stored(weights), strict=True):
                values = recast(values, weights[0].dtype, self._weight_type(part))
                if optimizer and self._has_master(part):
                    optimizer.restore_master(part.tensor, values)
                else:
                    tensors.assign(part.tensor, values)
            self._assign_state(link, names)
        for name, layer in self.linked.counts_to_carry().items():
            CARRIED_COUNTS.pop(layer, None)
            if name in self.weights:
                CARRIED_COUNTS[layer] = self.weights[name].read()

    def _stored_as(self, name: str) -> str:
        return self.about.tied.get(name, name)

    def _find(self, link: Link, names: Sequence[str]) -> str:
        """The stored name of a tensor that has these names, or "". Any one of a tie will do."""
        found = list(dict.fromkeys(self._stored_as(n) for n in names if n in self.weights))
        if not found:
            # Only Torch counts batches, and only for a momentum of None.
            if names[0].rpartition(".")[2] != COUNT:
                own = f", for {link.label}" if link.label != names[0] else ""
                self.problems.append(f"missing: {names[0]}{own}")
            return ""
        if len(found) > 1:
            self.problems.append(f"tied in the model, but stored apart: {', '.join(found)}")
        for name in found:
            if (user := self.users.setdefault(name, link)) is not link:
                self.problems.append(
                    f"stored tied, but apart in the model: {user.label}, {link.label}"
                )
        return found[0]

    def _has_master(self, part: ModelTensor) -> bool:
        """A frozen parameter gets no new master, which would triple its memory."""
        if not (optimizer := self.linked.optimizer) or not optimizer.wants_master(part.tensor):
            return False
        return self.linked.trains(part) or optimizer.master(part.tensor) is not None

    def _weight_type(self, part: ModelTensor) -> str:
        return "float32" if self._has_master(part) else dtype_of(part.tensor)

    def _check_tensors(
        self,
        link: Link,
        labels: Sequence[str],
        stored: Sequence[StoredTensor],
        types: Sequence[str],
    ) -> bool:
        """Whether the stored tensors fit the link's parts, which have these `types`."""
        before = len(self.problems)
        for label, tensor, shape in zip(labels, stored, link.shapes, strict=True):
            if tensor.shape != shape:
                self.problems.append(
                    f"another shape: {label} is {list(tensor.shape)}, "
                    f"but {link.label} needs {list(shape)}"
                )
                continue
            if tensor.dtype != stored[0].dtype:
                self.problems.append(f"{', '.join(labels)} cannot be joined: their types differ")
            self.problems += [
                f"another type: {label} is {tensor.dtype}, and {dtype} would lose bits of it"
                for dtype in (set(types) & CODES.keys()) - {tensor.dtype}
                if not is_exact(tensor.read(), tensor.dtype, dtype)
            ]
        return len(self.problems) == before

    def _check_state(self, link: Link, names: Sequence[str]) -> None:
        if not (optimizer := self.optimizer):
            return
        if any(map(self.linked.trains, link.parts)):
            self.problems += [
                f"missing: the optimizer's state of {name}, which was not being trained"
                for name in names
                if name not in self.trained
            ]
        progress = {(frozenset(self.slots[n]) - {STEP}, self._steps(n)) for n in names}
        if len(progress) > 1:
            self.problems.append(
                f"{', '.join(names)} cannot be joined: they were not trained alike"
            )
            return
        ((stored, _),) = progress
        if not stored:  # it has had no gradient yet
            return
        if not all(map(self.linked.holds, link.parts)):
            self.problems.append(f"left over: the state of {link.label}, which the optimizer lacks")
            return
        types = [optimizer.slot_types(part.tensor) for part in link.parts]
        for slot in sorted(stored.union(*types)):
            labels = [f"{slot} of {name}" for name in names]
            if slot not in stored:
                self.problems.append(f"missing: {labels[0]}")
            elif not all(slot in each for each in types):
                self.problems.append(f"left over: {labels[0]}")
            else:
                tensors = [self.slots[name][slot] for name in names]
                self._check_tensors(link, labels, tensors, [each[slot] for each in types])

    def _assign_state(self, link: Link, names: Sequence[str]) -> None:
        if not (optimizer := self.optimizer):
            return
        stored = {slot: each for slot, each in self.slots[names[0]].items() if slot != STEP}
        arrays = {slot: link.from_stored([self.slots[n][slot] for n in names]) for slot in stored}
        for index, part in enumerate(link.parts):
            if self.linked.holds(part):
                types = optimizer.slot_types(part.tensor)
                slots = {s: recast(arrays[s][index], stored[s].dtype, types[s]) for s in stored}
                optimizer.restore(part.tensor, slots, self._steps(names[0]))

    def _steps(self, name: str) -> int | None:
        return int(self.slots[name][STEP].read()) if STEP in self.slots[name] else None
