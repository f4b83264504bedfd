"""The warm process: it imports one package once, and forks a supervisor for each phase.

It reads folders from standard input and writes each back when its phase is over, with the exit
status of its supervisor. When the input closes, as it does however the runner dies, it ends all its
descendants and removes the scratch folder.
"""

import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from sameloss.suite.launch import huge_pages, processes, shortage
from sameloss.suite.launch.availability import Findings, not_installed


def warm_up(framework: str, package: str) -> Findings:
    if absent := not_installed(framework, package):
        return absent
    gc.disable()  # an import makes many objects, and little garbage
    # These need NumPy. The supervisor is imported here, once, and not in each of its forks.
    from sameloss.suite.launch import supervisor  # noqa: F401
    from sameloss.suite.launch.discovery import discover

    found = discover(framework, package)
    # Otherwise a garbage collection would copy every page of the framework into each rank.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    return found


def serve(requests: int, replies: int) -> None:
    def supervise(folder: str, alive: int) -> None:
        from sameloss.suite.launch.supervisor import Supervisor

        for descriptor in (requests, replies, alive, *running):
            os.close(descriptor)
        Supervisor(Path(folder)).run()

    # A pipe that a supervisor and its forked ranks hold open turns readable once all are gone.
    running: dict[int, tuple[int, str]] = {}

    def start(folder: str) -> None:
        huge_pages.count_a_phase()
        alive, held = os.pipe()
        try:
            pid = processes.fork(partial(supervise, folder, alive), signal.SIGTERM)
        except OSError:
            os.close(alive)
            raise
        finally:
            os.close(held)
        running[alive] = pid, folder

    unread = b""
    while True:
        for ready in select.select([requests, *running], [], [])[0]:
            if ready != requests:
                pid, folder = running.pop(ready)
                os.close(ready)
                _send(replies, [folder, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])])
            elif chunk := os.read(requests, 1 << 16):
                *lines, unread = (unread + chunk).split(b"\n")
                for folder in map(json.loads, lines):
                    try:
                        start(folder)
                    except OSError as error:  # keep serving: the shortage may be over soon
                        _send(replies, [folder, shortage.exit_status(error)])
            else:
                for pid, _ in running.values():
                    os.kill(pid, signal.SIGTERM)
                for pid, _ in running.values():
                    os.waitpid(pid, 0)
                return


def _send(replies: int, message: object) -> None:
    os.write(replies, json.dumps(message).encode() + b"\n")


def main() -> None:
    framework, package, scratch = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    processes.adopt_orphans()
    me = os.getpid()

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the clean-up
        sys.exit(1)

    def await_runner() -> None:
        """Even an import that hangs must not outlive the runner."""
        os.close(replies)
        hang_up = select.poll()
        hang_up.register(requests, 0)
        hang_up.poll()
        if os.getppid() == me:
            os.kill(me, signal.SIGKILL)
        shutil.rmtree(scratch, ignore_errors=True)

    try:
        guard = processes.fork(await_runner, orphaned=signal.SIGCONT)
        found = warm_up(framework, package)
        processes.end([guard])
        signal.signal(signal.SIGTERM, leave)  # after the import: Paddle installs its own handler
        with suppress(BrokenPipeError):
            _send(replies, asdict(found))
            serve(requests, replies)
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    except BaseException:
        processes.end_descendants()  # first, since the log may be on a full disk
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
