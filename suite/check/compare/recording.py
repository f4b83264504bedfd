"""What the probe recorded in one run of the command."""

from dataclasses import dataclass

from sameloss.common.recording.history import History, Step


@dataclass(frozen=True)
class Recording:
    """One start of the command. It is `halted` if it was killed and did not end by itself."""

    label: str
    history: History
    halted: bool = True
    ranks: tuple[int, ...] = (0,)
    world: int = 1
    types: frozenset[str] = frozenset()

    @property
    def steps(self) -> list[Step]:
        return self.history.steps

    @property
    def numbers(self) -> list[int]:
        return [step.number for step in self.steps]
