"""Runs each distinct phase once, as many at a time as cores, memory and GPUs allow."""

from __future__ import annotations

import os
import shutil
import threading
import time
import traceback
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import psutil

from sameloss.common.history import History
from sameloss.common.journal import read_history
from sameloss.common.phase import FillDisk, Kill, Phase
from sameloss.suite.launch import slurm
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.job import Job, Outcome
from sameloss.suite.settings import Settings

# Ranks often wait for each other, so it takes more ranks than cores to fill them.
RANKS_PER_CORE = 4
FORKED_RANK_BYTES, FRESH_RANK_BYTES = 150 << 20, 500 << 20


@dataclass(frozen=True)
class Task:
    """A phase on a kind of device. `twin` marks a second run of a phase that is already there."""

    phase: Phase
    device: str = "cpu"
    plant: str | None = None
    timeout: float | None = None
    twin: bool = False

    @property
    def source(self) -> Task | None:
        return replace(self, phase=self.phase.after, twin=False) if self.phase.after else None


@dataclass
class Ran:
    phase: Phase
    folder: Path
    outcome: Outcome
    seconds: float = 0.0

    @cached_property
    def history(self) -> History:
        return read_history(self.folder, self.phase.layout)

    @property
    def as_planned(self) -> bool:
        status, message = self.outcome
        if self.phase.has(Kill):
            return status == "crash" and "SIGKILL" in message
        if self.phase.has(FillDisk):
            logs = (log.read_text(errors="replace") for log in self.folder.glob("rank-*.log"))
            return status == "error" and any("No space left" in log for log in logs)
        return status == "done"


@dataclass
class _Entry:
    folder: Path
    source: Future[Ran] | None
    future: Future[Ran] = field(default_factory=Future)
    users: int = 0


class Pool:
    def __init__(
        self, settings: Settings, installations: Mapping[str, Installation], scratch: Path
    ) -> None:
        self._settings, self._installations, self._scratch = settings, installations, scratch
        self._entries: dict[Task, _Entry] = {}
        self._queue: list[tuple[Task, _Entry]] = []
        self._running: dict[Path, tuple[Phase, tuple[str, ...]]] = {}
        self._lock, self._count = threading.RLock(), 0
        self._cores = len(os.sched_getaffinity(0))
        self._memory = psutil.virtual_memory()

    def submit(self, task: Task) -> Future[Ran]:
        """Its source must have been submitted. Each submit needs one `release`."""
        with self._lock:
            if task not in self._entries:
                self._count += 1
                source = self._entries[task.source].future if task.source else None
                self._entries[task] = _Entry(self._scratch / f"phase-{self._count}", source)
                self._queue.append((task, self._entries[task]))
                self._dispatch()
            self._entries[task].users += 1
            return self._entries[task].future

    def hurry(self, tasks: list[Task]) -> None:
        with self._lock:
            wanted = {self._entries[task].folder for task in tasks}
            self._queue.sort(key=lambda queued: queued[1].folder not in wanted)

    def release(self, task: Task) -> bool:
        """Returns whether that was its last user, in which case its files are removed."""
        with self._lock:
            entry = self._entries[task]
            entry.users -= 1
            if entry.users:
                return False
            del self._entries[task]
        shutil.rmtree(entry.folder, ignore_errors=True)
        return True

    def close(self) -> None:
        with self._lock:
            self._queue.clear()

    def _dispatch(self) -> None:
        for task, entry in list(self._queue):
            if not self._has_room():
                return
            if entry.source and not entry.source.done():
                continue
            gpus = self._free_gpus(task)
            if gpus is None or not self._fits_memory(task):
                continue
            self._queue.remove((task, entry))
            self._running[entry.folder] = task.phase, gpus
            threading.Thread(target=self._work, args=(task, entry, gpus), daemon=True).start()

    def _has_room(self) -> bool:
        if self._settings.jobs:
            return len(self._running) < self._settings.jobs
        # One wide phase can wait on one rank at a time, so it does not fill the cores by itself.
        return self._ranks < RANKS_PER_CORE * self._cores or len(self._running) < self._cores

    def _fits_memory(self, task: Task) -> bool:
        need = (self._ranks + task.phase.layout.world) * self._rank_bytes(task)
        return not self._running or need <= self._memory.available * 0.8

    def lacks_memory(self, task: Task) -> str | None:
        world = task.phase.layout.world
        need, have = world * self._rank_bytes(task) / 2**30, self._memory.total / 2**30
        if need > have and self._settings.launcher != "slurm":
            return f"{world} ranks need about {need:.0f} GiB, and this machine has {have:.0f}"
        return None

    def _rank_bytes(self, task: Task) -> int:
        forked = self._settings.launcher == "fork" and task.device == "cpu"
        return FORKED_RANK_BYTES if forked else FRESH_RANK_BYTES

    @property
    def _ranks(self) -> int:
        return sum(phase.layout.world for phase, _ in self._running.values())

    def gpu_ids(self, framework: str | None) -> list[str]:
        ids = self._installations[str(framework)].gpu_ids
        if self._settings.launcher == "slurm":  # Slurm assigns them, so these are only counted
            return [str(number) for number in range(len(ids) * slurm.nodes())]
        return ids

    def _free_gpus(self, task: Task) -> tuple[str, ...] | None:
        if task.device == "cpu":
            return ()
        taken = {gpu for _, gpus in self._running.values() for gpu in gpus}
        free = [gpu for gpu in self.gpu_ids(task.phase.framework) if gpu not in taken]
        world = task.phase.layout.world
        return tuple(free[:world]) if len(free) >= world else None

    def _work(self, task: Task, entry: _Entry, gpus: tuple[str, ...]) -> None:
        started = time.monotonic()
        try:
            outcome = self._run(task, entry, gpus)
        except Exception:
            outcome = Outcome("error", f"The phase could not start:\n{traceback.format_exc()}")
        entry.future.set_result(Ran(task.phase, entry.folder, outcome, time.monotonic() - started))
        with self._lock:
            del self._running[entry.folder]
            self._dispatch()

    def _run(self, task: Task, entry: _Entry, gpus: tuple[str, ...]) -> Outcome:
        source = entry.source and entry.source.result()
        if source and not source.as_planned:
            return Outcome("skip", "the phase before it failed")
        entry.folder.mkdir()
        checkpoints = entry.folder / "checkpoints"
        if source:
            shutil.copytree(
                source.folder / checkpoints.name, checkpoints, True, copy_function=_link
            )
        checkpoints.mkdir(exist_ok=True)
        timeout = task.timeout or self._settings.timeout
        job = Job(task.phase, self._settings.launcher, timeout, gpus, task.plant)
        return self._installations[str(task.phase.framework)].run(job, entry.folder)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
