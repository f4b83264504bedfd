"""Finds the first step in which a resumed run differs, and ranks the kinds of state it lost.

The evidence is what differs as the first step begins. Only state that no hook saw is judged after
the step, when the step has changed it too.
"""

from typing import NamedTuple

from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import Pair, changing, differing, is_training
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.numbering import marks

FORWARD, UPDATE = list(Kind)[:4], list(Kind)[4:]


class Cause(NamedTuple):
    kind: Kind | None  # None if too little was seen to name one
    keys: list[Key]
    reason: str = ""  # the name of a further message
    step: int = 0  # that the message speaks of


def first_divergence(resume: Comparison) -> "Divergence | None":
    """Find the first step in which the loss differs, or the training's state."""
    pairs, bound = resume.pairs, resume.bound
    loss = next((pair for pair in pairs if not bound.holds(*pair)), None)
    for pair in pairs:
        if pair is loss:
            return Divergence(resume, pair, [], loss)
        if found := list(filter(is_training, differing(pair[0].end, pair[1].end))):
            found.sort(key=lambda key: key.role is not Role.LEARNING_RATE)
            return Divergence(resume, pair, found, loss)
        # Where tensors are compared after each step, state that changes nothing may still differ.
        if resume.surely_lost and not (bound.is_exact and pairs[0][0].is_whole):
            return Divergence(resume, pair, resume.surely_lost, loss)
    return None


