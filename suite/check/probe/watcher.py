"""Follows a trainer through its frameworks' hooks, and tells where each step begins and ends."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sameloss.common.state.keys import Kind
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.check.probe import bridging, describing, environment
from sameloss.suite.check.probe.draws import Draws
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import (
    ELEMENTS,
    HOOKS,
    PROBE,
    VARIABLE,
    Entry,
    Order,
    ProbePlan,
    State,
    Writer,
)
from sameloss.suite.check.probe.object_search import Search
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.open_step import OpenStep, collector_paused
from sameloss.suite.check.probe.tracer import Tracer
from sameloss.suite.check.probe.values import Values
from sameloss.suite.live.reader import Reader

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

    step: OpenStep
    _leading: Any  # the layer whose call starts a micro-batch of that step
    _is_replayed: bool
    _learned: bool  # whether a backward pass came since the last update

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
            self.step.forget_objects()  # the call before may have been a dry run, before set-up
            if self._leading is not None and self.objects.is_stray(self._leading):
                self._leading, self._main = None, lambda: None
        self._calls += 1
        self._main = weakref.ref(layer) if self._main() is None else self._main
        self.objects.called(layer)
        if self._tracer:
            self._tracer.forward(self.objects, layer, *environment.rank_and_world(self._readers))
        if self._leading is layer or (self._leading is None and not self.objects.is_stray(layer)):
            self._leading = layer
            self._new_loader, self._loader_started = self._loader_started, False
            self._micro_batch()
            self.step.record_inputs(inputs)

    def backward(self, loss: Any) -> None:
        """Note a backward pass. `loss` is None if it starts from a later stage's gradient."""
        if not self.entry.micro_batches:
            self._micro_batch()
        self.entry.new_epoch |= self._new_loader  # an evaluation's loader leads to no backward pass
        self._new_loader = False
        self.step.record_accumulated()
        if not self.objects.optimizers:
            self.step.record_before()
        if self._channel == HOOKS:
            self.step.record_loss(loss)
        self._leading, self._learned = None, True
        if self._tracer:
            self._tracer.backward(self.values.mean(loss))

    def backward_ends(self) -> None:
        if self._tracer:
            self._tracer.backward_ends(self.step.loss_scale)

    def update_starts(self, optimizer: Any) -> None:
        if self._tracer:
            self._tracer.update_starts(optimizer)
        if not self.objects.optimizers:
            self.step.forget_update()
        self.objects.add("optimizer", "", optimizer)
        self.step.record_before(optimizer)

    def update_continues(self) -> None:
        self.step.sample_gradients()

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
                self.entry.after[ELEMENTS] = str(self.step.elements % 2**64)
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
            self.step.record_before(has_gradients=False)
            self._is_replayed = True

    def probe_is_called(self) -> bool:
        """Let the probe end the steps from now on, and return whether it was called before."""
        if PROBE in self._writers:
            return True
        if self._unclaimed:
            self._keep_for_the_probe()
            self.step.entry = self._unclaimed
        self._channel, self._steps, self._unclaimed = PROBE, 0, None
        return False

    @property
    def tracer(self) -> Tracer:
        assert self._tracer
        return self._tracer

    @property
    def entry(self) -> Entry:
        return self.step.entry

    @property
    def objects(self) -> Inventory:
        return self.step.objects

    def end_step(self, channel: str, number: int) -> None:
        if self._tracer:
            self._tracer.step_ends(is_settled=channel == PROBE)
        self.entry.step = number
        self._record_end()
        if channel not in self._writers:
            self._writers[channel] = Writer(
                self.plan, channel, *environment.rank_and_world(self._readers)
            )
        with collector_paused():
            self._writers[channel].write(self.entry)
        self.last_step, self._steps = number, self._steps + 1
        self._order = self._writers[channel].wait()
        self._begin()
        self._channel = PROBE if self._order.quiet else self._channel
        if self._order.signal:
            os.kill(os.getpid(), self._order.signal)

    def _begin(self, new_epoch: bool = False) -> None:
        entry = Entry(is_detailed=self._order.detailed, new_epoch=new_epoch)
        self.step = OpenStep(self.plan, self.values, self._find_objects, entry)
        self._leading, self._learned, self._is_replayed = None, False, False

    def _find_objects(self) -> Inventory:
        objects = Inventory(self._readers, self._search.run(whole=self._steps in WHOLE_SEARCHES))
        if (main := self._main()) is not None:
            objects.called(main)
        return objects

    def _keep_for_the_probe(self) -> None:
        earlier = self._unclaimed.micro_batches if self._unclaimed else []
        micro_batches = [*earlier, *self.entry.micro_batches][:MAX_UNCLAIMED]
        self._unclaimed = replace(self._unclaimed or self.entry, micro_batches=micro_batches)

    def _micro_batch(self) -> None:
        self._draws.count(self.step.record_micro_batch())

    def _generators(self) -> State:
        """Between steps, when a search for the objects would come too early."""
        objects = Inventory(self._readers)
        objects.generators = self._own_generators
        return Observation(objects).generators()

    def _record_end(self) -> None:
        step, entry = self.step, self.entry
        if self._learned and self.objects.scalers:  # it has skipped the update, and changed nothing
            step.record_before(has_gradients=False)
        step.record_after(is_probed=self._channel == PROBE, may_end=self._order.may_end)
        if self._is_replayed:  # a graph keeps its gradients until the next replay
            step.sample_gradients()
        self._draws.count({k: v for k, v in entry.after.items() if k.kind is Kind.RNG})
        entry.drawn, self._own_generators = self._draws.take(), self.objects.generators
        self._threads = self._threads or threading.active_count()
        entry.new_threads = threading.active_count() > self._threads
        if not self._steps:
            step.describe_trainer(self._autocasts)
