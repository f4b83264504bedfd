"""Decides from the traced steps and the whole run where a port first differs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sameloss.suite.check.against import coverage, framework_differences, messages
from sameloss.suite.check.against.losses import missing_step
from sameloss.suite.check.against.places import BATCH, BUFFER, LOSS, Place, TracedStep
from sameloss.suite.check.against.whole_run import RATE, WholeRun
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, verdict
from sameloss.suite.live.protocol import Settings
from sameloss.suite.results import Difference, Gaps, Result

# Settings of a layer that mean the same in any layer, and that a few steps may not show.
LAYER_SETTINGS = ("epsilon", "approximate", "negative_slope")


def judge_port(steps: Sequence[TracedStep], run: WholeRun) -> Result:
    """Give the verdict on a port: the first place at which it differs, or what a pass rests on."""
    losses = run.losses
    rows = [(number, place.gap, place.bound) for number, place in losses.items()]
    gaps = (Gaps("port against original", *zip(*rows, strict=True)),) if rows else ()
    agreeing: list[tuple[int, Place]] = []
    # A difference of the frameworks that training does not read must not hide a later mistake.
    problem = unread = None
    layers: tuple[Difference, ...] = ()
    for index, step in enumerate(steps):
        number = run.original.numbers[0] + index
        places = [] if index else list(step.starts())
        places += [*step.forward(), *filter(None, [losses.get(number)])]
        places += [*step.gradients(), *step.updates(), *step.buffers()]
        places = [p for p in places if not any(map(run.is_ignored, _names(p)))]
        earlier: list[Place] = []
        for place in places:
            if not place.differs:
                earlier.append(place)
            elif place.stage == BUFFER and framework_differences.explanation(step, place):
                unread = unread or messages.described(step, number, place, earlier)
            else:
                problem = messages.described(step, number, place, earlier)
                break
        agreeing += [(number, place) for place in earlier]
        if problem or not index:
            layers = tuple(place.difference(number) for place in places)
        if problem:
            break
    weighed = [
        place.difference(n) for n, place in (*agreeing, *([] if problem else losses.items()))
    ]
    closest = max((each for each in weighed if each.bound), key=lambda d: d.ratio, default=None)
    judged = [place for _, place in agreeing]
    result = problem or _later(run) or _unfelt(steps, run) or unread
    if not result and (doubt := coverage.doubt(judged, steps, run)):
        result = verdict(CANNOT_TELL, *doubt)
    result = result or verdict(PASS, *coverage.covered(judged, closest, steps, run))
    notes = tuple(coverage.left_out(steps[0]))
    return replace(result, notes=notes, gaps=gaps, closest=closest, layers=layers)


def _unfelt(steps: Sequence[TracedStep], run: WholeRun) -> Result | None:
    """The first setting that differs, though by too little to show in these steps."""
    for number, step in enumerate(steps, run.original.numbers[0]):
        for name, ours, theirs in _settings(step):
            for setting, contrast in messages.contrasted(ours, theirs).items():
                if not run.is_ignored(setting) and not run.is_ignored(name):
                    return messages.unfelt(number, name, contrast)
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


def _later(run: WholeRun) -> Result | None:
    """The first difference past the traced steps. Within a step, the cause comes first."""
    batches = [] if run.is_ignored(BATCH) else run.batches_apart() or []
    rates = [] if run.is_ignored(RATE) else run.rates_apart()
    found = [(number, messages.later_batch(number)) for number in batches]
    found += [(n, messages.later_loss(n, p)) for n, p in run.losses.items() if p.differs]
    found += [(number, messages.later_rates(number, *sides)) for number, *sides in rates]
    if found:
        return min(found, key=lambda each: each[0])[1]
    missing = missing_step(run.original, run.port)
    return verdict(FAIL, missing) if missing else None
