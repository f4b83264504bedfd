"""Runs the user's command until its controller ends it, and then kills all that it started.

A supervisor process stands between the runner and the command. It adopts every orphan, so workers
in their own process groups cannot escape, and it kills them all however the runner dies. Then it
removes the temporary files that their data loaders had no time to remove.
"""

import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import sameloss
from sameloss.common.errors import require
from sameloss.suite.check.probe import log
from sameloss.suite.check.probe.log import ProbePlan
from sameloss.suite.check.runner.controller import Controller
from sameloss.suite.check.runner.guard.watching import Guard
from sameloss.suite.launch import processes, shortage
from sameloss.suite.launch.leftovers import Leftovers
from sameloss.suite.launch.signals import ENDINGS

LOG, STATUS, REFUSAL = "output.log", "status", "refusal"
SITE = Path(__file__).absolute().parents[1] / "probe/sitecustomize.py"
NOTE_SECONDS = 0.5  # a launcher may kill its workers before the supervisor does
_SIGNALS = {*ENDINGS, signal.SIGCHLD, signal.SIGALRM}


class HarmPrevented(Exception):
    """The guard has ended the run. The message says why."""


def run(
    command: Sequence[str], controller: Controller, guard: Guard | None, timeout: float
) -> int | None:
    """Run the command. Return its exit status, or None if the controller ended it.

    Raises HarmPrevented, TimeoutError or UsageError."""
    plan, checkpoint_dir = controller.plan, controller.checkpoint_dir
    controller.begin()
    command = [word.replace("{dir}", str(checkpoint_dir)) for word in command]
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",  # or a kill would lose the last output
        "SAMELOSS_DIR": str(checkpoint_dir),
        log.VARIABLE: str(plan),
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        work = partial(_supervise, command, environment, plan, guard)
        supervisor = processes.fork(work, signal.SIGTERM)
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        halted = _watch(supervisor, controller, time.monotonic() + timeout)
    finally:
        controller.end()
        os.kill(supervisor, signal.SIGTERM)
        status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    shortage.raise_for(status)
    how = processes.describe_exit(status)
    require(not status, f"the process that watches the command {how}: see {plan.folder / LOG}")
    if (plan.folder / REFUSAL).exists():
        raise HarmPrevented(os.fsdecode((plan.folder / REFUSAL).read_bytes()))
    return None if halted else int((plan.folder / STATUS).read_text())


def _watch(supervisor: int, controller: Controller, deadline: float) -> bool:
    while not os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if controller.poll(partial(_groups, supervisor)):
            return True
        if time.monotonic() > deadline:
            raise TimeoutError
    return False


def _groups(supervisor: int) -> set[int]:
    groups = set()
    for pid in processes.descendants(supervisor):
        with suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    return groups - {supervisor}


def _supervise(
    command: list[str], environment: Mapping[str, str], plan: ProbePlan, guard: Guard | None
) -> None:
    os.setsid()  # Ctrl-C goes to the runner alone
    processes.adopt_orphans()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    processes.redirect_output(plan.folder / LOG)
    with tempfile.TemporaryDirectory(prefix="sameloss-") as library:
        # This lets the command's Python import sameloss, but none of the runner's other packages.
        Path(library, "sameloss").symlink_to(Path(sameloss.__file__).absolute().parent)
        Path(library, SITE.name).symlink_to(SITE)
        path = os.pathsep.join(filter(None, [library, environment.get("PYTHONPATH")]))
        leftovers = Leftovers()
        try:
            start = partial(_exec_command, command, {**environment, "PYTHONPATH": path})
            if guard:
                child = guard.fork(start, end_run=partial(os.kill, os.getpid(), signal.SIGTERM))
            else:
                child = processes.fork(start)
            signal.setitimer(signal.ITIMER_REAL, NOTE_SECONDS)
            while (received := signal.sigwait(_SIGNALS)) not in ENDINGS:
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    (plan.folder / STATUS).write_text(str(os.waitstatus_to_exitcode(status)))
                    break
                if received == signal.SIGALRM:
                    leftovers.note(processes.descendants())
                    if guard:
                        guard.note()
                    signal.setitimer(signal.ITIMER_REAL, NOTE_SECONDS)
        finally:
            _end_all(leftovers)
            plan.open.unlink(missing_ok=True)
            if guard and (refusal := guard.close()):
                (plan.folder / REFUSAL).write_bytes(os.fsencode(refusal))


def _end_all(leftovers: Leftovers) -> None:
    try:
        leftovers.note(processes.freeze_descendants())
    finally:
        processes.end_descendants()
    leftovers.remove()


def _exec_command(command: list[str], environment: Mapping[str, str]) -> None:
    os.setpgid(0, 0)  # a launcher that signals its own group must not reach the supervisor
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        os._exit(126)
