"""What the user asked `sameloss check` to do, and the steps at which that stops the trainer."""

import shlex
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import NamedTuple

from sameloss.suite.report.shell import command_line

Command = tuple[str, ...]
DEFAULT_STOP, STEPS_PAST_STOP = 6, 5
STEP_LIMIT = 500  # how far the search for a later save or an epoch's end goes, past the last stop
STEPS_PAST_SAVE = 3
FIRST_SAVE_LIMIT = 25_000  # how far the search for the first save goes, if there is time


class Route(NamedTuple):
    stops: tuple[int, ...]
    last: int
    least: int  # the step from which the run may end, if time is short
    save: int | None = None  # the first step at or past the first stop after which it saves

    @property
    def awaits_a_save(self) -> bool:
        """Whether the stop is still to be placed."""
        return self.stops[:1] == (FIRST_SAVE_LIMIT + 1,)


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
    folder: Path | None = None  # every run's `{dir}`, if the trainer has it in its configuration
    losses_only: bool = False
    guard: bool = True
    cpu_bridge: bool = False
    mapping: Path | None = None
    record: Path | None = None
    baseline: Path | None = None
    exact: bool = False

    @property
    def name(self) -> str:
        modes = {"against": self.against, "record": self.record, "baseline": self.baseline}
        return next((name for name, given in modes.items() if given), "resume")

    @property
    def traces(self) -> bool:
        """Whether it compares runs layer by layer, and so stops none."""
        return self.name != "resume"

    @property
    def id(self) -> str:
        return f"check.{self.name}"

    @property
    def kills(self) -> bool:
        return self.kill_during_save or self.thorough

    @property
    def known_stops(self) -> tuple[int, ...]:
        """The stops that do not wait for a save. On a signal, the trainer may make its only one."""
        return self.stops or ((DEFAULT_STOP,) if self.signal or self.traces else ())

    def route(
        self, saves: Sequence[int] = (), epochs: Sequence[int] = (), stop: int | None = None
    ) -> Route:
        """Plan the runs, from the steps after which the trainer saves and those that start an
        epoch. While something is still to be found, the last step is the limit. `stop` is the
        first stop, once it is past."""
        stops = self.known_stops or (() if stop is None else (stop,))
        if not stops and not saves:
            return Route((FIRST_SAVE_LIMIT + 1,), self.steps or FIRST_SAVE_LIMIT, least=0)
        stops = stops or (max(DEFAULT_STOP, saves[0] + 1),)
        limit, due = stops[-1] + STEP_LIMIT, _next_save(saves, stops[0])
        later = _first_from(saves, stops[0])
        needed = [due + 1]
        if self.kills:
            needed += [due + STEPS_PAST_SAVE, limit if later is None else 0]
        if self.thorough:
            if later is not None and len(stops) == 1:
                stops += (later + 1,)
            epoch = _first_from(epochs, stops[-1] + 1)
            needed.append(epoch + STEPS_PAST_SAVE if epoch else limit)
        least = stops[-1] + STEPS_PAST_STOP
        return Route(stops, self.steps or max(least, *needed), self.steps or least, later)

    @property
    def repeat(self) -> str:
        options: list[tuple[str, object]] = [("--stop-at", stop) for stop in self.stops]
        options += [
            ("--steps", self.steps),
            ("--dir", self.folder),
            ("--mapping", self.mapping),
            ("--record", self.record),
            ("--baseline", self.baseline),
            ("--rtol", self.rtol),
            ("--timeout", None if self.timeout == Request.timeout else f"{self.timeout:g}"),
            ("--signal", self.signal and self.signal.name.removeprefix("SIG")),
            *(("--ignore", pattern) for pattern in self.ignore),
            ("--resume-with", shlex.join(self.resume_with) or None),
            ("--against", shlex.join(self.against) or None),
        ]
        words = [str(word) for option in options if option[1] is not None for word in option]
        flags = {
            "--kill-during-save": self.kill_during_save,
            "--thorough": self.thorough,
            "--same-start": self.same_start,
            "--exact": self.exact,
            "--losses-only": self.losses_only,
            "--no-guard": not self.guard,
            "--cpu-bridge": self.cpu_bridge,
        }
        words += [flag for flag, is_set in flags.items() if is_set]
        return command_line(["sameloss", "check", *words, "--", *self.command])


def _first_from(steps: Sequence[int], least: int) -> int | None:
    index = bisect_left(steps, least)
    return steps[index] if index < len(steps) else None


def _next_save(saves: Sequence[int], stop: int) -> int:
    """The first save from the stop on, or else the step at which it is due. Only a save shows
    state that is in no model or optimizer."""
    if (later := _first_from(saves, stop)) is not None:
        return later
    before, last = [0, 0, *saves[-2:]][-2:]
    return 2 * last - before
