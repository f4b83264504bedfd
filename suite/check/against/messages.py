"""Words a port's verdict: where it first differs, and what is set differently there."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sameloss.common.state.distances import distance
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.check.against import framework_differences, layouts, patterns
from sameloss.suite.check.against.calls import Call
from sameloss.suite.check.against.pairing import around
from sameloss.suite.check.against.patterns import SIDES
from sameloss.suite.check.against.places import (
    BATCH,
    CLIP,
    GRADIENT,
    INPUT,
    LOSS,
    OUTPUT,
    START,
    UPDATE,
    WEIGHTS,
    Place,
    TracedStep,
)
from sameloss.suite.check.probe.trace import CLIPPED, Trace
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, verdict
from sameloss.suite.live.protocol import Settings
from sameloss.suite.results import Result

SETTING_ROUNDING = 1e-6  # Paddle keeps some settings in float32
ADVICE = {
    START: "Load the original's weights into the port, or add --same-start.",
    BATCH: "Feed both the same samples in the same order, from NumPy or a file: the frameworks' "
    "own generators shuffle differently.",
    LOSS: "Look at the loss function, its reduction and the labels.",
    GRADIENT: "Look for a detached or frozen value, a tie between weights, a scaled loss, or "
    "gradients that are not cleared.",
    WEIGHTS: "Look at what the updates after the traced steps do differently.",
}
FORMULAS = "The settings and the gradient are the same, so the optimizers' formulas differ."
UNSEEN_RULE = "No optimizer was seen on one side, so look at clipping and at the update's formula."
RANDOM = (
    "Both draw random numbers there, as dropout does, and the masks cannot agree. For this check, "
    "set each dropout's probability to 0 in both commands, that of attention too."
)


def described(
    step: TracedStep,
    when: str,
    place: Place,
    earlier: Sequence[Place],
    passed: Sequence[Place] = (),
) -> Result:
    """Say where the port first differs. `earlier` has the places of this step that agree, and
    `passed` those after them that are only laid out otherwise."""
    difference, layers = place.difference(0), _layers(step, place)
    at = "at" if when.startswith("step") else "in"
    lines = [f"The port first differs {at} {when}, {_where(step, place, earlier, passed)}."]
    if place.stage not in (BATCH, LOSS):
        for side, trace, name in zip(SIDES, (step.original, step.port), layers, strict=True):
            layer = trace.layers[name]
            lines.append(f"  {side + ':':<10}{_called(name)} ({layer.kind}), built at {layer.site}")
    if ranks := _ranks(step, place):
        stages = sorted({step.port.ranks[rank].stage for rank in ranks})
        stage = f", in stage {' and '.join(map(str, stages))}" if step.port.stages > 1 else ""
        lines.append(f"  {'where:':<10}{patterns.on_ranks(ranks)} of the port{stage}")
    lines.append(
        f"  {'gap:':<10}{difference.gap:.2g} of its size, against a bound of {difference.bound:.2g}"
    )
    settings = _differing_settings(step, place).values()
    lines += [f"  {'' if at else 'settings:':<10}{each}" for at, each in enumerate(settings)]
    facts = [*_facts(step, place), *patterns.found(step, place, passed)]
    arranged = _arrangements(step, place)
    advice = (
        "" if settings or facts or (arranged and place.stage == START) else _advice(step, place)
    )
    lines += filter(None, [*facts, framework_differences.explanation(step, place) or advice])
    lines += arranged
    drawing = _draws(step, place, earlier)
    if len(drawing) == 1:
        lines.append(f"Only the {drawing[0]} draws random numbers there, as dropout does.")
    elif drawing and not settings:
        return verdict(CANNOT_TELL, *lines, RANDOM)
    return verdict(FAIL, *lines)


def unconfirmed(result: Result, names: Sequence[str]) -> Result:
    """Say that a guessed arrangement may be what makes the port differ."""
    line = (
        f"That may be no mistake: neither values nor a mapping say how {abridged(names, 2)} "
        "holds the original's weights, and no usual arrangement agrees.\nStart both from the same "
        "weights, or give the arrangement with --mapping."
    )
    return replace(result, status=CANNOT_TELL, message=f"{result.message}\n{line}")


def later_batch(number: int) -> Result:
    """Say that a batch differs, past the traced steps."""
    line = f"The port first differs at step {number}, in the batch."
    return verdict(FAIL, line, ADVICE[BATCH], lost=(str(Kind.DATA),))


def later_loss(number: int, place: Place, is_walked: bool, has_weights: bool) -> Result:
    """Say that a loss differs, past the traced steps, and what was found to agree: the places of
    that step, and the weights that the two had reached."""
    difference = place.difference(number)
    found = "That step could not be compared layer by layer."
    if is_walked:
        found = "Given the original's weights, all else that was compared in that step agrees."
    if has_weights:
        found += " The weights that the two had reached are within their bound."
    return verdict(
        FAIL,
        f"The port first differs at step {number}, in the loss: the gap is "
        f"{difference.gap:.2g} of its size, against a bound of {difference.bound:.2g}.",
        found,
    )


def untraced(number: int) -> Result:
    """Say that the step which had to decide on unrelated losses could not be compared."""
    return verdict(
        CANNOT_TELL,
        f"All that was compared agrees, but the losses do not line up, and step {number} could not "
        "be compared layer by layer instead.",
        "Try another --steps.",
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


def _advice(step: TracedStep, place: Place) -> str:
    if place.stage == UPDATE:
        return FORMULAS if step.original.is_stepped and step.port.is_stepped else UNSEEN_RULE
    if place.stage == GRADIENT and step.is_pooled:
        return "Look at how the gradients are summed and scaled over ranks and micro-batches."
    return ADVICE.get(place.stage, "")


def _ranks(step: TracedStep, place: Place) -> list[int]:
    """The port's ranks that differ, or else all that have the layer or the tensor."""
    port, name = step.port, place.names[1]
    if len(port.ranks) < 2 or place.stage == LOSS:
        return []
    if place.values:
        return place.values.strays(place.bound) or port.layers[name].ranks
    if place.stage in (GRADIENT, CLIP):
        backward = step.backward
        # The ranks hold their gradients against the original's only after clipping.
        is_comparable = place.moment == CLIPPED or not backward.are_clipped
        if is_comparable and (apart := backward.ranks_apart(place.names)):
            return apart
    ours = getattr(step.original, place.moment).get(place.names[0])
    replicas = port.replicas.get(place.moment, {}).get(name, ())
    wrong = (each for each in replicas if distance(ours, each.sketch) > place.bound)
    return sorted({rank for each in wrong for rank in each.ranks}) or port.tensors[name].ranks


