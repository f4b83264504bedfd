"""Names the state that a resume lost: what differs as the first step begins.

Only state that no hook saw is judged after the step, when the step has changed it too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sameloss.common.recording.history import Step
from sameloss.common.recording.state import SCALE, kind_of
from sameloss.suite.check.compare.resumed import Resumed
from sameloss.suite.check.compare.tolerance import differing
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.state_keys import COUNTS, RATES, name_of
from sameloss.suite.results import Difference

# In the order in which a step uses them.
FORWARD = ("data", "parameters", "mode", "rng")
UPDATE = ("scaler", "gradients", "optimizer", "scheduler", "extra")
MOST_ROWS = 50  # of each kind


class Cause(NamedTuple):
    kind: str  # empty if too little was seen to name one
    why: str
    differences: tuple[Difference, ...] = ()


def differences(keys: Sequence[str], step: int, ranks: int, when: str) -> tuple[Difference, ...]:
    """The rows of the report's table. Fingerprints show that state differs, and not by how much."""
    return tuple(
        Difference(f"{kind_of(key)}: {state_keys.described(key, ranks)}", step, math.inf, 0, when)
        for key in keys[:MOST_ROWS]
    )


def surely_lost(resumed: Resumed) -> list[str]:
    """The keys that differ at the resume and that the training uses, however little it shows."""

    def matters(key: str) -> bool:
        if kind_of(key) == "rng":
            return not resumed.same_first_loss and resumed.drawn_by_the_model(key)
        if kind_of(key) == "mode":
            return not resumed.same_first_loss and state_keys.OTHER_MODEL not in key
        if kind_of(key) == "data":
            return not resumed.other_command
        return state_keys.is_tensor(key) or state_keys.is_training(key)

    return list(filter(matters, resumed.at_start))


