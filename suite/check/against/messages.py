"""Words a port's verdict: where it first differs, and what is set differently there."""

import math
from collections.abc import Sequence

from sameloss.common.state.keys import Kind
from sameloss.suite.check.against import framework_differences
from sameloss.suite.check.against.calls import Call
from sameloss.suite.check.against.places import (
    BATCH,
    GRADIENT,
    INPUT,
    LOSS,
    OUTPUT,
    START,
    UPDATE,
    Place,
    TracedStep,
)
from sameloss.suite.check.probe.trace import Trace
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, verdict
from sameloss.suite.live.protocol import Settings
from sameloss.suite.results import Result

SIDES = ("original", "port")
SETTING_ROUNDING = 1e-6  # Paddle keeps some settings in float32
ADVICE = {
    START: "Load the original's weights into the port, or add --same-start.",
    BATCH: "Feed both the same samples in the same order, from NumPy or a file: the frameworks' "
    "own generators shuffle differently.",
    LOSS: "Look at the loss function, its reduction and the labels.",
    GRADIENT: "Look for a detached or frozen value, a tie between weights, a scaled loss, or "
    "gradients that are not cleared.",
    UPDATE: "Look at clipping, and at which parameters the optimizer holds.",
}
RANDOM = (
    "Both draw random numbers there, as dropout does, and the masks cannot agree. For this check, "
    "set each dropout's probability to 0 in both commands, that of attention too."
)


def described(step: TracedStep, number: int, place: Place, earlier: Sequence[Place]) -> Result:
    """Say where the port first differs. `earlier` has the places of this step that agree."""
    difference, layers = place.difference(number), _layers(step, place)
    lines = [f"The port first differs at step {number}, {_where(step, place, earlier)}."]
    if place.stage not in (BATCH, LOSS):
        for side, trace, name in zip(SIDES, (step.original, step.port), layers, strict=True):
            layer = trace.layers[name]
            lines.append(f"  {side + ':':<10}{_called(name)} ({layer.kind}), built at {layer.site}")
    lines.append(
        f"  {'gap:':<10}{difference.gap:.2g} of its size, against a bound of {difference.bound:.2g}"
    )
    settings = _differing_settings(step, place).values()
    lines += [f"  {'' if at else 'settings:':<10}{each}" for at, each in enumerate(settings)]
    facts = _facts(step, place)
    advice = "" if settings or facts else ADVICE.get(place.stage, "")
    lines += filter(None, [*facts, framework_differences.explanation(step, place) or advice])
    drawing = _draws(step, place, earlier)
    if len(drawing) == 1:
        lines.append(f"Only the {drawing[0]} draws random numbers there, as dropout does.")
    elif drawing and not settings:
        return verdict(CANNOT_TELL, *lines, RANDOM)
    return verdict(FAIL, *lines)


def later_batch(number: int) -> Result:
    """Say that a batch differs, past the traced steps."""
    line = f"The port first differs at step {number}, in the batch."
    return verdict(FAIL, line, ADVICE[BATCH], lost=(str(Kind.DATA),))


def later_loss(number: int, place: Place) -> Result:
    """Say that a loss differs, past the traced steps."""
    difference = place.difference(number)
    return verdict(
        FAIL,
        f"The port first differs at step {number}, in the loss: the gap is "
        f"{difference.gap:.2g} of its size, against a bound of {difference.bound:.2g}.",
        "The traced steps agree layer by layer, so look at what happens only later, such as an "
        "evaluation that leaves the model in its mode.",
    )


def later_rates(number: int, *sides: Sequence[float]) -> Result:
    """Say that the learning rates differ, past the traced steps."""
    ours, theirs = (", ".join(map(_shown, side)) for side in sides)
    line = f"in the learning rate: {ours} in the original, and {theirs} in the port."
    return verdict(
        FAIL, f"The port first differs at step {number}, {line}", lost=(str(Kind.SCHEDULER),)
    )


def unfelt(number: int, name: str, contrast: str) -> Result:
    """Say that a setting differs, although no value does yet."""
    line = f"The port differs at step {number}, in a setting of `{name}`: {contrast}."
    return verdict(FAIL, line, "The effect is within rounding so far, and adds up in a longer run.")


def _differing_settings(step: TracedStep, place: Place) -> dict[str, str]:
    if place.stage == UPDATE:
        rules = step.original.rules, step.port.rules
        return contrasted(rules[0].get(place.names[0], {}), rules[1].get(place.names[1], {}))
    if place.stage in (START, BATCH, LOSS):
        return {}
    ours, theirs = _layers(step, place)
    if place.calls and place.stage == INPUT:  # it comes from the code of the layer around it
        ours, theirs = (
            call.parent.layer if call.parent else call.layer for call in place.calls[:2]
        )
    return contrasted(step.original.layers[ours].settings, step.port.layers[theirs].settings)


