"""What the user asked `sameloss check` to do, and the steps at which that stops the trainer."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from signal import Signals
from typing import NamedTuple

Command = tuple[str, ...]
DEFAULT_STOP, STEPS_PAST_STOP = 6, 5
STEP_LIMIT = 500  # how far the search for a later save or an epoch's end goes, past the last stop
STEPS_PAST_SAVE = 3


class Route(NamedTuple):
    stops: tuple[int, ...]
    last: int
    save: int | None = None  # the first step at or past the first stop after which it saves


@dataclass(frozen=True)
class Request:
    command: Command
    stops: tuple[int, ...] = ()  # the steps at which to kill it, ascending, if the user chose any
    steps: int | None = None  # the last step of every run, if the user chose one
    timeout: float = 600.0
    rtol: float | None = None
    resume_with: Command = ()
    against: Command = ()
    kill_during_save: bool = False
    signal: Signals | None = None
    thorough: bool = False
    ignore: tuple[str, ...] = ()
    same_start: bool = False

    @property
    def name(self) -> str:
        return "against" if self.against else "resume"

    @property
    def id(self) -> str:
        return f"check.{self.name}"

    @property
    def kills(self) -> bool:
        return self.kill_during_save or self.thorough

    def route(self, saves: Sequence[int] = (), epochs: Sequence[int] = ()) -> Route:
        """Plan the runs, from the steps after which the trainer saves and those that start an
        epoch. While something is still to be found, the last step is the limit."""
        stops = self.stops or (DEFAULT_STOP,)
        limit = stops[-1] + STEP_LIMIT
        if self.kills and not self.stops and saves:
            stops = (max(DEFAULT_STOP, saves[0] + 1),)
        later = next((step for step in saves if step >= stops[0]), None)
        needed = [stops[-1] + STEPS_PAST_STOP]
        if self.kills:
            needed.append(limit if later is None else later + STEPS_PAST_SAVE)
        if self.thorough:
            if later is not None and len(stops) == 1:
                stops += (later + 1,)
            past_epoch = (step + STEPS_PAST_SAVE for step in epochs if step > stops[-1])
            needed += [stops[-1] + STEPS_PAST_STOP, next(past_epoch, limit)]
        return Route(stops, self.steps or max(needed), later)

    @property
    def repeat(self) -> str:
        route = self.route()
        stops = () if self.against else self.stops if self.kills else route.stops
        options: list[tuple[str, object]] = [("--stop-at", stop) for stop in stops]
        options += [
            ("--steps", self.steps if self.kills else route.last),
            ("--rtol", self.rtol),
            ("--signal", self.signal and self.signal.name.removeprefix("SIG")),
            *(("--ignore", pattern) for pattern in self.ignore),
            ("--resume-with", shlex.join(self.resume_with) or None),
            ("--against", shlex.join(self.against) or None),
        ]
        words = [str(word) for option in options if option[1] is not None for word in option]
        words += ["--kill-during-save"] * self.kill_during_save + ["--thorough"] * self.thorough
        words += ["--same-start"] * self.same_start
        return shlex.join(["sameloss", "check", *words, "--", *self.command])
