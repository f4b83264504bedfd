"""Runs each distinct phase once, as many at a time as cores, memory and devices allow."""

from __future__ import annotations

import errno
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

from sameloss.common.device import CPU, Device
from sameloss.common.history import History
from sameloss.common.journal import read_history
from sameloss.common.phase import FillDisk, Phase
from sameloss.suite.launch import memory, processes, shortage, slurm
from sameloss.suite.launch.allotment import allot, capacity
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.job import Job, Outcome
from sameloss.suite.settings import Settings

# Ranks often wait for each other, so it takes more ranks than cores to fill them.
RANKS_PER_CORE = 4
# A rank on a device also holds the driver's libraries and buffers. That figure is an estimate.
FORKED_RANK_BYTES, FRESH_RANK_BYTES, DEVICE_RANK_BYTES = 150 << 20, 500 << 20, 1 << 30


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
        if message.startswith(shortage.HEADING):
            return False
        if self.phase.is_killed:
            return status == "crash" and "SIGKILL" in message
        if self.phase.has(FillDisk):
            logs = (log.read_text(errors="replace") for log in self.folder.glob("rank-*.log"))
            return status == "error" and any("No space left" in log for log in logs)
        return status == "done"


@dataclass(eq=False)
class _Entry:
    task: Task
    folder: Path
    source: Future[Ran] | None
    future: Future[Ran] = field(default_factory=Future)
    devices: Future[tuple[Device, ...]] = field(default_factory=Future)
    users: int = 0


