"""Running the user's command until the probe halts, then killing all that it started.

A keeper process stands between the runner and the command. It adopts every orphan, so workers in
process groups of their own cannot escape, and it ends them all however the runner dies.
"""

import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import sameloss
from sameloss.suite.check import journal
from sameloss.suite.check.journal import Plan
from sameloss.suite.launch import processes

LOG, STATUS = "output.log", "status"
POLL_SECONDS = 0.02
GRACE_SECONDS = 5  # for ranks that have never called the probe, once all the others have halted
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}


def run(command: Sequence[str], own: Path, plan: Plan, timeout: float) -> int | None:
    """The command's exit status, or None if it halted. Raises TimeoutError."""
    plan.folder.mkdir(parents=True)
    plan.open.touch()
    command = [word.replace("{dir}", str(own)) for word in command]
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",  # or a kill would lose the last output
        "SAMELOSS_DIR": str(own),
        journal.VARIABLE: str(plan),
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    keeper = processes.fork(partial(_keep, command, environment, plan), signal.SIGTERM)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        halted = _watch(keeper, plan.folder, time.monotonic() + timeout)
    finally:
        os.kill(keeper, signal.SIGTERM)
        os.waitpid(keeper, 0)
    return None if halted else int((plan.folder / STATUS).read_text())


def _watch(keeper: int, folder: Path, deadline: float) -> bool:
    moving = time.monotonic()
    while not os.waitid(os.P_PID, keeper, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        found, now = journal.sources(folder), time.monotonic()
        if not found or not all(source.halted for source in found):
            moving = now
        elif len(found) >= found[0].world or now > moving + GRACE_SECONDS:
            return True
        if now > deadline:
            raise TimeoutError
        time.sleep(POLL_SECONDS)
    return False


def _keep(command: list[str], environment: Mapping[str, str], plan: Plan) -> None:
    os.setsid()  # Ctrl-C goes to the runner alone
    processes.adopt_orphans()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    processes.redirect_output(plan.folder / LOG)
    with tempfile.TemporaryDirectory(prefix="sameloss-") as library:
        # Whichever Python the command uses can import this package, and gains no other.
        Path(library, "sameloss").symlink_to(Path(sameloss.__file__).absolute().parent)
        path = os.pathsep.join(filter(None, [library, environment.get("PYTHONPATH")]))
        try:
            child = processes.fork(partial(_become, command, {**environment, "PYTHONPATH": path}))
            while signal.sigwait(_SIGNALS) == signal.SIGCHLD:
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    (plan.folder / STATUS).write_text(str(os.waitstatus_to_exitcode(status)))
                    break
        finally:
            processes.end_descendants()
            plan.open.unlink(missing_ok=True)


def _become(command: list[str], environment: Mapping[str, str]) -> None:
    os.setpgid(0, 0)  # a launcher that signals its own group must not reach the keeper
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        os._exit(126)
