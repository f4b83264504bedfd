"""Runs each distinct phase once, as many at a time as cores, memory and devices allow."""

from __future__ import annotations

import errno
import os
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from sameloss.common.recording.history import History
from sameloss.common.recording.journal import read_history
from sameloss.common.spec.device import CPU, Device
from sameloss.common.spec.phase import FillDisk, Phase, Publish
from sameloss.suite.launch import memory, processes, shortage, slurm
from sameloss.suite.launch.allotment import allot, capacity
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.plan import LaunchPlan, Outcome
from sameloss.suite.settings import Settings

# Ranks often wait for each other, so it takes more ranks than cores to fill them.
RANKS_PER_CORE = 4
# A rank on a device also holds the driver's libraries and buffers. That figure is an estimate.
FORKED_RANK_BYTES, FRESH_RANK_BYTES, DEVICE_RANK_BYTES = 150 << 20, 500 << 20, 1 << 30


@dataclass(frozen=True)
class PhaseRequest:
    """A request to run a phase on a kind of device. Equal requests share one run."""

    phase: Phase
    device: str = "cpu"
    plant: str | None = None  # a fault to plant, as in `LaunchPlan`
    timeout: float | None = None
    twin: bool = False  # a second run of the same phase, to see if the device repeats itself

    def __post_init__(self) -> None:
        if self.phase.has(Publish):  # a referee never runs on the device that it judges
            object.__setattr__(self, "device", "cpu")

    @property
    def source(self) -> PhaseRequest | None:
        source = self.phase.source
        return replace(self, phase=source, twin=False) if source else None


@dataclass
class PhaseResult:
    """How a phase ended, and the folder that holds what it recorded."""

    phase: Phase
    folder: Path
    outcome: Outcome
    seconds: float = 0.0

    @cached_property
    def history(self) -> History:
        return read_history(self.folder, self.phase.layout)

    @property
    def as_planned(self) -> bool:
        """Whether it ended as its scenario intends, which may be by a kill or a full disk."""
        status, message = self.outcome
        if message.startswith(shortage.HEADING):
            return False
        if self.phase.is_killed:
            return status == "crash" and "SIGKILL" in message
        if self.phase.has(FillDisk):
            logs = (log.read_text(errors="replace") for log in self.folder.glob("rank-*.log"))
            return status == "error" and any("No space left" in log for log in logs)
        return status == "done"


class Archived(NamedTuple):
    """A phase that ran elsewhere: the files of its checkpoints, and what it recorded."""

    files: Mapping[str, bytes]
    history: Callable[[str], History]  # as it holds for this kind of device

    def unpacked(self, request: PhaseRequest, folder: Path) -> PhaseResult:
        for name, content in self.files.items():
            (folder / "checkpoints" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "checkpoints" / name).write_bytes(content)
        result = PhaseResult(request.phase, folder, Outcome("done"))
        result.history = self.history(request.device)
        return result


@dataclass(eq=False)
class _Entry:
    request: PhaseRequest
    folder: Path
    source: Future[PhaseResult] | None
    future: Future[PhaseResult] = field(default_factory=Future)
    devices: Future[tuple[Device, ...]] = field(default_factory=Future)
    users: int = 0


