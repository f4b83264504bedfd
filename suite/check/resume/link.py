"""The runs that make up one resume."""

from collections.abc import Sequence
from typing import NamedTuple

from sameloss.suite.check.recording import Recording


class Link(NamedTuple):
    """One resume in a chain of them."""

    first: Recording  # the run that started on a fresh folder, and was not interrupted
    reference: Recording  # what the resumed run should do: if possible, the run that saved
    earlier: Sequence[Recording]  # those that wrote its folder, each up to its stop
    run: Recording
    other_command: bool = False  # than that of the reference
    twin: Recording | None = None  # the same resume again, if the verdict has needed that

    @property
    def saver(self) -> Recording:
        """The run that saved the checkpoint, as far as it got before the stop."""
        number = self.run.numbers[0]
        return next((e for e in reversed(self.earlier) if number in e.entries), self.earlier[-1])
