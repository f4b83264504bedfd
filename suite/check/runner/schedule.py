"""What to do in one run of the command."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sameloss.suite.check.recording import FileEvent, Ranks
from sameloss.suite.check.request import Route

# Each step has its tensors recorded until so many have followed the last stop. Then fewer do.
DETAILED_STEPS, DETAILED_EVERY = 12, 16


@dataclass(frozen=True)
class Schedule:
    # Plans the run anew after each step, from its saves, its epochs and the stop if that is past.
    route: Callable[[Sequence[int], Sequence[int], int | None], Route]
    first_step: Callable[[Ranks], int] | None = None  # numbers the first step, if no probe does
    copies_at: int | None = None  # the index of the stop at which `{dir}` is copied
    reads: float = 0  # how many saves are read past each stop
    signal: tuple[int, int] | None = None  # a signal, and the step after which to send it
    traces: bool = False  # whether the first save from the first stop on is followed in detail
    kill: FileEvent | None = None  # the change of that save at which to kill
    may_end: bool = False  # whether this run, or one that is compared with it, may end anywhere
    reads_end: bool = False  # whether the tensors are recorded after the last update too
    logs: Collection[str] = ()  # files in `{dir}` that are no part of a save

    @staticmethod
    def until(step: int, stops: tuple[int, ...] = (), least: int = 0, **fields: Any) -> "Schedule":
        """Plan a run to that step. If time is short, it may end at `least`."""
        return Schedule(lambda *_: Route(stops, step, least or step), **fields)

    def is_detailed(self, number: int, route: Route) -> bool:
        """Whether a step's tensors are recorded. What an update did shows in the next step."""
        is_near = number <= max(route.stops, default=0) + DETAILED_STEPS
        return self.may_end or is_near or number % DETAILED_EVERY < 2 or number >= route.last - 1