def contrasted(ours: Settings, theirs: Settings) -> dict[str, str]:
    """Word each setting that differs, by its name."""
    return {
        name: f"{name} is {_shown(value)} in the original, and {_shown(theirs[name])} in the port"
        for name, value in ours.items()
        if name in theirs and not _same(value, theirs[name])
    }


def _draws(step: TracedStep, place: Place, earlier: Sequence[Place]) -> list[str]:
    """The sides that drew random numbers between the last place that agrees and this one."""
    if place.stage not in (INPUT, OUTPUT, LOSS):
        return []
    last = next((each for each in reversed(earlier) if each.calls), None)

    def count(at: Place, side: int) -> int:
        if not at.calls:
            return (step.original, step.port)[side].draws
        call = at.calls.port if side else at.calls.original
        return (call.leaves if at.stage == OUTPUT else call.enters).draws

    return [s for n, s in enumerate(SIDES) if count(place, n) > (count(last, n) if last else 0)]


def _where(step: TracedStep, place: Place, earlier: Sequence[Place]) -> str:
    name = _called(place.names[0])
    if place.stage == START:
        return f"in the starting value of {name}"
    if place.stage in (BATCH, LOSS):
        return f"in the {place.stage}"
    if not place.calls:
        agreeing = {GRADIENT: "after the same forward pass", UPDATE: "given the same gradient"}
        if place.stage in agreeing:
            return f"in the {place.stage} of {name}, {agreeing[place.stage]}"
        unread = ", which training does not read" if "running_" in name else ""
        return f"in the {place.stage} {name}{unread}"
    before = [each for each in earlier if each.calls and each.stage in (INPUT, OUTPUT, BATCH)]
    last = before[-1] if before else None
    if place.stage == INPUT:
        since = f"the {last.stage} of {_called(last.names[0])} agrees, but " if last else ""
        return f"between two modules: {since}the input of {name} does not"
    if last and last.stage == OUTPUT and _is_inside(last, place.calls.original):
        return f"in the output of {name}, after that of {_called(last.names[0])} agrees"
    inputs = step.values(place.calls, leaves=False)
    agree = bool(inputs) and not any(each.differs for each in inputs)
    return f"in the output of {name}{', on agreeing inputs' if agree else ''}"


def _facts(step: TracedStep, place: Place) -> list[str]:
    found = []
    for side, trace, name in zip(SIDES, (step.original, step.port), place.names, strict=True):
        if place.stage == GRADIENT and trace.gradients[name] is None:
            why = "" if trace.tensors[name].is_trained else ": it is frozen"
            found.append(f"In the {side} it gets no gradient{why}.")
        if place.stage == UPDATE and trace.rules and name not in trace.rules:
            found.append(f"In the {side} no optimizer holds it.")
    if place.stage == GRADIENT:
        ties = _ties(step.original, place.names[0]), _ties(step.port, place.names[1])
        for side, own, other in zip(SIDES, ties, ties[::-1], strict=True):
            if own[1:] and not other[1:]:
                found.append(f"Only the {side} ties {' and '.join(own)}.")
    if place.calls and place.stage == INPUT:
        callers = zip(SIDES, (step.original, step.port), place.calls[:2], strict=True)
        codes = [f"{t.layers[c.parent.layer].code} in the {s}" for s, t, c in callers if c.parent]
        if codes:
            found.append(f"The code between them is in `forward`, at {' and '.join(codes)}.")
    if place.calls and place.stage == OUTPUT:
        inputs = step.values(place.calls, leaves=False)
        if any(each.differs for each in inputs):
            found.append("One of its further inputs differs too.")
    return found


def _ties(trace: Trace, first_name: str) -> list[str]:
    return [name for name, each in trace.tensors.items() if each.first_name == first_name]


def _layers(step: TracedStep, place: Place) -> tuple[str, str]:
    if place.calls or place.stage == LOSS:
        return place.names
    return step.original.tensors[place.names[0]].layer, step.port.tensors[place.names[1]].layer


def _is_inside(place: Place, call: Call) -> bool:
    return bool(place.calls and place.calls.original.span[0] > call.span[0])


def _called(name: str) -> str:
    return f"`{name}`" if name else "the model"


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=SETTING_ROUNDING)
    return ours == theirs


def _shown(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
