"""One process for each phase: it starts the ranks, watches them, and ends them all."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from sameloss.common.drafts import write_whole
from sameloss.suite.backend import backend_for
from sameloss.suite.launch import processes, rank, shortage, slurm
from sameloss.suite.launch.plan import LaunchPlan, Outcome
from sameloss.suite.launch.shortage import SHARED_MEMORY

POLL = 0.02
FORKED_POLL = 0.5  # a rank that is our own child wakes us when it ends
GRACE = 0.5  # seconds for a dead rank to be noticed, if its peer reports the lost connection first
STACK_WAIT = 3.0


class Supervisor:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plan = folder, LaunchPlan.read(folder)
        self.ranks = range(self.plan.phase.layout.world)
        self.forked: dict[int, int] = {}
        self.launchers: set[int] = set()
        self.launcher_exit: int | None = None
        self.on_slurm = self.plan.launcher == "slurm"
        self.heartbeats = slurm.Heartbeats(folder, self.ranks if self.on_slurm else ())

    def run(self) -> None:
        processes.adopt_orphans()
        processes.redirect_output(self.folder / "launcher.log")
        os.chdir(self.folder)
        (self.folder / "rendezvous").mkdir()
        try:
            if starts_ahead := not self.plan.devices:
                self._start()
            while not self.plan.devices:
                time.sleep(POLL)
                self.plan = LaunchPlan.read(self.folder)
            # The deadline file also tells ranks that were started early to begin.
            write_whole({self.folder / "deadline": b"%f" % (time.time() + self.plan.timeout)})
            if not starts_ahead:
                self._start()
            outcome = self._watch(time.monotonic() + self.plan.timeout)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self.on_slurm:
                slurm.end_step(self.folder, self.launchers)
            processes.end(self.forked)  # by id, which mostly spares the search of /proc
            processes.end_descendants()
            self._free_shared_memory()
        outcome.write(self.folder)

    def _free_shared_memory(self) -> None:
        """Remove the shared tensors that a rank leaves if it is killed in a background save."""
        pids = () if self.on_slurm else self._reports("pid").values()
        ours = tuple(f"{self.plan.phase.framework}_{pid}_" for pid in pids)
        with suppress(OSError):
            for name in os.listdir(SHARED_MEMORY):
                if name.startswith(ours):
                    (SHARED_MEMORY / name).unlink(missing_ok=True)

    def _start(self) -> None:
        plan, world = self.plan, len(self.ranks)
        script = ["-m", rank.__name__, str(self.folder)]
        if self.on_slurm:
            kind, command = plan.devices[0].kind, [sys.executable, *script]
            self._launch(slurm.step(world, kind, plan.share_devices, command), {})
        elif plan.launcher == "stock":
            backend = backend_for(plan.phase.framework)
            arguments, environment = backend.stock_launcher(world, self.folder, plan.devices)
            self._launch([sys.executable, *arguments, rank.__file__, str(self.folder)], environment)
        elif plan.forked:
            for number in self.ranks:
                self.forked[processes.fork(partial(rank.run_rank, self.folder, number))] = number
        else:
            for number in self.ranks:
                self._launch([sys.executable, *script, str(number)], {})

    def _launch(self, command: list[str], environment: dict[str, str]) -> None:
        start = partial(os.execvpe, command[0], command, {**os.environ, **environment})
        self.launchers.add(processes.fork(start, orphaned=signal.SIGTERM))

    def _watch(self, deadline: float) -> Outcome:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        while time.monotonic() < deadline:
            self._reap()
            ends = self._ends()
            if self._has_died():
                return self._cause()
            if any(status != "done" for _, status, _ in ends.values()):
                self._wait_until(
                    lambda: len(self._ends()) == len(self.ranks) or self._exits(), GRACE
                )
                self._hear_from_all()
                return self._cause()
            if len(ends) == len(self.ranks):
                return Outcome("done")
            signal.sigtimedwait([signal.SIGCHLD], FORKED_POLL if self.forked else POLL)
        return self._timeout()

    def _has_died(self) -> bool:
        return bool(self._exits() or self.launcher_exit is not None or self.heartbeats.silent())

    def _hear_from_all(self) -> None:
        """Wait for every rank's heartbeat, since a lost node may have caused a peer's error."""
        counts = self.heartbeats.counts()
        self._wait_until(
            lambda: self.heartbeats.went_on(counts) or self._has_died(), 2 * slurm.SILENCE_SECONDS
        )

    def _cause(self) -> Outcome:
        describe = self.plan.phase.layout.describe
        if exits := self._exits():
            for code in exits.values():
                shortage.raise_for(code)
            # A peer that loses its connection inside C++ aborts, so any other death came first.
            number = min(exits, key=lambda each: exits[each] == -signal.SIGABRT)
            status = "crash" if exits[number] < 0 else "error"
            log = processes.tail(self.folder / f"rank-{number}.log", 60)
            log = "\n".join(_without_launcher(log)[-25:])
            how = processes.describe_exit(exits[number])
            return Outcome(status, f"The process of {describe(number)} {how}.\n{log}".strip())
        if silent := self.heartbeats.silent():
            lost = f"The node of {describe(silent[0])} is lost"
            return Outcome("crash", f"{lost}: no sign of life for {slurm.SILENCE_SECONDS:g} s.")
        failed = {number: end for number, end in self._ends().items() if end[1] != "done"}
        if self.launcher_exit is not None or not failed:
            how = processes.describe_exit(self.launcher_exit or 0)
            log = processes.tail(self.folder / "launcher.log")
            started = any(name.endswith(".stack") for name in os.listdir(self.folder))
            message = f"The {self.plan.launcher} launcher {how} before the ranks were done.\n{log}"
            if self.on_slurm and len(self.heartbeats.counts()) < len(self.ranks):
                return Outcome("error", f"{message}\n{slurm.MUST_BE_SHARED}")
            return Outcome("crash" if started or self.on_slurm else "error", message.strip())
        number = min(failed, key=failed.__getitem__)
        _, status, message = failed[number]
        return Outcome(
            status, f"On {describe(number)}: {message}" if status == "error" else message
        )

    def _timeout(self) -> Outcome:
        def stacks() -> dict[int, str]:
            paths = {number: self.folder / f"rank-{number}.stack" for number in self.ranks}
            found = {n: path.read_text() if path.exists() else "" for n, path in paths.items()}
            return found | dict.fromkeys(self._ends(), "had finished")

        self._wait_until(lambda: all(stacks().values()), STACK_WAIT)
        time.sleep(POLL * 5)  # a stack is written in many small pieces
        lines = [f"The phase did not end within {self.plan.timeout:g} s."]
        for number, stack in stacks().items():
            frames = _without_launcher(stack)
            lines.append(f"{self.plan.phase.layout.describe(number).capitalize()}:")
            lines += [f"  {frame}" for frame in frames or ["had not started, or did not answer"]]
        return Outcome("timeout", "\n".join(lines))

    def _wait_until(self, condition: Callable[[], object], limit: float) -> None:
        deadline = time.monotonic() + limit
        while not condition() and time.monotonic() < deadline:
            time.sleep(POLL)
            self._reap()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self.forked:
                    rank.report_exit(self.folder, self.forked.pop(pid), status)
                elif pid in self.launchers:
                    self.launchers.remove(pid)
                    self.launcher_exit = os.waitstatus_to_exitcode(status)

    def _reports(self, suffix: str) -> dict[int, str]:
        names = set(os.listdir(self.folder))
        paths = {number: f"rank-{number}.{suffix}" for number in self.ranks}
        return {n: (self.folder / name).read_text() for n, name in paths.items() if name in names}

    def _ends(self) -> dict[int, tuple[float, str, str]]:
        return {number: json.loads(text) for number, text in self._reports("end").items()}

    def _exits(self) -> dict[int, int]:
        return {number: int(text) for number, text in self._reports("exit").items()}


def _without_launcher(stack: str) -> list[str]:
    """Return the lines of a stack dump, without those that are the same for every rank."""
    noise = re.compile(r"^(Timeout \(|Extension modules:|$)|/suite/launch/|<frozen runpy>")
    return [line for line in stack.splitlines() if not noise.search(line)]
