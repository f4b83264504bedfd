"""Fills the entry of the step that is under way, with the state at each of its moments."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.keys import Kind
from sameloss.suite.check.probe import environment
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import INPUT, SCALE, Entry, ProbePlan, State
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.values import Values, leaves


@contextmanager
def collector_paused() -> Iterator[None]:
    """Reading the state makes many objects that soon go. If Python's garbage collector saw them,
    it would search all of the trainer's objects every few steps."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class OpenStep:
    """One step on one rank. `find` searches for the trainer's objects, when they are first used."""

    def __init__(
        self, plan: ProbePlan, values: Values, find: Callable[[], Inventory], entry: Entry
    ) -> None:
        self._plan, self._values, self._find, self.entry = plan, values, find, entry
        self._objects: Inventory | None = None
        self._has_begun_update = False
        self._with_gradients = 0  # how many of its micro-batches have their gradients recorded
        self.elements = 0  # a hash of the inputs' elements, in any order

    @property
    def objects(self) -> Inventory:
        if self._objects is None:
            with collector_paused():
                self._objects = self._find()
        return self._objects

    @property
    def loss_scale(self) -> float:
        return float(Observation(self.objects).scalers().get(SCALE, 1)) or 1

    def forget_objects(self) -> None:
        self._objects = None

    def forget_update(self) -> None:
        self.entry.before, self._has_begun_update = {}, False

    @collector_paused()
    def record_micro_batch(self) -> State:
        """Record the state that a new micro-batch starts from, and return its generators."""
        seen = self._observation()
        state = dict(generators := seen.generators())
        if self.entry.is_detailed:
            state |= seen.tensors.buffers() | seen.modes() | seen.scalers()
        self.entry.micro_batches.append(state)
        return generators

    def record_inputs(self, inputs: Any) -> None:
        # What needs a gradient was computed, as by the stage before.
        data = [None if self._needs_gradient(each) else each for each in leaves(inputs)]
        with suppress(RuntimeError):  # under vmap it has no memory; the verdict says "Not seen"
            self.entry.micro_batches[-1][INPUT] = self._values.fingerprint(data)
            self.elements += self._values.elements(data) if self._plan.two_commands else 0
            if self._plan.places_shards or self._plan.is_traced:
                self._values.add_samples(self.entry.batch, "input", data)

    @collector_paused()
    def record_accumulated(self) -> None:
        """Record the gradients to which a micro-batch's first backward pass is about to add."""
        if self.entry.is_detailed and self._with_gradients < len(self.entry.micro_batches):
            seen = Observation(self.objects)
            self.entry.micro_batches[-1] |= seen.tensors.gradients() | seen.hooks()
            self._with_gradients = len(self.entry.micro_batches)

    def record_loss(self, loss: Any) -> None:
        if (value := self._values.mean(loss)) is not None:
            self.entry.losses.append(value / self.loss_scale)
            self.entry.types.append(dtype_of(loss))

    @collector_paused()
    def record_before(self, optimizer: Any = None, has_gradients: bool = True) -> None:
        """Record the state that the step's first update starts from.

        It is the one pass over all the tensors in a step. So what an update does shows only in the
        next step, together with all that follows it, such as a new average."""
        if self._has_begun_update:
            return
        self._has_begun_update = True
        entry, seen = self.entry, self._observation()
        if entry.is_detailed:
            entry.before = seen.tensors.updated() | seen.optimizers() | seen.schedulers()
            entry.before |= seen.hyperparameters() if self._plan.places_shards else {}
            self._drop_stale_gradients(seen, optimizer)
        entry.sampled |= seen.tensors.sampled_weights()
        entry.sampled |= seen.tensors.sampled_gradients() if has_gradients else {}

    @collector_paused()
    def sample_gradients(self) -> None:
        self.entry.sampled |= self._observation().tensors.sampled_gradients()

    @collector_paused()
    def record_after(self, is_probed: bool, may_end: bool) -> None:
        entry, seen = self.entry, self._observation()
        entry.after |= seen.generators() | seen.modes() | seen.scalers()
        entry.after |= seen.optimizers() | seen.schedulers()
        if entry.is_detailed:
            entry.after |= seen.tensors.buffers() | seen.hooks()
            entry.shapes = seen.tensors.cache_shapes()
            if is_probed:  # the probe may be given objects that no hook has seen
                entry.after |= seen.tensors.updated(entry.before.keys())
        if may_end:
            entry.left = seen.tensors.updated()
        entry.frameworks = seen.frameworks

    def describe_trainer(self, autocasts: set[str]) -> None:
        """Add what only a process's first entry has."""
        entry, seen, readers = self.entry, self._observation(), self._values.readers
        entry.weight_types = sorted(seen.tensors.weight_types())
        entry.types = sorted({*entry.types, *entry.weight_types, *autocasts, *seen.computes_in()})
        entry.tunes_kernels = any(reader.process.tunes_kernels() for reader in readers)
        entry.found = self.objects.described()
        if self._plan.is_traced:
            used = [reader for reader in readers if reader.framework in entry.frameworks]
            entry.environment = environment.described(used)

    def _observation(self) -> Observation:
        return Observation(self.objects, self.entry.shards if self._plan.places_shards else None)

    def _drop_stale_gradients(self, seen: Observation, optimizer: Any) -> None:
        """Leave out the gradients that this update does not use, as those of a GAN's other half."""
        if any(key.kind is Kind.GRADIENTS for state in self.entry.micro_batches for key in state):
            readers = self._values.readers
            inner = ((r, each) for r in readers for each in r.optimizers.inside(optimizer))
            updating = {id(p) for r, each in inner for p in r.optimizers.state(each).parameters}
            for key in seen.tensors.stale_gradients(updating):
                for state in self.entry.micro_batches:
                    state.pop(key, None)

    def _needs_gradient(self, value: Any) -> bool:
        reader = self._values.reader(value)
        return bool(reader and reader.tensors.needs_gradient(value))
