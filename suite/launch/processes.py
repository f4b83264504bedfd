"""Making sure that no process outlives the one that started it. Linux only."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from sameloss.suite.launch import shortage

_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, in whichever session it is."""
    _prctl(_SET_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int, by: signal.Signals) -> None:
    _prctl(_SET_DEATH_SIGNAL, int(by), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), by)


def fork(work: Callable[[], object], orphaned: signal.Signals = signal.SIGKILL) -> int:
    """Do `work` in a child process, which gets the signal `orphaned` if this process dies.

    If the child runs out of something, its exit status says so to `shortage.raise_for`.
    """
    parent = os.getpid()
    if child := os.fork():
        return child
    status = 1
    try:
        die_with_parent(parent, orphaned)
        work()
        status = 0
    except SystemExit:
        pass
    except BaseException as error:
        if (status := shortage.exit_status(error)) == 1:
            traceback.print_exc()
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def children() -> list[int]:
    return _families().get(os.getpid(), [])


def descendants(of: int | None = None) -> list[int]:
    families, found = _families(), [of or os.getpid()]
    for pid in found:
        found += families.pop(pid, [])
    return found[1:]


def _families() -> dict[int, list[int]]:
    """The children of every process that has some."""
    found: dict[int, list[int]] = {}
    for entry in os.listdir("/proc"):
        with suppress(OSError, ValueError, IndexError):
            stat = Path(f"/proc/{int(entry)}/stat").read_bytes()
            found.setdefault(int(stat.rpartition(b")")[2].split()[1]), []).append(int(entry))
    return found


def freeze_descendants() -> set[int]:
    """Stop them all, so that none starts another process or makes another file."""
    frozen: set[int] = set()
    while running := [pid for pid in descendants() if pid not in frozen]:
        for pid in running:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
        frozen.update(running)
    return frozen


def end_descendants() -> None:
    """Kill and reap, one generation at a time. The caller must have called `adopt_orphans`."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            end(children())


def end(living: Collection[int]) -> None:
    """Kill and reap these children."""
    for pid in living:
        os.kill(pid, signal.SIGKILL)
    for pid in living:
        os.waitpid(pid, 0)


def redirect_output(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def tail(log: Path, lines: int = 15) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 400 * lines))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-lines:])
    return ""