class Evidence:
    """`step` is the first of the resumed run that differs, and `right` the uninterrupted one."""

    def __init__(self, resumed: Resumed, step: Step, right: Step, same_loss: bool) -> None:
        self._resumed, self._step, self._right, self._same_loss = resumed, step, right, same_loss
        self._is_first = step.number == resumed.number
        self._after = differing(step, right)

    def causes(self) -> list[Cause]:
        """Return every kind that was lost. The one that changed the training comes first."""
        if shifted := self._shifted():
            return [shifted]
        lost: dict[str, list[str]] = {}
        for key in dict.fromkeys(
            [*self._resumed.at_start, *filter(self._is_no_effect, self._after)]
        ):
            lost.setdefault(kind_of(key), []).append(key)
        unused = self._keep_used_generators(lost)
        if not self._resumed.saw_start:
            self._add_unseen(lost)
        remark = self._drop_effects(lost)
        order = [*UPDATE, *FORWARD] if self._same_loss else [*FORWARD, *UPDATE]
        if all(state_keys.OTHER_MODEL in key for key in lost.get("parameters") or [""]):
            order.remove("parameters")  # an average is seldom what changed the loss
            order.insert(order.index("rng") + 1, "parameters")
        if remark and "data" in lost:
            order.insert(0, "rng")
        kinds = [kind for kind in dict.fromkeys(order) if kind in lost]
        causes = [self._blame(kind, lost[kind], remark * (kind == "rng")) for kind in kinds]
        if unused and "rng" not in lost:
            return [*(causes or self._inferred()), self._blame("rng", unused)]
        return causes or self._inferred()

    def _is_no_effect(self, key: str) -> bool:
        """Whether it differs after the step for a reason of its own."""
        if kind_of(key) == "data":
            return True
        if self._is_first and self._resumed.saw_start:  # then it was seen before the step too
            return key not in self._resumed.starts[0].fingerprints and not self._is_of_update(key)
        return not self._is_of_update(key) and not surely_lost(self._resumed)

    def _is_of_update(self, key: str) -> bool:
        """An update changes these whatever was lost. A wrong loss scale may skip it."""
        skipped = name_of(key) in COUNTS and any(name_of(each) == SCALE for each in self._after)
        return state_keys.is_tensor(key) or skipped

    def _keep_used_generators(self, lost: dict[str, list[str]]) -> list[str]:
        """Return the user's own generators that differ and were not drawn from."""
        keys, span = lost.pop("rng", []), (self._resumed.number, self._step.number)
        used = [key for key in keys if self._resumed.drawn(key, *span)]
        own = [key for key in keys if state_keys.OWN in key]
        # A global generator may serve a log, and the same loss shows that.
        if used and (not self._same_loss or not lost):
            lost["rng"] = sorted(used, key=lambda key: key not in own)
        return own

    def _add_unseen(self, lost: dict[str, list[str]]) -> None:
        """Equal losses rule out all that the forward pass uses, and so leave the optimizer."""
        slots = [key for key in self._after if kind_of(key) == "optimizer"]
        has_batch = any(kind_of(key) == "data" for key in self._right.fingerprints)
        if self._same_loss and slots and not lost.keys() & {"scaler", "rng"}:
            lost.setdefault("optimizer", slots)
        if self._is_first and not self._same_loss and has_batch and not lost.keys() & {*FORWARD}:
            lost["parameters"] = []

    def _drop_effects(self, lost: dict[str, list[str]]) -> str:
        """Leave out what another lost kind explains. Return a remark on the generators."""
        # Torch keeps the learning rate in the optimizer.
        if "optimizer" in lost and all(name_of(key) == RATES for key in lost.get("scheduler", ())):
            lost.pop("scheduler", None)
        # An average is often left in eval mode, and a frozen encoder's mode may be the cause.
        is_explained = self._same_loss or lost.keys() & {*FORWARD} - {"mode"}
        if is_explained and all(state_keys.OTHER_MODEL in key for key in lost.get("mode", ())):
            lost.pop("mode", None)
        number, resumed = self._step.number, self._resumed
        feeding = [key for key in lost.get("rng", ()) if resumed.drawn_for_the_batch(key, number)]
        is_own = any(state_keys.OWN in key for key in feeding)
        is_epoch = number in resumed.reference.epochs
        if not feeding or "data" not in lost:
            return ""
        if not (is_own or is_epoch) and self._is_another_steps_batch():
            return ""
        lost["rng"] = feeding
        # Every loader draws a seed from the global one at an epoch's start, shuffled or not.
        if is_own or not is_epoch:
            del lost["data"]
        return f", and the batch of step {number} was drawn with it"

    def _is_another_steps_batch(self) -> bool:
        ours = {key: value for key, value in self._step.fingerprints.items() if key in self._after}
        return any(
            step.fingerprints.get(key) == value
            for step in self._resumed.reference.steps
            for key, value in ours.items()
            if kind_of(key) == "data"
        )

    def _inferred(self) -> list[Cause]:
        """Nothing that was seen differed before the step."""
        resumed, tensors = self._resumed, list(filter(state_keys.is_tensor, self._after))
        if extra := [key for key in tensors if kind_of(key) == "extra"]:
            return [self._blame("extra", extra)]
        if resumed.saw_start:
            why = (
                "All that was seen is the same at the resume. Look for other state, such as a "
                "plain attribute or a counter, and give it to the probe as `extra=`."
            )
            return [Cause("", why)]
        if resumed.is_whole:
            why = "give the probe `model=`, `optimizer=`, `batch=` and `extra=`"
            return [Cause("", f"Too little was seen to name the cause: {why}.")]
        return [
            Cause("", "To learn the cause, check a resume in the same layout, with its tensors.")
        ]

    def _shifted(self) -> Cause | None:
        """Detect a resume under a wrong number: the whole state is that of another step."""
        resumed = self._resumed
        keys = [
            k for k in resumed.starts[0].fingerprints if kind_of(k) in ("parameters", "optimizer")
        ]
        if not set(keys) & set(resumed.at_start):
            return None
        for number in resumed.reference.numbers[1:]:  # the first step's is that of lost state
            state = resumed.reference.start(number)
            if all(state.get(key) == resumed.starts[0].fingerprints[key] for key in keys):
                why = f"What it calls step {resumed.number} starts with the state of step {number}"
                return Cause("data", f"{why}: it goes on from the wrong step.")
        return None

    def _blame(self, kind: str, keys: list[str], remark: str = "") -> Cause:
        if not keys:
            return Cause(kind, "The first loss differs on the same batch and random state.")
        ranks, at_start = len(self._resumed.reference.ranks), keys[0] in self._resumed.at_start
        if at_start:
            text = describe_difference(keys, *self._resumed.starts, ranks, " at the resume")
        else:
            text = describe_difference(keys, self._step, self._right, ranks)
        if kind == "rng" and not remark:
            is_used = self._resumed.drawn(keys[0], self._resumed.number, self._step.number)
            remark = ", and the training drew from it" * is_used
        number, when = (
            (self._resumed.number, "at the resume")
            if at_start
            else (self._step.number, "after the step")
        )
        why = f"{text.replace('the', 'The', text.startswith('the '))}{remark}."
        return Cause(kind, why, differences(keys, number, ranks, when))


def describe_difference(
    keys: Sequence[str], step: Step, right: Step, ranks: int, when: str = ""
) -> str:
    """Describe how the first of these keys differs, with its values if it is a counter."""
    key = keys[0]
    text, others = state_keys.described(key, ranks), sum(map(state_keys.is_tensor, keys[1:]))
    if state_keys.is_tensor(key):
        many = f"{text} and {others} more"
        if key not in step.fingerprints:
            return f"{many} are missing{when}" if others else f"{text} is missing{when}"
        return f"{many} differ{when}" if others else f"{text} differs{when}"
    if kind_of(key) in ("data", "rng") or name_of(key) == state_keys.SETTINGS:
        return f"{text} differs{when}"
    actual, expected = step.fingerprints.get(key, "missing"), right.fingerprints.get(key, "none")
    return f"{text} is {actual}{when}, expected {expected}"
