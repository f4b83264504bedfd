"""Decides from the traced steps and the whole run where a port first differs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from sameloss.suite.check.against import (
    coverage,
    framework_differences,
    layouts,
    messages,
    patterns,
)
from sameloss.suite.check.against.layouts import Spot
from sameloss.suite.check.against.losses import missing_step
from sameloss.suite.check.against.pairing import around, last_word
from sameloss.suite.check.against.places import (
    BATCH,
    BUFFER,
    GRADIENT,
    INPUT,
    LOSS,
    OUTPUT,
    WEIGHTS,
    Place,
    TracedStep,
)
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.ignoring import EVALUATION, MODEL, RATE, Ignoring
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, verdict
from sameloss.suite.live.protocol import Settings
from sameloss.suite.results import Difference, Gaps, Result

# Settings of a layer that mean the same in any layer, and that a few steps may not show.
LAYER_SETTINGS = ("epsilon", "approximate", "negative_slope")


@dataclass
class Walk:
    """Goes through traced steps place by place, up to the first that differs."""

    run: WholeRun
    agreeing: list[tuple[int, Place]] = field(default_factory=list)  # each with its step
    rearranged: set[Spot] = field(default_factory=set)
    problem: Result | None = None
    place: Place | None = None  # of the problem
    doubted: list[str] = field(default_factory=list)  # the guessed tensors that may be its cause
    # A difference of the frameworks that training does not read must not hide a later mistake.
    unread: Result | None = None
    layers: tuple[Difference, ...] = ()  # of the step that the report draws
    reached: int = 0  # the last step that was walked
    missed: int | None = None  # a later step that had to be walked, and could not be

    def through(self, steps: Sequence[TracedStep]) -> "Walk":
        for step in steps:
            if not self.problem:
                self._step(step, self._places(step))
                self.reached = self._number(step)
        return self

    def evaluation(self, step: TracedStep) -> str:
        """Walk through an evaluation, or say why it cannot be compared."""
        for side, trace in zip(patterns.SIDES, (step.original, step.port), strict=True):
            if trace.obstacle:
                return f"the {side} {trace.obstacle}"
        places = self._heeded(list(step.forward()))
        buffers = (name for name, each in step.original.tensors.items() if each.is_buffer)
        if self.unread or any(map(self.run.is_ignored, buffers)):
            return "it reads buffers that differ or are ignored"
        if step.original.index != step.port.index:
            return "the two evaluate after different steps"
        if not places or (places[0].stage == BATCH and places[0].differs):
            return "the two evaluate different samples"
        self._step(step, places, is_evaluation=True)
        return ""

    def _places(self, step: TracedStep) -> list[Place]:
        gradients = self._heeded(list(step.gradients()))
        loss = self.run.losses.get(self._number(step))
        # A mistake in the loss reaches the last layer's gradient.
        last = next((each for each in gradients if not each.is_noise), None)
        is_sure = not (self.run.is_split or step.original.reached)  # the run had other weights
        is_judged = is_sure or (last is not None and last.differs)
        places = [
            *(() if step.original.index else step.starts()),
            *step.reached(self.run.is_ignored),
            *step.forward(),
        ]
        places += [loss] if loss and (is_judged or not loss.differs) else []
        return self._heeded([*places, *gradients, *step.clips(), *step.updates(), *step.buffers()])

    def _step(self, step: TracedStep, places: list[Place], is_evaluation: bool = False) -> None:
        number = self._number(step)
        self.rearranged |= (spots := layouts.rearranged(step, places, self.rearranged))
        earlier: list[Place] = []
        passed: list[Place] = []  # as laid out otherwise, since the last one that agrees
        for place in places:
            if not place.differs:
                earlier.append(place)
                passed.clear()
            elif layouts.spot(place) in spots:
                passed.append(place)
            else:
                when = f"the evaluation after step {number}" if is_evaluation else f"step {number}"
                result = messages.described(step, when, place, earlier, passed)
                if place.stage == BUFFER and framework_differences.explanation(step, place):
                    self.unread = self.unread or result
                    continue
                self.problem, self.place = result, place
                self.doubted = [] if self.agreeing else _doubted(step, place, places)
                break
        self.agreeing += [(number, place) for place in earlier]
        if self.problem or not self.layers:
            shown = (place for place in places if layouts.spot(place) not in spots)
            self.layers = tuple(place.difference(number) for place in shown)

    def _heeded(self, places: list[Place]) -> list[Place]:
        return [place for place in places if not _is_ignored(place, self.run.is_ignored)]

    def _number(self, step: TracedStep) -> int:
        return self.run.original.numbers[0] + step.original.index


def suspect_step(walk: Walk) -> int | None:
    """Pick a step past those walked that must be traced too: the first whose loss differs, or the
    last one if the losses cannot be related."""
    run = walk.run
    apart = [number for number, place in run.losses.items() if place.differs]
    last = run.original.numbers[: len(run.port.numbers)][-1]
    if walk.problem or not apart or walk.reached >= last:
        return None
    number = apart[0] if apart[0] > walk.reached else last
    return None if any(at <= number for at, _ in other_causes(run)) else number


def judge_port(steps: Sequence[TracedStep], walk: Walk, evaluation: TracedStep | None) -> Result:
    """Give the verdict on a port: the first place at which it differs, or what a pass rests on."""
    run, losses = walk.run, walk.run.losses
    result = walk.problem or _later(walk) or unfelt(steps, run)
    notes = coverage.left_out(steps[0])
    is_evaluated = run.original.evaluation or run.port.evaluation
    if not result and is_evaluated and not run.is_ignored.word(EVALUATION):
        if reason := walk.evaluation(evaluation) if evaluation else _unevaluated(run):
            notes.append(f"No evaluation was compared: {reason}.")
            evaluation = None
        result = walk.problem
    else:
        evaluation = None
    weighed = [place.difference(n) for n, place in walk.agreeing]
    weighed += [p.difference(n) for n, p in losses.items() if not (walk.problem or p.differs)]
    closest = max((each for each in weighed if each.bound), key=lambda d: d.ratio, default=None)
    judged = [place for _, place in walk.agreeing]
    if not (result := result or walk.unread) and (doubt := coverage.doubt(judged, steps, run)):
        result = verdict(CANNOT_TELL, *doubt)
    if not result and walk.missed is not None:
        result = messages.untraced(walk.missed)
    if not result:
        lines = coverage.covered(judged, closest, steps, run, walk.reached, evaluation)
        result = verdict(PASS, *lines)
    rows = [(number, place.gap, place.bound) for number, place in losses.items()]
    is_drawn = rows and not (run.is_split and any(each.differs for each in losses.values()))
    gaps = (Gaps("port against original", *zip(*rows, strict=True)),) if is_drawn else ()
    return replace(result, notes=tuple(notes), gaps=gaps, closest=closest, layers=walk.layers)


def _unevaluated(run: WholeRun) -> str:
    """Say which run shows no evaluation, although another does."""
    sides = zip(patterns.SIDES, patterns.SIDES[::-1], (run.original, run.port), strict=True)
    for side, other, own in sides:
        if not own.evaluation:
            unwatched = own.traces[0].unwatched
            return f"the {side} {unwatched}" if unwatched else f"only the {other} makes one"
    return "the original's perturbed run makes none"


def _doubted(step: TracedStep, place: Place, places: Sequence[Place]) -> list[str]:
    """List the guessed tensors that are used before the place, and that no agreeing output of a
    layer around them has borne out."""
    if place.stage not in (INPUT, OUTPUT, LOSS, GRADIENT):
        return []
    agreeing = {each.names[1] for each in places if each.stage == OUTPUT and not each.differs}
    end = place.calls.port.span[place.stage == OUTPUT] if place.calls else None
    called = {event.layer for event in step.port.events[:end]}
    found = []
    for name in sorted(step.pairing.guessed):
        layers = list(around(step.port.tensors[name].layer))
        is_used = not place.calls or layers[0] in called
        if is_used and agreeing.isdisjoint(layers[1:] if layers[2:] else layers):
            found.append(step.port.tensors[name].name)
    return list(dict.fromkeys(found))


def unfelt(steps: Sequence[TracedStep], run: WholeRun) -> Result | None:
    """The first setting that differs, though by too little to show in these steps."""
    for number, step in enumerate(steps, run.original.numbers[0]):
        for name, ours, theirs in _settings(step):
            for setting, contrast in messages.contrasted(ours, theirs).items():
                is_ignored = run.is_ignored.word if setting == RATE else run.is_ignored
                if not is_ignored(setting) and not run.is_ignored(name):
                    return messages.unfelt(number, name, contrast)
    return None


def _settings(step: TracedStep) -> Iterator[tuple[str, Settings, Settings]]:
    original, port = step.original, step.port
    for ours, theirs in step.pairing.tensors:
        if original.gradients.get(ours) is not None:
            yield ours, original.rules.get(ours, {}), port.rules.get(theirs, {})
    for pair in step.counted_calls:
        given = original.layers[pair.original.layer].settings
        chosen = {name: given[name] for name in LAYER_SETTINGS if given.get(name) is not None}
        other = port.layers[pair.port.layer].settings
        yield pair.original.layer, chosen, {k: v for k, v in other.items() if v is not None}


def _is_ignored(place: Place, ignoring: Ignoring) -> bool:
    if place.stage in (BATCH, LOSS):
        return ignoring.word(place.stage)
    is_model = not all(map(last_word, place.names))
    return (is_model and ignoring.word(MODEL)) or any(map(ignoring, filter(None, place.names)))


def other_causes(run: WholeRun) -> list[tuple[int, Result]]:
    """List the differences in what a step is given, each with the first loss that it can change."""
    batches = [] if run.is_ignored.word(BATCH) else run.batches_apart() or []
    rates = [] if run.is_ignored.word(RATE) else run.rates_apart()
    found = [(n + 1, messages.later_rates(n, *sides)) for n, *sides in rates]
    return found + [(number, messages.later_batch(number)) for number in batches]


def _later(walk: Walk) -> Result | None:
    """The first difference past the traced steps. Within a step, the cause comes first."""
    found = other_causes(run := walk.run)
    apart = [] if run.is_split else [(n, p) for n, p in run.losses.items() if p.differs]
    for number, place in apart[:1]:
        is_walked = any(at == number for at, _ in walk.agreeing)
        has_weights = any(each.stage == WEIGHTS for _, each in walk.agreeing)
        found.append((number, messages.later_loss(number, place, is_walked, has_weights)))
    if found:
        return min(found, key=lambda each: each[0])[1]
    missing = missing_step(run.original, run.port)
    return verdict(FAIL, missing) if missing else None
