"""Words a baseline's verdicts. The sentences on places are those of `--against`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.suite.check.against import messages
from sameloss.suite.check.against.places import BATCH, START
from sameloss.suite.check.baseline.contents import Baseline
from sameloss.suite.check.messages import span
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, verdict
from sameloss.suite.results import Difference, Result

ANOTHER_MODEL = (
    "No tensor has the name or the shape of a recorded one, so this is another model. Record it "
    "with --record."
)
NOT_RECORDED = {
    START: "The starting weights are not the recorded ones. Use the same seed, or load them from a "
    "file: another framework or layout draws other weights from the same seed.",
    BATCH: "The batch is not the recorded one. Feed the same samples in each step.",
}
OTHER_MASKS = (
    "Both draw random numbers there, so dropout's masks may not be the recorded ones. To compare "
    "across seeds, layouts, frameworks or devices, set each dropout's probability to 0 and record "
    "again."
)
SAME_MASKS = "Both draw random numbers there, from generators in the same state."
OTHER_GENERATORS = (
    "This step draws from generators in other states, so dropout's masks are not the recorded ones."
)
OTHER_BITS = "An input of the model lacks the recorded bits, so the batch may be the cause."
OWN_UPDATES = "The cause may also lie in an earlier update, although each was within its bound."
UNREPEATABLE = "The recorded trainer does not repeat its own bits, so no run will be identical."
# No name of a layer or a file has a space before it like these.
SIDES = {
    r"(?<=[Tt]he )original\b": "baseline",
    r"(?<=[Tt]he )port\b": "new run",
    r"(?m)^  original: ": "  baseline: ",
    r"(?m)^  port:     ": "  new run:  ",
    r"(?<=warm-up), in both commands": ", and record again",
}
ADVICE_FOR_PORTS = (messages.ADVICE[START], messages.ADVICE[BATCH], messages.RANDOM)


def reworded(result: Result) -> Result:
    """Call the two sides by their names here, and drop the advice that needs two commands."""

    def text(given: str) -> str:
        for pattern, words in SIDES.items():
            given = re.sub(pattern, words, given)
        return "\n".join(line for line in given.split("\n") if line not in ADVICE_FOR_PORTS)

    gaps = tuple(replace(each, label="new run against baseline") for each in result.gaps)
    notes = tuple(map(text, result.notes))
    return replace(result, message=text(result.message), notes=notes, gaps=gaps)


def added(result: Result, line: str) -> Result:
    return replace(result, message=f"{result.message}\n{line}")


def changed(result: Result) -> Result:
    if "data" in result.lost:
        result = added(result, NOT_RECORDED[BATCH])
    message = f"Changed. {result.message}"
    return replace(result, message=message) if result.status == FAIL else result


def of_masks(result: Result, are_recorded: bool) -> Result:
    """With the recorded masks, a difference at a dropout is a change like any other."""
    if are_recorded:
        return replace(added(result, SAME_MASKS), status=FAIL)
    return added(result, OTHER_MASKS)


def later_loss(loss: Difference, traced: int, has_same_start: bool) -> Result:
    start = ", although it starts from the recorded bits" if has_same_start else ""
    return verdict(
        FAIL,
        f"The new run first differs at step {loss.step}, in the loss{start}: {_gap(loss)}.",
        f"All layers agree up to step {traced}, and a baseline has no later ones. To find the "
        "layer, run both versions with --against.",
    )


def unrelated_losses(loss: Difference, traced: int) -> Result:
    return verdict(
        CANNOT_TELL,
        f"All layers agree up to step {traced}, but the loss of step {loss.step} does not: "
        f"{_gap(loss)}.",
        "The two spread it differently over ranks or micro-batches, so later steps cannot be "
        "compared. To accept a verdict on the first steps, add --ignore loss.",
    )


def identical(numbers: Sequence[int]) -> str:
    return (
        f"Identical. In {span(numbers)}, the losses, the weights, the buffers and the optimizer's "
        "state have the recorded bits."
    )


def rounding_only(
    result: Result, first: Difference | None, unequal: Sequence[int], is_repeatable: bool
) -> Result:
    """`first` is the first place with any gap, and `unequal` has the steps with other bits."""
    result = replace(result, message=f"Rounding only. {result.message}")
    if first and not (unequal and unequal[0] < first.step):
        result = added(result, f"The first gap is at step {first.step}, in the {first.key}.")
    elif unequal:
        result = added(result, f"The fingerprints or the losses first differ at step {unequal[0]}.")
    return result if is_repeatable else added(result, UNREPEATABLE)


def inexact(result: Result) -> Result:
    return replace(
        added(result, "That fails, since --exact accepts only the same bits."), status=FAIL
    )


def differences(lines: Sequence[str]) -> list[str]:
    """Make a note of the versions and settings that differ."""
    listed = "".join(f"\n  {line}" for line in lines)
    return [f"Versions and settings that differ:{listed}"] if lines else []


def recorded(path: Path, size: int, baseline: Baseline, own: Result) -> Result:
    """Say what was recorded. `own` is the verdict on a run that differs from it by rounding."""
    model, numbers = baseline.model, [step.number for step in baseline.steps]
    layers = {event.layer for event in model.steps[0].events}
    bounded = [step.number for step in baseline.steps if step.bound is not None]
    lines = [
        f"Recorded {span(numbers)} in {path} ({size / 1e3:,.0f} kB), with {len(model.start)} "
        f"tensors and {len(layers)} modules in {span(numbers[: len(model.steps)])}."
    ]
    if bounded != numbers:
        lines.append(f"After {span(bounded)}, rounding alone moves the loss too far to judge it.")
    if not baseline.is_repeatable:
        lines.append(UNREPEATABLE)
    if own.status != PASS:
        lines.append(f'No run can get the verdict "rounding only" from it:\n{own.message}')
    return verdict(PASS, *lines)


def _gap(difference: Difference) -> str:
    return f"the gap is {difference.gap:.2g} of its size, against a bound of {difference.bound:.2g}"