class Pool:
    """Queues and runs phases. Where ranks cannot be forked, a phase starts before its devices are
    free, so that it imports the framework while earlier phases still use the devices."""

    def __init__(
        self,
        settings: Settings,
        installations: Mapping[str, Installation],
        scratch: Path,
        archived: Mapping[Phase, Archived] | None = None,
    ) -> None:
        self._settings, self._installations, self._scratch = settings, installations, scratch
        self._archived = archived or {}
        self._entries: dict[PhaseRequest, _Entry] = {}
        self._queue: list[_Entry] = []
        self._running: list[_Entry] = []
        self._lock, self._count = threading.RLock(), 0
        self._cores = len(os.sched_getaffinity(0))
        self._total_memory, self._free_memory = psutil.virtual_memory().total, memory.free()
        self._on_slurm = settings.launcher == "slurm"

    def submit(self, request: PhaseRequest) -> Future[PhaseResult]:
        """Queue a phase, after its `source` was submitted. Each call needs one `release`."""
        with self._lock:
            if request not in self._entries:
                self._count += 1
                source = self._entries[request.source].future if request.source else None
                self._entries[request] = _Entry(
                    request, self._scratch / f"phase-{self._count}", source
                )
                self._queue.append(self._entries[request])
                self._dispatch()
            self._entries[request].users += 1
            return self._entries[request].future

    def hurry(self, requests: list[PhaseRequest]) -> None:
        with self._lock:
            wanted = {self._entries[request] for request in requests}
            self._queue.sort(key=lambda entry: entry not in wanted)

    def release(self, request: PhaseRequest) -> bool:
        """Drop one use of a phase. If it was the last, remove the files and return True."""
        with self._lock:
            entry = self._entries[request]
            entry.users -= 1
            if entry.users:
                return False
            del self._entries[request]
        shutil.rmtree(entry.folder, ignore_errors=True)
        return True

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            for entry in self._running:
                entry.devices.cancel()

    def count(self, package: str, kind: str) -> int:
        """How many devices of that kind there are, on all nodes."""
        return len(self._devices(package, kind)) * self._nodes

    def room(self, package: str, kind: str) -> int:
        """How many ranks the devices of that kind can hold at a time."""
        share = self._settings.share_devices
        return sum(capacity(each, share) for each in self._devices(package, kind)) * self._nodes

    def lacks_memory(self, request: PhaseRequest) -> str | None:
        need, have = self._bytes(request) / 2**30, self._total_memory / 2**30
        if need > have and not self._on_slurm:
            world = request.phase.layout.world
            return f"{world} ranks need about {need:.0f} GiB, and this machine has {have:.0f}"
        return None

    def _dispatch(self) -> None:
        for entry in self._waiting:
            if not self._give_devices(entry):
                break  # keep the order, or small phases would keep a large one waiting forever
        refused = set()  # the queue is long, so a demand that was refused is not tried again
        for entry in list(self._queue):
            if not self._has_room():
                return
            request = entry.request
            demand = request.phase.package, request.device, request.phase.layout.world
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
        if not self._fits_memory(entry.request):
            return False
        behind_others = entry.request.device != "cpu" and self._waiting
        return (not behind_others and self._give_devices(entry)) or self._may_wait(entry.request)

    @property
    def _waiting(self) -> list[_Entry]:
        return [entry for entry in self._running if not entry.devices.done()]

    def _has_room(self) -> bool:
        if self._settings.jobs:
            return len(self._running) < self._settings.jobs
        # All ranks of a phase may wait for one of them, so a single phase may not fill the cores.
        ranks = sum(entry.request.phase.layout.world for entry in self._running)
        return ranks < RANKS_PER_CORE * self._cores or len(self._running) < self._cores

    def _may_wait(self, request: PhaseRequest) -> bool:
        """An import takes about as long as a phase, so two rounds of ranks are kept ready."""
        if self._settings.launcher != "fork" or self._is_forked(request):
            return False
        ranks = sum(entry.request.phase.layout.world for entry in self._waiting)
        return ranks < 2 * self.room(request.phase.package, request.device)

    def _is_forked(self, request: PhaseRequest) -> bool:
        findings = self._installations[request.phase.package].findings
        return self._settings.launcher == "fork" and (request.device == "cpu" or findings.forks)

    def _fits_memory(self, request: PhaseRequest) -> bool:
        need = self._bytes(request) + sum(self._bytes(entry.request) for entry in self._running)
        return not self._running or need <= self._free_memory * 0.8

    def _bytes(self, request: PhaseRequest) -> int:
        on_cpu = FORKED_RANK_BYTES if self._is_forked(request) else FRESH_RANK_BYTES
        return request.phase.layout.world * (
            on_cpu if request.device == "cpu" else DEVICE_RANK_BYTES
        )

    @property
    def _nodes(self) -> int:
        return slurm.nodes() if self._on_slurm else 1

    def _devices(self, package: str, kind: str) -> list[Device]:
        return [each for each in self._installations[package].devices if each.kind == kind]

    def _give_devices(self, entry: _Entry) -> bool:
        request, share = entry.request, self._settings.share_devices
        world = request.phase.layout.world
        candidates = self._devices(request.phase.package, request.device)
        holders = [e for e in self._running if e.request.device != "cpu" and e.devices.done()]
        devices: tuple[Device, ...] | None = (CPU,)
        if request.device != "cpu" and self._on_slurm:
            # Each rank uses a device of its own node, where only Slurm can keep two steps apart.
            ranks = world + sum(each.request.phase.layout.world for each in holders)
            apart = slurm.assigns(request.device, share) and ranks <= len(candidates) * self._nodes
            devices = tuple(candidates) if apart or not holders else None
        elif request.device != "cpu":
            taken = (device for each in holders for device in each.devices.result())
            devices = allot(candidates, taken, world, share)
        if devices:
            entry.devices.set_result(devices)
        return bool(devices)

    def _work(self, entry: _Entry) -> None:
        try:
            result = _with_shortage_named(self._run(entry))
        except Exception as error:
            result = self._failed(entry, error)
        entry.future.set_result(result)
        with self._lock:
            self._running.remove(entry)
            self._dispatch()

    def _failed(self, entry: _Entry, error: Exception) -> PhaseResult:
        if isinstance(error, shortage.Shortage):
            lack = str(error)
        elif number := shortage.found_in(error):
            lack = shortage.describe(number, self._scratch)
        else:
            trace = "".join(traceback.format_exception(error))
            failure = Outcome("error", f"The phase could not start:\n{trace}")
            return PhaseResult(entry.request.phase, entry.folder, failure)
        return PhaseResult(entry.request.phase, entry.folder, _ran_short(lack))

    def _run(self, entry: _Entry) -> PhaseResult:
        request, folder = entry.request, entry.folder
        source = entry.source and entry.source.result()
        if request.phase in self._archived:
            return self._archived[request.phase].unpacked(request, folder)
        if source and not source.as_planned:
            return PhaseResult(request.phase, folder, Outcome("skip", "the phase before it failed"))
        warm = self._installations[request.phase.package].warm_process(request.device)
        if warm.findings.broken:
            return PhaseResult(request.phase, folder, Outcome("error", warm.findings.broken))
        folder.mkdir()
        checkpoints = folder / "checkpoints"
        if source:
            shutil.copytree(
                source.folder / checkpoints.name, checkpoints, True, copy_function=_link
            )
        checkpoints.mkdir(exist_ok=True)
        settings = self._settings
        plan = LaunchPlan(
            request.phase,
            settings.launcher,
            timeout=request.timeout or settings.timeout,
            devices=entry.devices.result() if entry.devices.done() else (),
            plant=request.plant,
            forked=self._is_forked(request),
            share_devices=settings.share_devices,
            workarounds=not settings.no_workarounds,
        )
        plan.write(folder)
        outcome = warm.start(folder)
        if not plan.devices:
            replace(plan, devices=entry.devices.result()).write(folder)
        started = time.monotonic()
        return PhaseResult(request.phase, folder, outcome.result(), time.monotonic() - started)


def _with_shortage_named(result: PhaseResult) -> PhaseResult:
    """If the machine ran out of something, put that in the outcome. All logs are searched, since
    the rank that is blamed may only have lost its peer."""
    status, message = result.outcome
    if status in ("done", "skip") or not result.folder.exists():
        return result
    if result.as_planned and (result.phase.is_killed or not shortage.is_full(result.folder)):
        return result
    text = "\n".join([message, *(processes.tail(log, 200) for log in result.folder.glob("*.log"))])
    if result.phase.has(FillDisk):
        text = text.replace(os.strerror(errno.ENOSPC), "")
    if lack := shortage.explain(text, result.folder.parent):
        return replace(result, outcome=_ran_short(lack))
    return replace(result, outcome=Outcome(status, "\n".join([message, *shortage.suspicions()])))


def _ran_short(lack: str) -> Outcome:
    """The ranks' own errors stay out of the message, or it might match a known failure."""
    return Outcome("error", f"{shortage.HEADING}: {lack}")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
