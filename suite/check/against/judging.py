"""Decides from the traced steps and the whole run where a port first differs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sameloss.common.state.keys import Kind
from sameloss.suite.check.against import coverage, framework_differences, messages
from sameloss.suite.check.against.losses import missing_step
from sameloss.suite.check.against.places import BATCH, BUFFER, LOSS, Place, TracedStep
from sameloss.suite.check.against.whole_run import RATE, WholeRun
from sameloss.suite.check.ignoring import Ignoring
from sameloss.suite.check.verdict import Outcome, Verdict
from sameloss.suite.live.protocol import Settings
from sameloss.suite.results import Difference, Gaps

# Settings of a layer that mean the same in any layer, and that a few steps may not show.
LAYER_SETTINGS = ("epsilon", "approximate", "negative_slope")


class _Problem(NamedTuple):
    lines: list[str]
    lost: Kind | None = None
    outcome: Outcome = Outcome.FAIL


def judge_port(steps: Sequence[TracedStep], run: WholeRun, is_ignored: Ignoring) -> Verdict:
    """Give the verdict on a port: the first place at which it differs, or what a pass rests on."""
    losses = {} if is_ignored(LOSS) else run.losses
    rows = [(number, place.gap, place.bound) for number, place in losses.items()]
    gaps = [Gaps("port against original", *zip(*rows, strict=True))] if rows else []
    agreeing: list[tuple[int, Place]] = []
    # A difference of the frameworks that training does not read must not hide a later mistake.
    problem = unread = None
    layers: list[Difference] = []
    for index, step in enumerate(steps):
        number = run.original.numbers[0] + index
        places = [] if index else list(step.starts())
        places += [*step.forward(), *filter(None, [losses.get(number)])]
        places += [*step.gradients(), *step.updates(), *step.buffers()]
        places = [p for p in places if not any(map(is_ignored, _names(p)))]
        earlier: list[Place] = []
        for place in places:
            if not place.differs:
                earlier.append(place)
            elif place.stage == BUFFER and framework_differences.explanation(step, place):
                unread = unread or _Problem(messages.described(step, number, place, earlier))
            else:
                problem = _explained(step, number, place, earlier)
                break
        agreeing += [(number, place) for place in earlier]
        if problem or not index:
            layers = [place.difference(number) for place in places]
        if problem:
            break
    weighed = [
        place.difference(n) for n, place in (*agreeing, *([] if problem else losses.items()))
    ]
    closest = max((each for each in weighed if each.bound), key=lambda d: d.ratio, default=None)
    judged = [place for _, place in agreeing]
    problem = (
        problem or _later(run, losses, is_ignored) or _unfelt(steps, run, is_ignored) or unread
    )
    if not problem and (doubt := coverage.doubt(judged, steps, run, is_ignored)):
        problem = _Problem(doubt, outcome=Outcome.CANNOT_TELL)
    lines, lost, outcome = problem or _Problem(
        coverage.covered(judged, closest, steps, run, is_ignored), outcome=Outcome.PASS
    )
    notes = coverage.left_out(steps[0])
    return Verdict(outcome, lines, [str(lost)] if lost else [], notes, [], gaps, closest, layers)


def _unfelt(steps: Sequence[TracedStep], run: WholeRun, is_ignored: Ignoring) -> _Problem | None:
    """The first setting that differs, though by too little to show in these steps."""
    for number, step in enumerate(steps, run.original.numbers[0]):
        for name, ours, theirs in _settings(step):
            differing = {k: v for k, v in ours.items() if messages.contrasted({k: v}, theirs)}
            counted = {k: v for k, v in differing.items() if not is_ignored(k)}
            if (texts := messages.contrasted(counted, theirs)) and not is_ignored(name):
                return _Problem(
                    [
                        f"The port differs at step {number}, in a setting of `{name}`: {texts[0]}.",
                        "The effect is within rounding so far, and adds up in a longer run.",
                    ]
                )
    return None


def _settings(step: TracedStep) -> Iterator[tuple[str, Settings, Settings]]:
    original, port = step.original, step.port
    for ours, theirs in step.pairing.tensors:
        if original.gradients.get(ours) is not None:
            yield ours, original.rules.get(ours, {}), port.rules.get(theirs, {})
    for pair in step.calls:
        given = original.layers[pair.original.layer].settings
        chosen = {name: given[name] for name in LAYER_SETTINGS if given.get(name) is not None}
        if not pair.is_guess:
            other = port.layers[pair.port.layer].settings
            yield pair.original.layer, chosen, {k: v for k, v in other.items() if v is not None}


def _names(place: Place) -> list[str]:
    return (
        [place.stage] if place.stage in (BATCH, LOSS) else [*filter(None, place.names)] or ["model"]
    )


def _explained(step: TracedStep, number: int, place: Place, earlier: list[Place]) -> _Problem:
    lines = messages.described(step, number, place, earlier)
    drawing = messages.draws(step, place, earlier)
    if len(drawing) == 1:
        lines.append(f"Only the {drawing[0]} draws random numbers there, as dropout does.")
    elif drawing and not messages.differing_settings(step, place):
        return _Problem([*lines, messages.RANDOM], outcome=Outcome.CANNOT_TELL)
    return _Problem(lines)


def _later(run: WholeRun, losses: dict[int, Place], is_ignored: Ignoring) -> _Problem | None:
    """The first difference past the traced steps. Within a step, the cause comes first."""
    found: list[tuple[int, int, Kind | None, str]] = []
    for number in [] if is_ignored(BATCH) else (run.batches_apart() or [])[:1]:
        found.append((number, 0, Kind.DATA, f"in the batch.\n{messages.ADVICE[BATCH]}"))
    for number, place in losses.items():
        if (difference := place.difference(number)).ratio > 1:
            text = (
                f"in the loss: the gap is {difference.gap:.2g} of its size, against a bound of "
                f"{difference.bound:.2g}.\nThe traced steps agree layer by layer, so look at what "
                "happens only later, such as an evaluation that leaves the model in its mode."
            )
            found.append((number, 1, None, text))
            break
    for number, *rates in [] if is_ignored(RATE) else list(run.rates_apart())[:1]:
        ours, theirs = (", ".join(f"{rate:.7g}" for rate in side) for side in rates)
        text = f"in the learning rate: {ours} in the original, and {theirs} in the port."
        found.append((number, 2, Kind.SCHEDULER, text))
    if found:
        number, _, kind, text = min(found)
        return _Problem([f"The port first differs at step {number}, {text}"], kind)
    missing = missing_step(run.original, run.port)
    return _Problem([missing]) if missing else None