def _arrangements(step: TracedStep, place: Place) -> list[str]:
    """Say how the port holds the weights that are used at the place, if that is not as they are."""
    words, tensors = step.pairing.arrangements, step.port.tensors
    if place.calls:
        call = place.calls.port.parent if place.stage == INPUT else place.calls.port
        near = {n for n in words if call and call.layer in list(around(tensors[n].layer))[:2]}
    else:
        near = {place.names[1]} & words.keys()
    held = [
        f"`{ours}` in `{tensors[theirs].name}` ({words[theirs]})"
        for ours, theirs in step.pairing.tensors
        if theirs in near and words[theirs] != "split"
    ]
    return [f"The port holds the original's {abridged(held, 3)}."] if held else []


def _differing_settings(step: TracedStep, place: Place) -> dict[str, str]:
    if place.stage == UPDATE:
        rules = step.original.rules, step.port.rules
        return contrasted(rules[0].get(place.names[0], {}), rules[1].get(place.names[1], {}))
    if place.stage in (START, WEIGHTS, BATCH, LOSS, CLIP):
        return {}
    ours, theirs = _layers(step, place)
    if place.calls and place.stage == INPUT:  # it comes from the code of the layer around it
        if not ((own := place.calls.original.parent) and (other := place.calls.port.parent)):
            return {}
        ours, theirs = own.layer, other.layer
    found = contrasted(step.original.layers[ours].settings, step.port.layers[theirs].settings)
    if not step.is_pooled:
        return found
    # A shard's sizes and its rank are whole numbers, and differ by right.
    counts = {n for n, v in step.port.layers[theirs].settings.items() if _is_count(v)}
    counts &= {n for n, v in step.original.layers[ours].settings.items() if _is_count(v)}
    return {name: contrast for name, contrast in found.items() if name not in counts}


def _is_count(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, float) and value.is_integer())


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


def _where(
    step: TracedStep, place: Place, earlier: Sequence[Place], passed: Sequence[Place]
) -> str:
    name = _called(place.names[0])
    if place.stage == START:
        return f"in the starting value of {name}"
    if place.stage in (BATCH, LOSS):
        return f"in the {place.stage}"
    if place.stage == WEIGHTS:
        return f"in the weights that it starts from, above all in {name}"
    if place.stage == CLIP:
        return f"in the update of {name}: the same gradient is clipped differently"
    if not place.calls:
        agreeing = {GRADIENT: "after the same forward pass", UPDATE: "given the same gradient"}
        if place.stage in agreeing:
            return f"in the {place.stage} of {name}, {agreeing[place.stage]}"
        unread = ", which training does not read" if "running_" in name else ""
        return f"in the {place.stage} {name}{unread}"
    before = [each for each in earlier if each.calls and each.stage in (INPUT, OUTPUT, BATCH)]
    last = before[-1] if before else None
    if passed and layouts.is_partial(passed[-1]):
        last = passed[-1]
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
    equals = step.port.tensors[place.names[1]].equals if place.stage == START else []
    if equals and place.names[0] not in equals:
        found.append(f"In the port it has the values of the original's `{equals[0]}`.")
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
