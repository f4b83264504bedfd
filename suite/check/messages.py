"""The sentences that both kinds of check need: on steps, state, bounds and repeatability."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from sameloss.common.assertions import describe_gap
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.common.wording import abridged
from sameloss.suite.check.differences import Pair
from sameloss.suite.check.probe.log import State
from sameloss.suite.check.repeatability import Bound
from sameloss.suite.check.verdict import Finding
from sameloss.suite.results import Gaps

# Each is filled in with the values of the finding that has its name.
MESSAGES = {
    "loss_not_finite": "The loss is {step.loss} at step {step.number} with no interruption. Fix "
    "that first, or end the runs before it with --steps.",
    "loss_constant": "The loss is {step.loss:.7g} at every step, so any resume would match. Give "
    "the probe the training loss, and let it see two steps or more.",
    "not_fresh": "Started on a fresh folder, the command made {reference.numbers:span} once and "
    "{run.numbers:span} another time.\nIt must keep its checkpoints in {{dir}} ($SAMELOSS_DIR), or "
    "in the folder that --dir names.",
    "ranks_vary": "Ranks {reference.ranks} made steps in one run, and {run.ranks} in another. If "
    "it calls the probe, it must on every rank.",
    "not_repeatable": "The command does not repeat itself: two uninterrupted runs have losses "
    "{right.loss:.7g} and {step.loss:.7g} at step {step.number}.{keys:also}\nSeed every generator "
    "and the data order, and choose deterministic kernels. It must keep its checkpoints in "
    "{{dir}}, or in the folder that --dir names.",
    "ranks_unseen": "Only {seen} of {world} ranks reported their steps: the rest went unseen.\n"
    "Call the probe on every rank, or pass --losses-only.",
    "given_bound": "The bound is {bound:.2g} of the loss, from --rtol.",
    "noise_bound": "The command has rounding noise: uninterrupted runs differ by {spread:.2g} of "
    "the loss.{keys:also} The bound is {bound:.2g} of the loss, "
    f"{MULTIPLE} times that spread or float32's epsilon, whichever is more.",
    "rounding_bound": "The bound is {bound:.2g} of the loss, {multiple} times {dtype}'s epsilon.",
}


def span(numbers: Sequence[int]) -> str:
    """Name a range of steps."""
    if len(numbers) < 2:
        return f"step {numbers[0]}" if numbers else "no step"
    return f"steps {numbers[0]} to {numbers[-1]}"


def named(key: Key, ranks: int) -> str:
    """Name a piece of state, with its rank if there are several."""
    return f"{key} on rank {key.rank}" if ranks > 1 and key.rank >= 0 else str(key)


def state_differs(
    keys: Sequence[Key], states: tuple[State, State], ranks: int, when: str = ""
) -> str:
    """Say how the first of these keys differs, with its values if it is a counter."""
    key, (actual, expected) = keys[0], states
    text, others = named(key, ranks), [each for each in keys[1:] if each.is_tensor]
    if key.is_tensor and others:
        return f"{abridged([text, *others])} {'differ' if key in actual else 'are missing'}{when}"
    if key.is_tensor and key not in actual:
        return f"{text} is missing{when}"
    if key.is_tensor or key.kind in (Kind.DATA, Kind.RNG) or key.role is Role.SETTINGS:
        return f"{text} differs{when}"
    return f"{text} is {actual.get(key, 'missing')}{when}, expected {expected.get(key, 'none')}"


def loss_differs(pair: Pair, bound: Bound) -> str:
    """Give both losses, and the gap that was allowed."""
    step, right = pair
    return f"loss {describe_gap(step.loss, right.loss, bound.rtol * abs(right.loss))}"


def agreement(gaps: Sequence[Gaps]) -> str:
    """Say how close the losses of a pass are."""
    steps = " and ".join(span(each.steps) for each in gaps)
    if not any(any(each.bounds) for each in gaps):
        return f"The same, bit for bit, in {steps}."
    largest = max(max(each.gaps) for each in gaps)
    return f"The same within the bound in {steps}: the largest gap in a loss is {largest:.2g}."


def said(finding: Finding, messages: Mapping[str, str] = MESSAGES) -> str:
    """Word a finding."""
    return _Formatter().format(messages[finding.name], **finding.values)


class _Formatter(string.Formatter):
    """Knows more forms: `span` for the numbers of steps, `also` and `some` for keys."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "also":
            names = ", ".join(dict.fromkeys(map(str, value)))
            return names and f" They also differ in {names}."
        if format_spec == "some":
            return abridged(list(dict.fromkeys(map(str, value))), 2)
        return span(value) if format_spec == "span" else format(value, format_spec)
