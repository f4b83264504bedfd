"""Steers one run of the command: after each step it lets the ranks go on, or ends the run."""

import math
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from sameloss.common.errors import UsageError, require
from sameloss.common.state.keys import Role
from sameloss.suite.check.probe import log
from sameloss.suite.check.probe.log import HOOKS, PROBE, Order, ProbePlan, Source
from sameloss.suite.check.recording import FileEvent, Ranks, Recording
from sameloss.suite.check.request import Route
from sameloss.suite.check.runner.saves import Saves
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.check.runner.stepping import Stepper

LONGEST_POLL, POLL = 0.02, 0.002
# How long ranks wait at the end of a step: for one that has never made a step, and for others.
UNSEEN_SECONDS, LATE_SECONDS = 5, 60
GRACE_SECONDS = 30  # after a signal, as in Slurm and Kubernetes
# A trainer that imports the probe gets so many more updates in which to call it.
PATIENCE = 100
PROGRESS_SECONDS, STRAY_SECONDS = 10, 1
SAVE_LAG = 64  # how many steps after the state that it holds a background save may show


class Surroundings(NamedTuple):
    """What a run needs from outside."""

    copy: Callable[[], None] = lambda: None  # keeps `{dir}` as it is now
    strays: Callable[[], list[Path]] = list  # lists the tensors that were saved outside `{dir}`
    say: Callable[[str], None] = lambda _: None
    seconds: float = math.inf  # after these, the run ends as soon as its route allows


