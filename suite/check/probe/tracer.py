"""Records some steps of one rank layer by layer, for `--against`.

It only reads the original. To a port it gives the original's gradients, once it has recorded the
port's own: then each update has agreeing inputs, and rounding cannot grow from step to step.
"""

import atexit
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sameloss.suite.check.probe import describing, log, trace, weights
from sameloss.suite.check.probe.calls import Calls
from sameloss.suite.check.probe.exchange import Exchange
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.outline import Outline, outline_of
from sameloss.suite.check.probe.trace import Piece, RankFacts, Report, Trace, TracePlan
from sameloss.suite.live.holdings import Holdings
from sameloss.suite.live.protocol import Gradients, Settings
from sameloss.suite.live.reader import Reader

MAX_ELEMENTS = 500_000_000  # the store takes 12 bytes for each, and 16 with --same-start


class Tracer:
    """Traces the layers in each step, from a forward pass to an update or a call of the probe."""

    # From the first forward pass on.
    _reader: Reader
    _objects: Inventory
    _exchange: Exchange

    def __init__(self, folder: Path) -> None:
        self._plan: TracePlan = trace.read(folder / trace.PLAN)
        self._folder, self._index, self._ended = folder, -1, True
        self._rank, self._world = 0, 1
        self._outline, self._unwatched = Outline(), ""
        self._report: Report | None = None  # of the step that is under way, if it is traced
        self._calls: Calls | None = None
        self._unclipped: dict[str, list[Piece]] = {}  # by the live tensor's name
        self._applied: set[str] = set()
        self._evaluation: tuple[Report, Calls] | None = None
        self._awaits_evaluation = self._plan.evaluates

    def forward(self, objects: Inventory, layer: Any, rank: int, world: int) -> None:
        """Note the start of a forward pass that may be followed by a backward pass."""
        if self._ended:
            self._end_evaluation()
            self.step_ends(is_settled=True)  # again, for a second optimizer or a late all-gather
            self._objects, self._rank, self._world = objects, rank, world
            self._begin(layer)
        self._objects = objects
        if self._calls:
            self._calls.is_listening = True

    def evaluates(self) -> None:
        """Note the start of a forward pass with no gradients."""
        if self._calls and self._plan.pools:  # that before a step's first micro-batch is not seen
            self._calls.is_listening = False
        is_ready = self._index >= 0 and self._outline.forms and not self._unwatched
        if self._ended and self._awaits_evaluation and is_ready:
            self._awaits_evaluation, report = False, self._new_report()
            plan = replace(self._plan, pools=True)  # the two may use other sizes of batch
            self._evaluation = report, Calls(self._reader, self._outline.layers, report, plan)
            atexit.register(self._exits, os.getpid())

    def backward(self, loss: float | None) -> None:
        self._unclipped = {}
        if self._report and not self._ended:
            self._report.trace.ranks[0].losses += [] if loss is None else [loss]
            if self._calls:
                self._calls.backward(loss is not None)

    def backward_ends(self, scale: float) -> None:
        if not self._report or self._ended:
            return
        self._report.trace.passes += 1
        if self._report.trace.passes == self._plan.passes:
            holdings = self._holdings()
            self._report.trace.gradients |= dict.fromkeys(self._names(*self._parameters()))
            self._apply(self._report, list(holdings.accumulated()), scale)

    def clips(self, gradients: Gradients) -> None:
        """Take the gradients before a clip, by which time they are reduced."""
        if self._report and not (self._plan.is_outline or self._plan.passes):
            held = self._holdings().gradients_of(gradients)
            fresh = [each for each in held if each.key.full_name not in self._unclipped]
            self._unclipped |= self._exchange.gradients(fresh, trace.GRADIENTS)

    def applies(self, optimizer: Any, gradients: Gradients, scale: float) -> None:
        """Take the gradients that an optimizer's rule is about to use."""
        if not self._report:
            return
        held = list(self._holdings(optimizer).gradients_of(gradients))
        keys = (each.key.full_name for each in held)
        self._report.trace.strays += [key for key in keys if key not in self._outline.forms]
        if not self._plan.passes:
            self._report.trace.is_stepped |= any(self._names(h.key.full_name) for h in held)
            self._apply(self._report, held, scale)

    def update_starts(self, optimizer: Any) -> None:
        if not self._outline.forms:
            return
        rules: dict[int, Settings] = {}
        inside = self._reader.optimizers.inside(optimizer)
        for each in inside:
            rules |= self._reader.optimizers.rules(each)
        rates = {float(rule["learning rate"]) for rule in rules.values() if "learning rate" in rule}
        log.append(self._folder / f"{trace.RATES}-{self._rank}", [self._index, sorted(rates)])
        if not self._report:
            return
        holdings, step = self._holdings(optimizer), self._report.trace
        states = map(self._reader.optimizers.state, inside)
        for parameter in (each for state in states for each in state.parameters):
            for part in holdings.parts(parameter) if id(parameter) in rules else ():
                step.is_complete &= part.layer is not None
                for name in self._names(part.key.full_name):
                    step.rules[name] = describing.plain(rules[id(parameter)])
                    if part.key.full_name not in self._applied and not self._plan.passes:
                        step.gradients[name] = None

    def step_ends(self, is_settled: bool = False) -> None:
        """Write the step's report. It is settled if the trainer has done all of the step."""
        self._ended = True
        if self._calls:
            self._calls.stop()
        if not (report := self._report):
            return
        report.pieces = [each for each in report.pieces if each.moment != trace.AFTER]
        # A rank may get other ranks' new weights only after its own update.
        if (is_settled or self._world == 1) and not (self._plan.is_outline or self._plan.first):
            report.pieces += self._exchange.weights(self._holdings(), trace.AFTER)
        step = replace(report.trace, is_complete=report.trace.is_complete and is_settled)
        self._write(self._index, replace(report, trace=step))

    def _begin(self, layer: Any) -> None:
        plan, earlier = self._plan, self._report.pieces if self._report else []
        self._index, self._ended, self._report, self._calls = self._index + 1, False, None, None
        self._unclipped, self._applied = {}, set()
        if not self._index:
            self._meet(layer)
        if self._outline.obstacle:
            return
        if not self._index:
            self._exchange.start(self._holdings(), 0)
        if not plan.first <= self._index < plan.first + plan.steps:
            return
        report = self._report = self._new_report()
        if plan.first:
            report.pieces += self._exchange.weights(self._holdings(), trace.REACHED)
            self._exchange.start(self._holdings(), self._index)
        before = [replace(p, moment=trace.BEFORE) for p in earlier if p.moment == trace.AFTER]
        report.pieces += before or self._exchange.weights(self._holdings(), trace.BEFORE)
        tensors = self._outline.tensors
        frozen = [key for key in self._parameters() if not self._is_trained(key)]
        report.trace.gradients = dict.fromkeys(self._names(*frozen))
        report.trace.tensors = {} if plan.links else tensors
        if not self._unwatched:
            self._calls = Calls(self._reader, self._outline.layers, report, plan)

    def _meet(self, called: Any) -> None:
        """Find the models of the called layer's framework."""
        self._reader = next(each for each in self._objects.readers if each.models.layers(called))
        holdings = self._holdings()
        self._outline = outline_of(holdings)
        if sum(math.prod(form.shape) for form in self._outline.forms.values()) > MAX_ELEMENTS:
            self._outline = Outline(f"has more than {MAX_ELEMENTS:,} parameters")
        if any(self._reader.models.is_compiled(layers[""]) for _, layers in holdings.models):
            self._unwatched = "is compiled"
        self._exchange = Exchange(self._reader.tensors, self._outline, self._plan, self._rank)
        if self._outline.obstacle:
            self._write(0, self._new_report())

    def _apply(self, report: Report, held: list[Any], scale: float) -> None:
        held = [each for each in held if each.key.full_name not in self._applied]
        for key in weights.grouped(held):
            self._applied.add(key)
            report.trained += self._names(key)
            for name in self._names(key):  # a sparse one gets no sketch
                report.trace.gradients.pop(name, None)
        if self._plan.is_outline:
            return
        for key, pieces in self._exchange.apply(held, report, scale).items():
            unclipped = self._unclipped.pop(key, [])
            moment = trace.CLIPPED if unclipped else trace.GRADIENTS
            report.pieces += [*unclipped, *(replace(each, moment=moment) for each in pieces)]

    def _end_evaluation(self) -> None:
        if self._evaluation:
            (report, calls), self._evaluation = self._evaluation, None
            calls.stop()
            self._write(trace.EVALUATION, report)

    def _exits(self, pid: int) -> None:
        if pid == os.getpid():  # and not in a process that was forked since
            self._end_evaluation()

    def _new_report(self) -> Report:
        models, outline = self._reader.models, self._outline
        step = Trace(self._reader.framework, outline.obstacle, self._unwatched, self._index)
        step.layers = {n: describing.described(each, models) for n, each in outline.layers.items()}
        step.ranks, step.is_complete = [RankFacts()], True
        return Report(step, self._rank, self._world)

    def _write(self, what: int | str, report: Report) -> None:
        trace.write(trace.report_file(self._folder, what, self._rank), report)

    def _holdings(self, optimizer: Any = None) -> Holdings:
        found = (each for each in self._objects.holdings() if each.reader is self._reader)
        holdings = next(found, None) or Holdings(self._reader, [])
        known = holdings.optimizers
        inside = [] if optimizer is None else self._reader.optimizers.inside(optimizer)
        more = [each for each in inside if all(each is not other for other in known)]
        return replace(holdings, optimizers=[*known, *more]) if more else holdings

    def _parameters(self) -> list[str]:
        return [key for key, form in self._outline.forms.items() if not form.is_buffer]

    def _is_trained(self, key: str) -> bool:
        return any(self._outline.tensors[n].is_trained for n in self._outline.forms[key].names)

    def _names(self, *keys: str) -> list[str]:
        return [name for key in keys for name in self._exchange.names(key)]
