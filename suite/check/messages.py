"""The sentences that both kinds of check need: on steps, state, bounds and repeatability."""

from collections.abc import Callable, Sequence

from sameloss.common.assertions import describe_gap
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.common.wording import abridged
from sameloss.suite.check.probe.log import PROBE, State
from sameloss.suite.check.repeatability import Bound, Pair
from sameloss.suite.check.verdict import Finding
from sameloss.suite.results import Gaps

Messages = dict[str, Callable[..., str]]  # each takes the values of its finding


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


def _also_in(keys: Sequence[Key]) -> str:
    return f" They also differ in {', '.join(dict.fromkeys(map(str, keys)))}." if keys else ""


MESSAGES: Messages = {
    "loss_not_finite": lambda step: (
        f"The loss is {step.loss} at step {step.number} with no interruption. Fix that first, or "
        "end the runs before it with --steps."
    ),
    "loss_constant": lambda step: (
        f"The loss is {step.loss:.7g} at every step, so any resume would match. Give the probe the "
        "training loss, and let it see two steps or more."
    ),
    "not_fresh": lambda reference, run: (
        f"Started on a fresh folder, the command made {span(reference.numbers)} once and "
        f"{span(run.numbers)} another time.\nIt must keep its checkpoints in {{dir}} "
        "($SAMELOSS_DIR), or in the folder that --dir names."
    ),
    "ranks_vary": lambda reference, run: (
        f"Ranks {reference.ranks} made steps in one run, and {run.ranks} in another. If it calls "
        "the probe, it must on every rank."
    ),
    "not_repeatable": lambda step, right, keys: (
        f"The command does not repeat itself: two uninterrupted runs have losses {right.loss:.7g} "
        f"and {step.loss:.7g} at step {step.number}.{_also_in(keys)}\nSeed every generator and the "
        "data order, and choose deterministic kernels. It must keep its checkpoints in {dir}, or "
        "in the folder that --dir names."
    ),
    "ranks_unseen": lambda run: (
        f"Only {len(run.ranks)} of {run.world} ranks "
        f"{'called the probe' if run.channel == PROBE else 'made steps'}: the rest went unseen.\n"
        "Call the probe on every rank, or pass --losses-only."
    ),
    "given_bound": lambda bound: f"The bound is {bound:.2g} of the loss, from --rtol.",
    "noise_bound": lambda bound, spread, keys: (
        f"The command has rounding noise: uninterrupted runs differ by {spread:.2g} of the loss."
        f"{_also_in(keys)} The bound is {bound:.2g} of the loss, {MULTIPLE} times that spread or "
        "float32's epsilon, whichever is more."
    ),
    "rounding_bound": lambda bound, multiple, dtype: (
        f"The bound is {bound:.2g} of the loss, {multiple} times {dtype}'s epsilon."
    ),
}


def said(finding: Finding, messages: Messages = MESSAGES) -> str:
    """Word a finding."""
    return messages[finding.name](**finding.values)
