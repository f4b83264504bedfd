"""What the probe recorded in one run of the command."""

from dataclasses import dataclass

from sameloss.common.recording.history import History, Step


@dataclass(frozen=True)
class Recording:
    """The steps that one run of the command made, merged over its ranks."""

    label: str
    history: History
    halted: bool = True  # whether it was killed, and did not end by itself
    ranks: tuple[int, ...] = (0,)  # the ranks that called the probe
    world: int = 1
    types: frozenset[str] = frozenset()  # the dtypes of the loss and the trained parameters

    @property
    def steps(self) -> list[Step]:
        return self.history.steps

    @property
    def numbers(self) -> list[int]:
        return [step.number for step in self.steps]