class Divergence:
    """The first step that differs. It does so in the state of `keys`, or else in its loss. `loss`
    is the first pair of steps whose losses differ."""

    def __init__(self, resume: Comparison, pair: Pair, keys: list[Key], loss: Pair | None) -> None:
        step, right = self.step, self.right = pair
        self.resume, self.keys, self.loss = resume, keys, loss
        # A loose bound lets the loss of another batch through.
        self._same_loss = bool(keys) and (
            resume.bound.is_exact or not resume.computes_otherwise(step.number)
        )
        self.states = resume.starts if keys is resume.surely_lost else (step.end, right.end)
        self._after = differing(step.end, right.end)
        self._is_first = step.number == resume.number
        self._so_far = [each for each in resume.reference.steps if each.number <= step.number]
        since = sum(each.number < resume.number for each in self._so_far)
        self._drawn = changing(self._so_far[max(0, since - 1) :])

    def causes(self) -> list[Cause]:
        """List every kind that was lost. The one that changed the training comes first."""
        if (number := self._step_of_the_state()) is not None:
            return self._of_another_step(number)
        lost: dict[Kind, list[Key]] = {}
        for key in dict.fromkeys([*self.resume.lost, *filter(self._is_no_effect, self._after)]):
            lost.setdefault(key.kind, []).append(key)
        generators = sorted(lost.pop(Kind.RNG, []), key=lambda k: k.role is not Role.OWN_GENERATOR)
        # A global generator may serve only a log, and the same loss shows that.
        if (used := [k for k in generators if k in self._drawn]) and not (self._same_loss and lost):
            lost[Kind.RNG] = used
        if not self.resume.saw_start:
            self._add_unseen(lost)
        self._drop_effects(lost)
        drew_the_batch = self._blame_the_shuffle(lost)

        order = [*UPDATE, *FORWARD] if self._same_loss else [*FORWARD, *UPDATE]
        if (weights := lost.get(Kind.PARAMETERS)) and all(key.model for key in weights):
            order.remove(Kind.PARAMETERS)  # an average is seldom what changed the loss
            order.insert(order.index(Kind.RNG) + 1, Kind.PARAMETERS)
        if drew_the_batch and Kind.DATA in lost:
            order.insert(0, Kind.RNG)
        found = [self._cause(k, lost[k], drew_the_batch) for k in dict.fromkeys(order) if k in lost]
        own = [key for key in generators if key.role is Role.OWN_GENERATOR]
        rest = [self._cause(Kind.RNG, own, False)] if own and Kind.RNG not in lost else []
        return [*(found or [self._unknown()]), *rest]

    def _of_another_step(self, number: int) -> list[Cause]:
        resume, lost = self.resume, {key.kind for key in self.resume.lost}
        entries = resume.reference.entries.get(resume.number, {}).values()
        in_background = any(entry.new_threads for entry in entries)
        if number < resume.number or Kind.DATA in lost or not in_background:
            return [Cause(Kind.DATA, [], "wrong_step", number)]
        rest = [key for key in resume.lost if key.kind is Kind.OPTIMIZER]
        late = Cause(Kind.PARAMETERS, [], "saved_late", number)
        return [late, Cause(Kind.OPTIMIZER, rest)] if rest else [late]

    def _cause(self, kind: Kind, keys: list[Key], drew_the_batch: bool) -> Cause:
        if kind is Kind.RNG and keys[0] in self._drawn:
            return Cause(
                kind, keys, "drew_the_batch" if drew_the_batch else "drawn", self.step.number
            )
        return Cause(kind, keys, "" if keys else "same_batch")

    def _is_no_effect(self, key: Key) -> bool:
        """Whether it differs after the step for a reason of its own."""
        if key.kind is Kind.DATA:
            return True
        # An update changes tensors whatever was lost, and a wrong loss scale may skip it.
        may_skip = any(each.role is Role.LOSS_SCALE for each in self._after)
        if key.is_tensor or (key.role is Role.UPDATE_COUNT and may_skip):
            return False
        if self._is_first and self.resume.saw_start:
            return key not in self.resume.starts[0]
        return not self.resume.surely_lost

    def _add_unseen(self, lost: dict[Kind, list[Key]]) -> None:
        """Equal losses rule out all that the forward pass uses, and so leave the optimizer."""
        slots = [key for key in self._after if key.kind is Kind.OPTIMIZER]
        if self._same_loss and slots and not lost.keys() & {Kind.SCALER, Kind.RNG}:
            lost.setdefault(Kind.OPTIMIZER, slots)
        has_batch = any(key.kind is Kind.DATA for key in self.right.end)
        if self._is_first and not self._same_loss and has_batch and not lost.keys() & {*FORWARD}:
            lost[Kind.PARAMETERS] = []

    def _drop_effects(self, lost: dict[Kind, list[Key]]) -> None:
        """Leave out what another lost kind explains."""
        only_rates = all(key.role is Role.LEARNING_RATE for key in lost.get(Kind.SCHEDULER, ()))
        if only_rates and Kind.OPTIMIZER in lost:  # Torch keeps the learning rate there
            lost.pop(Kind.SCHEDULER, None)
        # An average is often left in eval mode, and a frozen encoder's mode may be the cause.
        is_explained = self._same_loss or lost.keys() & {*FORWARD} - {Kind.MODE}
        if is_explained and all(key.model for key in lost.get(Kind.MODE, ())):
            lost.pop(Kind.MODE, None)

    def _blame_the_shuffle(self, lost: dict[Kind, list[Key]]) -> bool:
        """Put a wrong batch down to a generator that drew it. Return whether one did."""
        if Kind.DATA not in lost or len(self._so_far) < 2:
            return False
        before, start = self._so_far[-2].end, self._so_far[-1].start
        feeding = [k for k in lost.get(Kind.RNG, ()) if start.get(k) not in (None, before.get(k))]
        is_own = any(key.role is Role.OWN_GENERATOR for key in feeding)
        is_epoch = self.step.number in self.resume.reference.epochs
        batch = [(key, self.step.end.get(key)) for key in self._after if key.kind is Kind.DATA]
        is_seen = any(s.end.get(k) == v for s in self.resume.reference.steps for k, v in batch if v)
        if not feeding or (is_seen and not is_own and not is_epoch):
            return False
        lost[Kind.RNG] = feeding
        # Every loader draws a seed from the global one at an epoch's start, shuffled or not.
        if is_own or not is_epoch:
            del lost[Kind.DATA]
        return True

    def _unknown(self) -> Cause:
        """Nothing that was seen differed before the step."""
        if extra := [key for key in self._after if key.kind is Kind.EXTRA]:
            return Cause(Kind.EXTRA, extra)
        if self.resume.saw_start:
            return Cause(None, [], "other_state")
        return Cause(None, [], "too_little_seen" if self.resume.lines_up else "no_tensors")

    def _step_of_the_state(self) -> int | None:
        """Detect a resume under a wrong number: its whole state is that of another step."""
        kinds, resume = (Kind.PARAMETERS, Kind.OPTIMIZER), self.resume
        if not any(key.kind in kinds for key in resume.lost):
            return None
        ours = {key: mark for key, mark in marks(resume.run.first).items() if key.kind in kinds}
        # The first step's state is that of a run that has loaded nothing.
        steps = (
            each for each in list(resume.reference.entries.items())[1:] if each[0] != resume.number
        )
        return next((n for n, ranks in steps if ours.items() <= marks(ranks).items()), None)