class Pool:
    """Where ranks cannot be forked, a phase starts before its devices are free. Its interpreters
    then import the framework while earlier phases use the devices."""

    def __init__(
        self, settings: Settings, installations: Mapping[str, Installation], scratch: Path
    ) -> None:
        self._settings, self._installations, self._scratch = settings, installations, scratch
        self._entries: dict[Task, _Entry] = {}
        self._queue: list[_Entry] = []
        self._running: list[_Entry] = []
        self._lock, self._count = threading.RLock(), 0
        self._cores = len(os.sched_getaffinity(0))
        self._total_memory, self._free_memory = psutil.virtual_memory().total, memory.free()
        self._on_slurm = settings.launcher == "slurm"

    def submit(self, task: Task) -> Future[Ran]:
        """Its source must have been submitted. Each submit needs one `release`."""
        with self._lock:
            if task not in self._entries:
                self._count += 1
                source = self._entries[task.source].future if task.source else None
                self._entries[task] = _Entry(task, self._scratch / f"phase-{self._count}", source)
                self._queue.append(self._entries[task])
                self._dispatch()
            self._entries[task].users += 1
            return self._entries[task].future

    def hurry(self, tasks: list[Task]) -> None:
        with self._lock:
            wanted = {self._entries[task] for task in tasks}
            self._queue.sort(key=lambda entry: entry not in wanted)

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
            for entry in self._running:
                entry.devices.cancel()

    def count(self, framework: str | None, kind: str) -> int:
        """How many devices of that kind there are, on all nodes."""
        return len(self._devices(framework, kind)) * self._nodes

    def room(self, framework: str | None, kind: str) -> int:
        """How many ranks they take at a time."""
        share = self._settings.share_devices
        return sum(capacity(each, share) for each in self._devices(framework, kind)) * self._nodes

    def lacks_memory(self, task: Task) -> str | None:
        need, have = self._bytes(task) / 2**30, self._total_memory / 2**30
        if need > have and not self._on_slurm:
            world = task.phase.layout.world
            return f"{world} ranks need about {need:.0f} GiB, and this machine has {have:.0f}"
        return None

    def _dispatch(self) -> None:
        for entry in self._waiting:
            if not self._give_devices(entry):
                break  # in turn, or narrow phases would keep a wide one waiting
        refused = set()  # the queue is long, and what one phase cannot get, its like cannot
        for entry in list(self._queue):
            if not self._has_room():
                return
            task = entry.task
            demand = task.phase.framework, task.device, task.phase.layout.world
            if demand in refused or (entry.source and not entry.source.done()):
                continue
            if self._admit(entry):
                self._queue.remove(entry)
                self._start(entry)
            else:
                refused.add(demand)

    def _start(self, entry: _Entry) -> None:
        try:
            threading.Thread(target=self._work, args=(entry,), daemon=True).start()
        except RuntimeError as error:
            entry.future.set_result(self._failed(entry, error))
        else:
            self._running.append(entry)

    def _admit(self, entry: _Entry) -> bool:
        if not self._fits_memory(entry.task):
            return False
        behind_others = entry.task.device != "cpu" and self._waiting
        return (not behind_others and self._give_devices(entry)) or self._may_wait(entry.task)

    @property
    def _waiting(self) -> list[_Entry]:
        return [entry for entry in self._running if not entry.devices.done()]

    def _has_room(self) -> bool:
        if self._settings.jobs:
            return len(self._running) < self._settings.jobs
        # One wide phase can wait on one rank at a time, so it does not fill the cores by itself.
        ranks = sum(entry.task.phase.layout.world for entry in self._running)
        return ranks < RANKS_PER_CORE * self._cores or len(self._running) < self._cores

    def _may_wait(self, task: Task) -> bool:
        """An import takes about as long as a phase, so two rounds of ranks are kept ready."""
        if self._settings.launcher != "fork" or self._is_forked(task):
            return False
        ranks = sum(entry.task.phase.layout.world for entry in self._waiting)
        return ranks < 2 * self.room(task.phase.framework, task.device)

    def _is_forked(self, task: Task) -> bool:
        findings = self._installations[str(task.phase.framework)].findings
        return self._settings.launcher == "fork" and (task.device == "cpu" or findings.forks)

    def _fits_memory(self, task: Task) -> bool:
        need = self._bytes(task) + sum(self._bytes(entry.task) for entry in self._running)
        return not self._running or need <= self._free_memory * 0.8

    def _bytes(self, task: Task) -> int:
        on_cpu = FORKED_RANK_BYTES if self._is_forked(task) else FRESH_RANK_BYTES
        return task.phase.layout.world * (on_cpu if task.device == "cpu" else DEVICE_RANK_BYTES)

    @property
    def _nodes(self) -> int:
        return slurm.nodes() if self._on_slurm else 1

    def _devices(self, framework: str | None, kind: str) -> list[Device]:
        return [each for each in self._installations[str(framework)].devices if each.kind == kind]

    def _give_devices(self, entry: _Entry) -> bool:
        task, share = entry.task, self._settings.share_devices
        world, own = task.phase.layout.world, self._devices(task.phase.framework, task.device)
        given = [e for e in self._running if e.task.device != "cpu" and e.devices.done()]
        devices: tuple[Device, ...] | None = (CPU,)
        if task.device != "cpu" and self._on_slurm:
            # Each rank takes one of its own node's. Only Slurm can keep two steps apart there.
            ranks = world + sum(each.task.phase.layout.world for each in given)
            apart = slurm.assigns(task.device, share) and ranks <= len(own) * self._nodes
            devices = tuple(own) if apart or not given else None
        elif task.device != "cpu":
            taken = (device for each in given for device in each.devices.result())
            devices = allot(own, taken, world, share)
        if devices:
            entry.devices.set_result(devices)
        return bool(devices)

    def _work(self, entry: _Entry) -> None:
        try:
            ran = _with_shortage_named(self._run(entry))
        except Exception as error:
            ran = self._failed(entry, error)
        entry.future.set_result(ran)
        with self._lock:
            self._running.remove(entry)
            self._dispatch()

    def _failed(self, entry: _Entry, error: Exception) -> Ran:
        if isinstance(error, shortage.Shortage):
            lack = str(error)
        elif number := shortage.found_in(error):
            lack = shortage.describe(number, self._scratch)
        else:
            trace = "".join(traceback.format_exception(error))
            failure = Outcome("error", f"The phase could not start:\n{trace}")
            return Ran(entry.task.phase, entry.folder, failure)
        return Ran(entry.task.phase, entry.folder, _ran_short(lack))

    def _run(self, entry: _Entry) -> Ran:
        task, folder, source = entry.task, entry.folder, entry.source and entry.source.result()
        if source and not source.as_planned:
            return Ran(task.phase, folder, Outcome("skip", "the phase before it failed"))
        warm = self._installations[str(task.phase.framework)].warm_process(task.device)
        if warm.findings.broken:
            return Ran(task.phase, folder, Outcome("error", warm.findings.broken))
        folder.mkdir()
        checkpoints = folder / "checkpoints"
        if source:
            shutil.copytree(
                source.folder / checkpoints.name, checkpoints, True, copy_function=_link
            )
        checkpoints.mkdir(exist_ok=True)
        settings, forked = self._settings, self._is_forked(task)
        timeout, share = task.timeout or settings.timeout, settings.share_devices
        job = Job(task.phase, settings.launcher, timeout, (), task.plant, forked, share)
        job = replace(job, workarounds=not settings.no_workarounds)
        if entry.devices.done():
            job = replace(job, devices=entry.devices.result())
        job.write(folder)
        over = warm.start(folder)
        if not job.devices:
            replace(job, devices=entry.devices.result()).write(folder)
        started = time.monotonic()
        return Ran(task.phase, folder, over.result(), time.monotonic() - started)


def _with_shortage_named(ran: Ran) -> Ran:
    """The rank that is blamed may only have lost its peer, so all the logs are searched."""
    status, message = ran.outcome
    if status in ("done", "skip") or not ran.folder.exists():
        return ran
    if ran.as_planned and (ran.phase.is_killed or not shortage.is_full(ran.folder)):
        return ran
    text = "\n".join([message, *(processes.tail(log, 200) for log in ran.folder.glob("*.log"))])
    if ran.phase.has(FillDisk):
        text = text.replace(os.strerror(errno.ENOSPC), "")
    if lack := shortage.explain(text, ran.folder.parent):
        return replace(ran, outcome=_ran_short(lack))
    return replace(ran, outcome=Outcome(status, "\n".join([message, *shortage.suspicions()])))


def _ran_short(lack: str) -> Outcome:
    """What the ranks said is left to their logs, or it might match a known failure."""
    return Outcome("error", f"{shortage.HEADING}: {lack}")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
