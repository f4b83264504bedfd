"""Decides from the traced steps and the whole run where a port first differs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sameloss.suite.backend.tracing import Settings
from sameloss.suite.check.compare.against import missing_step
from sameloss.suite.check.compare.tolerance import CannotTell
from sameloss.suite.check.port import known, wording
from sameloss.suite.check.port.places import BATCH, BUFFER, LOSS, Place, TracedStep
from sameloss.suite.check.port.whole_run import WholeRun
from sameloss.suite.judge.verdict import Verdict
from sameloss.suite.results import Gaps

RATE = "learning rate"
# Settings of a layer that mean the same in any layer, and that a few steps may not show.
LAYER_SETTINGS = ("epsilon", "approximate", "negative_slope")


@dataclass
class PortVerdict(Verdict):
    agreeing: list[Place] = field(default_factory=list)  # of all traced steps


def judge_port(
    steps: Sequence[TracedStep], run: WholeRun, is_ignored: Callable[[str], bool]
) -> PortVerdict:
    verdict = PortVerdict()
    losses = {} if is_ignored(LOSS) else run.losses
    if losses:
        rows = ((number, place.gap, place.bound) for number, place in losses.items())
        label = "port against original"
        verdict.gaps.append(Gaps(label, *zip(*rows, strict=True)))
    # A difference of the frameworks that training does not read must not hide a later mistake.
    harmless: list[str] = []
    for index, step in enumerate(steps):
        number = run.original.numbers[0] + index
        places = [] if index else list(step.starts())
        places += [*step.forward(), *filter(None, [losses.get(number)])]
        places += [*step.gradients(), *step.updates(), *step.buffers()]
        places = [p for p in places if not any(map(is_ignored, _names(p)))]
        first = len(verdict.agreeing)
        for place in places:
            earlier = verdict.agreeing[first:] if place.differs else []
            if not place.differs:
                verdict.agreeing.append(place)
                verdict.weigh(place.difference(number))
            elif place.stage == BUFFER and known.explanation(step, place):
                harmless = harmless or wording.described(step, number, place, earlier)
            else:
                verdict.problems = _explained(step, number, place, earlier)
                break
        if verdict.problems or not index:
            verdict.layers = [place.difference(number) for place in places]
        if verdict.problems:
            return verdict
    verdict.problems = (
        _later(run, losses, is_ignored, verdict) or _unfelt(steps, run, is_ignored) or harmless
    )
    if not verdict.problems and min(len(run.original.steps), len(run.port.steps)) < 2:
        raise CannotTell("Only one step could be compared. Raise --steps.")
    return verdict


def _unfelt(
    steps: Sequence[TracedStep], run: WholeRun, is_ignored: Callable[[str], bool]
) -> list[str]:
    """The first setting that differs, though by too little to show in these steps."""
    for number, step in enumerate(steps, run.original.numbers[0]):
        for name, ours, theirs in _settings(step):
            differing = {k: v for k, v in ours.items() if wording.contrasted({k: v}, theirs)}
            counted = {k: v for k, v in differing.items() if not is_ignored(k)}
            if (texts := wording.contrasted(counted, theirs)) and not is_ignored(name):
                return [
                    f"The port differs at step {number}, in a setting of `{name}`: {texts[0]}.",
                    "The effect is within rounding so far, and adds up in a longer run.",
                ]
    return []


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


def _explained(step: TracedStep, number: int, place: Place, earlier: list[Place]) -> list[str]:
    lines = wording.described(step, number, place, earlier)
    drawing = wording.draws(step, place, earlier)
    if len(drawing) == 1:
        lines.append(f"Only the {drawing[0]} draws random numbers there, as dropout does.")
    elif drawing and not wording.differing_settings(step, place):
        raise CannotTell("\n".join([*lines, wording.RANDOM]))
    return lines


def _later(
    run: WholeRun, losses: dict[int, Place], is_ignored: Callable[[str], bool], verdict: Verdict
) -> list[str]:
    """The first difference past the traced steps. Within a step, the cause comes first."""
    found: list[tuple[int, int, str, str]] = []
    for number in [] if is_ignored(BATCH) else (run.batches_apart() or [])[:1]:
        found.append((number, 0, "data", f"in the batch.\n{wording.ADVICE[BATCH]}"))
    for number, place in losses.items():
        if not verdict.weigh(difference := place.difference(number)):
            text = (
                f"in the loss: the gap is {difference.gap:.2g} of its size, against a bound of "
                f"{difference.bound:.2g}.\nThe traced steps agree layer by layer, so look at what "
                "happens only later, such as an evaluation that leaves the model in its mode."
            )
            found.append((number, 1, "", text))
            break
    for number, *rates in [] if is_ignored(RATE) else list(run.rates_apart())[:1]:
        ours, theirs = (", ".join(f"{rate:.7g}" for rate in side) for side in rates)
        text = f"in the learning rate: {ours} in the original, and {theirs} in the port."
        found.append((number, 2, "scheduler", text))
    if found:
        number, _, kind, text = min(found)
        verdict.lost += [kind] * bool(kind)
        return [f"The port first differs at step {number}, {text}"]
    return list(filter(None, [missing_step(run.original, run.port)]))
