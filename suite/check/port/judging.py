"""Decides from the traced steps and the whole run where a port first differs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sameloss.suite.check.compare.against import missing_step
from sameloss.suite.check.compare.tolerance import CannotTell
from sameloss.suite.check.port import known, wording
from sameloss.suite.check.port.places import BATCH, BUFFER, LOSS, Place, TracedStep
from sameloss.suite.check.port.whole_run import WholeRun
from sameloss.suite.judge.verdict import Verdict
from sameloss.suite.results import Gaps

RATE = "learning rate"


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
        label = f"{run.port.label} against the first command"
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
    verdict.problems = _later(run, losses, is_ignored, verdict) or harmless
    if not verdict.problems and min(len(run.original.steps), len(run.port.steps)) < 2:
        raise CannotTell("Only one step could be compared. Raise --steps.")
    return verdict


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
