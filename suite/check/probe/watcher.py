"""Follows a trainer through its frameworks' hooks, and makes an entry of each step."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.keys import Kind
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.check.probe import bridging, describing, environment
from sameloss.suite.check.probe.draws import Draws
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import (
    ELEMENTS,
    HOOKS,
    INPUT,
    PROBE,
    SCALE,
    VARIABLE,
    Entry,
    Order,
    ProbePlan,
    State,
    Writer,
)
from sameloss.suite.check.probe.object_search import Search
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.tracer import Tracer
from sameloss.suite.check.probe.values import Values, leaves
from sameloss.suite.live.reader import Reader

# The variables in which launchers give a rank and a world size.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
MAX_UNCLAIMED, FRESH_SEARCHES = 10_000, 4
WHOLE_SEARCHES = {0, 1, *(8**power for power in range(1, 11))}  # after so many steps
_readers: dict[str, Reader] = {}


def install() -> None:
    """Hook each framework that the trainer has imported by now."""
    for name in FRAMEWORKS:
        module = sys.modules.get(name)  # noqa: TID251 (never import a new one)
        if name not in _readers and hasattr(module, "nn") and VARIABLE in os.environ:
            reader = _readers[name] = backend_for(name).reader()
            reader.hooks.install(current)
            plan = ProbePlan.parse(os.environ[VARIABLE])
            if plan.cpu_bridge:
                bridging.turn_on(backend_for(name), plan.folder)
            if plan.is_traced:
                describing.note_sites(reader.models.LAYER, name)
                reader.tracing.install(lambda: current().tracer)
            current.cache_clear()


@functools.cache
def current() -> "Watcher":
    return Watcher(ProbePlan.parse(os.environ[VARIABLE]))


os.register_at_fork(after_in_child=current.cache_clear)


class Watcher:
    """Records steps as the hooks' `Listener`. An update ends a step until the probe is called."""

    # Of the step that is under way.
    _objects: Inventory | None
    _leading: Any  # the layer whose call starts a micro-batch
    _has_begun_update: bool
    _is_replayed: bool
    _learned: bool  # whether a backward pass came since the last update
    _with_gradients: int  # how many of its micro-batches have their gradients recorded

    def __init__(self, plan: ProbePlan) -> None:
        self.plan, self.last_step = plan, 0
        self._readers = list(_readers.values())
        self.values, self._search = Values(self._readers), Search(self._readers)
        self._writers: dict[str, Writer] = {}
        self._channel = plan.channel or HOOKS
        self._order, self._steps, self._calls = Order(), 0, 0
        self._loader_started = self._new_loader = False
        self._autocasts: set[str] = set()
        self._threads = 0  # how many there were at the end of the first step
        self._unclaimed: Entry | None = None  # all steps so far, in case a probe makes one of them
        self._main: Callable[[], Any] = lambda: None  # the layer that this process called first
        self._tracer = Tracer(plan.folder) if plan.is_traced else None
        self._draws, self._own_generators = Draws(), dict[str, Any]()
        self._begin()

    def optimizer_is_built(self) -> None:
        if not self._calls:  # the model has been initialised by now
            self._draws = Draws()
            self._draws.skip(self._generators())

    def loader_starts(self) -> None:
        self._loader_started = True

    def loader_seed_starts(self) -> None:
        self._draws.count(self._generators())

    def loader_seed_ends(self) -> None:
        self._draws.skip(self._generators())

    def forward(self, layer: Any, inputs: Any, training: bool, autocast: str | None) -> None:
        """Note that a layer with parameters is called, and not by another layer."""
        if not training:
            self._loader_started = False  # it was the loader of an evaluation
            if self._tracer:
                self._tracer.evaluates()
            return
        self._autocasts |= {autocast} if autocast else set()
        if not (self._steps or self._learned) and 0 < self._calls < FRESH_SEARCHES:
            self._objects = None  # the call before may have been a dry run, before the set-up
            if self._leading is not None and self.objects.is_stray(self._leading):
                self._leading, self._main = None, lambda: None
        self._calls += 1
        self._main = weakref.ref(layer) if self._main() is None else self._main
        self.objects.called(layer)
        if self._tracer:
            self._tracer.forward(self.objects, layer, *self._rank_and_world())
        if self._leading is layer or (self._leading is None and not self.objects.is_stray(layer)):
            self._leading = layer
            self._new_loader, self._loader_started = self._loader_started, False
            self._micro_batch()
            # What needs a gradient was computed, as by the stage before.
            data = [None if self._needs_gradient(x) else x for x in leaves(inputs)]
            with suppress(RuntimeError):  # under vmap it has no memory; the verdict says "Not seen"
                self.entry.micro_batches[-1][INPUT] = self.values.fingerprint(data)
                self.elements += self.values.elements(data) if self.plan.two_commands else 0
                if self.plan.places_shards or self.plan.is_traced:
                    self.values.add_samples(self.entry.batch, "input", data)

    def backward(self, loss: Any) -> None:
        """Note a backward pass. `loss` is None if it starts from a later stage's gradient."""
        if not self.entry.micro_batches:
            self._micro_batch()
        self.entry.new_epoch |= self._new_loader  # an evaluation's loader leads to no backward pass
        self._new_loader = False
        seen = Observation(self.objects)
        if self.entry.is_detailed and self._with_gradients < len(self.entry.micro_batches):
            self.entry.micro_batches[-1] |= seen.tensors.gradients() | seen.hooks()
            self._with_gradients = len(self.entry.micro_batches)
        if not self.objects.optimizers:
            self._record_before()
        if self._channel == HOOKS and (value := self.values.mean(loss)) is not None:
            self.entry.losses.append(value / (float(seen.scalers().get(SCALE, 1)) or 1))
            self.entry.types.append(dtype_of(loss))
        self._leading, self._learned = None, True
        if self._tracer:
            self._tracer.backward(self.values.mean(loss))

    def backward_ends(self) -> None:
        if self._tracer:
            self._tracer.backward_ends(
                float(Observation(self.objects).scalers().get(SCALE, 1)) or 1
            )

    def update_starts(self, optimizer: Any) -> None:
        if self._tracer:
            self._tracer.update_starts(optimizer)
        if not self.objects.optimizers:
            self.entry.before, self._has_begun_update = {}, False
        self.objects.add("optimizer", "", optimizer)
        self._record_before(optimizer)

    def update_continues(self) -> None:
        self.entry.sampled |= self._observation().tensors.sampled_gradients()

    def update_ends(self) -> None:
        if not self._learned:  # it only fills an optimizer before a load, or is a second optimizer
            if not self.entry.micro_batches:
                self._begin(self.entry.new_epoch)
            return
        self._learned = False
        if self._tracer and self._channel != HOOKS:
            self._tracer.step_ends()
        if self._channel == HOOKS:
            if not self.plan.channel:
                self._keep_for_the_probe()
            self.entry.imports_probe = "sameloss.probe" in sys.modules  # noqa: TID251
            if self.plan.two_commands:
                self.entry.after[ELEMENTS] = str(self.elements % 2**64)
            self.end_step(HOOKS, self._steps + 1)

    def warm_up_ends(self) -> None:
        """Drop the warm-up, which would count as the probe's step."""
        if not self._is_replayed:  # or the step is real, and captures one more graph
            self._unclaimed = None
            self._begin()

    def replay_starts(self) -> None:
        """A graph may hold the whole step, so this is the last moment to see how that begins."""
        if not self.entry.micro_batches:
            self._micro_batch()
            self._record_before(has_gradients=False)
            self._is_replayed = True

    def probe_is_called(self) -> bool:
        """Let the probe end the steps from now on, and return whether it was called before."""
        if PROBE in self._writers:
            return True
        if self._unclaimed:
            self._keep_for_the_probe()
            self.entry = self._unclaimed
        self._channel, self._steps, self._unclaimed = PROBE, 0, None
        return False

    @property
    def tracer(self) -> Tracer:
        assert self._tracer
        return self._tracer

    @property
    def objects(self) -> Inventory:
        if self._objects is None:
            is_whole = self._steps in WHOLE_SEARCHES
            self._objects = Inventory(self._readers, self._search.run(whole=is_whole))
            if (main := self._main()) is not None:
                self._objects.called(main)
        return self._objects

    def end_step(self, channel: str, number: int) -> None:
        if self._tracer:
            self._tracer.step_ends(is_settled=channel == PROBE)
        self.entry.step = number
        self._record_after()
        if channel not in self._writers:
            self._writers[channel] = Writer(self.plan, channel, *self._rank_and_world())
        self._writers[channel].write(self.entry)
        self.last_step, self._steps = number, self._steps + 1
        self._order = self._writers[channel].wait()
        self._begin()
        self._channel = PROBE if self._order.quiet else self._channel
        if self._order.signal:
            os.kill(os.getpid(), self._order.signal)

    def _begin(self, new_epoch: bool = False) -> None:
        self.entry = Entry(is_detailed=self._order.detailed, new_epoch=new_epoch)
        self._objects = self._leading = None
        self._learned = self._has_begun_update = self._is_replayed = False
        self._with_gradients = self.elements = 0

    def _keep_for_the_probe(self) -> None:
        earlier = self._unclaimed.micro_batches if self._unclaimed else []
        micro_batches = [*earlier, *self.entry.micro_batches][:MAX_UNCLAIMED]
        self._unclaimed = replace(self._unclaimed or self.entry, micro_batches=micro_batches)

    def _micro_batch(self) -> None:
        seen = self._observation()
        self._draws.count(state := seen.generators())
        if self.entry.is_detailed:
            state |= seen.tensors.buffers() | seen.modes() | seen.scalers()
        self.entry.micro_batches.append(state)

    def _generators(self) -> State:
        """Between steps, when a search for the objects would come too early."""
        objects = Inventory(self._readers)
        objects.generators = self._own_generators
        return Observation(objects).generators()

    def _observation(self) -> Observation:
        return Observation(self.objects, self.entry.shards if self.plan.places_shards else None)

    def _record_before(self, optimizer: Any = None, has_gradients: bool = True) -> None:
        """Record the state that the step's first update starts from.

        It is the one pass over all the tensors in a step. So what an update does shows only in the
        next step, together with all that follows it, such as a new average."""
        if self._has_begun_update:
            return
        self._has_begun_update = True
        entry, seen = self.entry, self._observation()
        if entry.is_detailed:
            entry.before = seen.tensors.updated() | seen.optimizers() | seen.schedulers()
            entry.before |= seen.hyperparameters() if self.plan.places_shards else {}
            self._drop_stale_gradients(seen, optimizer)
        entry.sampled |= seen.tensors.sampled_weights()
        entry.sampled |= seen.tensors.sampled_gradients() if has_gradients else {}

    def _drop_stale_gradients(self, seen: Observation, optimizer: Any) -> None:
        """Leave out the gradients that this update does not use, as those of a GAN's other half."""
        if any(key.kind is Kind.GRADIENTS for state in self.entry.micro_batches for key in state):
            inner = ((r, each) for r in self._readers for each in r.optimizers.inside(optimizer))
            updating = {id(p) for r, each in inner for p in r.optimizers.state(each).parameters}
            for key in seen.tensors.stale_gradients(updating):
                for state in self.entry.micro_batches:
                    state.pop(key, None)

    def _record_after(self) -> None:
        entry, seen = self.entry, self._observation()
        entry.after |= seen.generators() | seen.modes() | seen.scalers()
        entry.after |= seen.optimizers() | seen.schedulers()
        if self._learned and self.objects.scalers:  # it has skipped the update, and changed nothing
            self._record_before(has_gradients=False)
        if entry.is_detailed:
            entry.after |= seen.tensors.buffers() | seen.hooks()
            entry.shapes = seen.tensors.cache_shapes()
            if self._channel == PROBE:  # it may be given objects that no hook has seen
                entry.after |= seen.tensors.updated(entry.before.keys())
        if self._is_replayed:  # a graph keeps its gradients until the next replay
            entry.sampled |= seen.tensors.sampled_gradients()
        if self._order.may_end:
            entry.left = seen.tensors.updated()
        self._draws.count({k: v for k, v in entry.after.items() if k.kind is Kind.RNG})
        entry.drawn, self._own_generators = self._draws.take(), self.objects.generators
        self._threads = self._threads or threading.active_count()
        entry.new_threads = threading.active_count() > self._threads
        entry.frameworks = seen.frameworks
        if not self._steps:
            entry.weight_types = sorted(seen.tensors.weight_types())
            types = {*entry.types, *entry.weight_types, *self._autocasts, *seen.computes_in()}
            entry.types = sorted(types)
            entry.tunes_kernels = any(reader.process.tunes_kernels() for reader in self._readers)
            entry.found = self.objects.described()
            if self.plan.is_traced:
                readers = [each.reader for each in self.objects.holdings()]
                entry.environment = environment.described(readers)

    def _needs_gradient(self, value: Any) -> bool:
        reader = self.values.reader(value)
        return bool(reader and reader.tensors.needs_gradient(value))

    def _rank_and_world(self) -> tuple[int, int]:
        for reader in self._readers:
            if found := reader.process.rank_and_world():
                return found
        for names in RANK_VARIABLES:
            rank, world = (os.environ.get(name, "") for name in names)
            if rank.isdecimal() and world.isdecimal():
                return int(rank), int(world)
        return 0, 1