class Controller:
    def __init__(
        self,
        plan: ProbePlan,
        checkpoint_dir: Path,
        schedule: Schedule,
        outside: Surroundings = Surroundings(),  # noqa: B008 (it is a tuple)
    ) -> None:
        self.plan, self.checkpoint_dir, self._schedule = plan, checkpoint_dir, schedule
        self._outside, self._route = outside, schedule.route((), (), None)
        self.saves = Saves(checkpoint_dir, self._route.stops, schedule.reads)
        self.events: list[FileEvent] = []
        self.channel = plan.channel or HOOKS
        self.signalled: float | None = None  # when the signal was sent
        self._reader = log.Reader(plan.folder)
        self._stepper: Stepper | None = None
        self._numbers: list[int] = []  # of the steps that have been answered
        self._epochs: list[int] = []
        self._offset = 0
        self._waiting_since: float | None = None
        self._absent: set[int] = set()  # the ranks that are no longer waited for
        self._halt = math.inf
        self._stop: int | None = None  # the step after which `{dir}` was copied
        self._strays: list[Path] = []
        self._old_strays: set[Path] | None = None  # those that came before the first step
        self._began = self._said = self._searched = time.monotonic()
        self._released, self._shortest_step = -math.inf, math.inf

    def begin(self) -> None:
        for path in (self.plan.open, *map(self.plan.orders, log.CHANNELS)):
            path.touch()

    def poll(self, groups: Callable[[], Collection[int]]) -> bool:
        """Wait for a moment. Return whether to kill the command, whose process groups are given."""
        if self._stepper:
            self.events += self._stepper.wait(POLL, self._schedule.kill)
            if self.killed_in_save:
                return True
        else:
            time.sleep(self._pause())
        if self.signalled and time.monotonic() > self.signalled + GRACE_SECONDS:
            return True
        self._update()
        return bool(ranks := self._ended_step()) and self._answer(ranks, groups)

    def end(self) -> None:
        if self._stepper:
            self._stepper.close(release=False)
        self.saves.close()

    @property
    def killed_in_save(self) -> bool:
        kill = self._schedule.kill
        return bool(kill and self.events and self.events[-1][:2] == kill[:2])

    @property
    def lagging(self) -> list[int] | None:
        """The ranks that others wait for, or None if no step has been made."""
        counts = {source.rank: len(entries) for source, entries in self._logs.items()}
        return [r for r in counts if counts[r] < max(counts.values())] if counts else None

    def recording(self, label: str, was_killed: bool) -> Recording:
        """Merge the ranks' logs, once the run is over."""
        self._update()
        halted = was_killed or bool(self.signalled)
        logs = {source.rank: entries for source, entries in self._logs.items()}
        require(len(logs) == len(self._logs), "had several processes make steps as the same rank")
        if self.signalled or self.killed_in_save:  # it ended in the middle of a step
            shortest = min(map(len, logs.values()), default=0)
            logs = {rank: entries[:shortest] for rank, entries in logs.items()}
        steps: dict[int, dict[int, log.Entry]] = {}
        for rank, entries in logs.items():
            for entry in entries:
                steps.setdefault(entry.step + self._offset, {})[rank] = entry
        for number, ranks in sorted(steps.items()):
            if lacking := logs.keys() - ranks:
                made = "called the probe at" if self.channel == PROBE else "made"
                raise UsageError(f"{made} step {number}, but not on rank {min(lacking)}")
            if not any(entry.losses for entry in ranks.values()):
                raise UsageError(_no_loss(self.channel, number))
        if steps and (not halted or self.signalled):
            self.saves.look(max(steps))
        if self.channel == HOOKS and max(steps, default=0) > self._halt:  # it waited for the probe
            steps, halted = {n: each for n, each in steps.items() if n <= self._halt}, True
        world = max((source.world for source in self._logs), default=1)
        saves = tuple(s for s in self.saves.found if not halted or s.step < self._halt)
        return Recording(
            label,
            dict(sorted(steps.items())),
            halted,
            world,
            self.channel,
            saves,
            frozenset(self.saves.first_files),
            self.saves.kept,
            self._stop,
            tuple(map(str, self._strays)),
            self._schedule.signal[1] if self._schedule.signal and self.signalled else None,
            frozenset(self.saves.logs),
            tuple(self.events),
            self.events[-1] if self.killed_in_save else None,
        )

    @property
    def _logs(self) -> dict[Source, list[log.Entry]]:
        return self._reader.of(self.channel)

    def _pause(self) -> float:
        """Looking slows a trainer that shares the cores, so look often only once a step is due."""
        if not self._numbers:
            return LONGEST_POLL
        left = self._released + self._shortest_step - time.monotonic()
        return min(max(POLL, left / 2), LONGEST_POLL)

    def _update(self) -> None:
        self._reader.update()
        if self.channel == HOOKS and self._reader.of(PROBE):
            log.append(self.plan.orders(HOOKS), Order(quiet=True))
            self.channel, self._numbers, self._epochs, self._offset = PROBE, [], [], 0
            self._stop = None
            self.saves.forget()

    def _ended_step(self) -> Ranks:
        """The entries of the next step, once every rank has ended it or is given up."""
        index, logs = len(self._numbers), self._logs
        ready = {s.rank: entries[index] for s, entries in logs.items() if len(entries) > index}
        if not ready:
            return {}
        self._waiting_since = self._waiting_since or time.monotonic()
        awaited = set(range(max(source.world for source in logs))) - ready.keys() - self._absent
        limit = LATE_SECONDS if awaited & {source.rank for source in logs} else UNSEEN_SECONDS
        if awaited and time.monotonic() < self._waiting_since + limit:
            return {}
        self._absent = (self._absent | awaited) - ready.keys()
        self._waiting_since = None
        return ready

    def _answer(self, ranks: Ranks, groups: Callable[[], Collection[int]]) -> bool:
        schedule, first = self._schedule, next(iter(ranks.values()))
        self._shortest_step = min(self._shortest_step, time.monotonic() - self._released)
        if self._stepper:
            self._stepper.close(release=True)
            self._stepper = None
        has_loss = any(entry.losses for entry in ranks.values())
        if not has_loss and not first.imports_probe:
            return True  # `recording` says so
        if self.channel == HOOKS and schedule.first_step and has_loss and not self._numbers:
            self._offset = schedule.first_step(ranks) - first.step
        number, last = first.step + self._offset, self._numbers[-1] if self._numbers else None
        self._look(ranks, number, last)
        self._numbers.append(number)
        self._route = route = schedule.route(self.saves.checkpoints, self._epochs, self._stop)
        self.saves.stops = route.stops
        if self._is_at_the_stop(number):
            self._outside.copy()
            self._stop = number
        self._forget_old_tensors()
        self._show_progress(number)

        self._halt = min(self._halt, number) if self._is_cut_short(number) else route.last
        may_call_probe = self.channel == HOOKS and not self.plan.channel and first.imports_probe
        if number >= self._halt + (PATIENCE if may_call_probe else 0):
            return True
        signal = 0
        if schedule.signal and number >= schedule.signal[1] and not self.signalled:
            signal, self.signalled = schedule.signal[0], time.monotonic()
        if schedule.traces and self._awaits_traced_save(number, route):
            self.events = []
            self._stepper = Stepper(
                self.checkpoint_dir, groups(), {*schedule.logs, *self.saves.logs}
            )
        may_end = schedule.may_end or (schedule.reads_end and number + 1 == route.last)
        order = Order(schedule.is_detailed(number + 1, route), may_end, signal)
        log.append(self.plan.orders(self.channel), order)
        self._released = time.monotonic()
        return False

    def _look(self, ranks: Ranks, number: int, last: int | None) -> None:
        """Note the saves and the epochs since the last step."""
        entries = list(ranks.values())
        if last is None:
            keys = (key for entry in entries for key in (*entry.before, *entry.after))
            self.saves.needs_tensors = any(key.role is Role.PARAMETER for key in keys)
        elif any(entry.new_epoch for entry in entries):
            self._epochs.append(number)
        threads = any(entry.new_threads for entry in entries)
        is_last = number >= self._halt or self._is_at_the_stop(number)
        self.saves.look(last, threads, is_last, waits=self._route.awaits_a_save)

    def _is_at_the_stop(self, number: int) -> bool:
        index = self._schedule.copies_at
        return index is not None and self._stop is None and number >= self._route.stops[index]

    def _awaits_traced_save(self, number: int, route: Route) -> bool:
        return max(self.saves.checkpoints[-1:], default=-1) < route.stops[0] <= number

    def _is_cut_short(self, number: int) -> bool:
        """Whether to end before the route's last step: time is short, or no save will come."""
        now = time.monotonic()
        if self._route.awaits_a_save and (
            self._old_strays is None or now > self._searched + STRAY_SECONDS
        ):
            strays, self._searched = self._outside.strays(), now
            self._old_strays = set(strays) if self._old_strays is None else self._old_strays
            self._strays = [path for path in strays if path not in self._old_strays]
        is_late = now > self._began + self._outside.seconds and number >= self._route.least
        return is_late or bool(self._strays)

    def _forget_old_tensors(self) -> None:
        """Save memory on a long way to the stop: a step's tensors are needed only near a save."""
        index = len(self._numbers) - SAVE_LAG
        if self._schedule.copies_at is None or self._stop is not None or index < 2:
            return
        if not self.saves.has_saved(self._numbers[index] - 2, self._numbers[-1]):
            for entries in self._logs.values():
                for entry in entries[index : index + 1]:
                    entry.forget_tensors()

    def _show_progress(self, number: int) -> None:
        if (now := time.monotonic()) > self._said + PROGRESS_SECONDS:
            goal = "; no save yet" if self._route.awaits_a_save else f" of {self._route.last}"
            self._outside.say(f"step {number}{goal}")
            self._said = now


def _no_loss(channel: str, number: int) -> str:
    if channel == PROBE:
        return f"gave the probe no loss at step {number}, on any rank"
    return (
        f"showed no loss in step {number}: no backward pass started from one. Add "
        "`probe.step(step, loss=loss)` after each update"
    )
