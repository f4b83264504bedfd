"""Detects that the machine ran out of a resource, and says which one.

A shortage is identified by its errno. Frameworks pass on only the error's text, so that is what is
matched. A forked process may be unable to write anything, so it uses its exit status.
"""

import errno
import os
import re
import resource
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sameloss.common.errors import UsageError

SHARED_MEMORY = Path("/dev/shm")
HEADING = "The machine ran short"  # in the message of every phase that did
FULL_BYTES = 64 << 10  # a file system refuses writes a little before its last block
USUAL_LIMIT = 1024  # few machines allow less, of open files or of processes
_FIRST_STATUS = 200  # above those that a shell gives for signals
_SIGNS = {
    errno.ENOSPC: "No space left on device",
    errno.EDQUOT: "Disk quota exceeded",
    errno.EFBIG: "File too large",
    errno.ENFILE: "Too many open files in system",
    errno.EMFILE: "Too many open files",
    errno.ENOMEM: "Cannot allocate memory",
    errno.EAGAIN: "Resource temporarily unavailable|can't start new thread|start watchdog thread",
}


class Shortage(UsageError):
    """The machine ran out of processes, open files, space or memory."""


def found_in(text: object) -> int | None:
    """Return the errno of the shortage that an error or a log mentions, if any."""
    return next((number for number, sign in _SIGNS.items() if re.search(sign, str(text))), None)


def exit_status(error: BaseException) -> int:
    number = found_in(error)
    return _FIRST_STATUS + list(_SIGNS).index(number) if number else 1


def raise_for(status: int) -> None:
    """Raise here what ended a process that `processes.fork` started, if that was a shortage."""
    if number := dict(enumerate(_SIGNS, _FIRST_STATUS)).get(status):
        raise OSError(number, os.strerror(number))


@contextmanager
def named(*folders: Path) -> Iterator[None]:
    """Turn a bare error into a `Shortage`. The block writes to `folders`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if number := found_in(error):
            raise Shortage(describe(number, *folders)) from None
        raise


def explain(text: str, folder: Path) -> str | None:
    """Say what the work in `folder` ran out of, if anything. A full disk may truncate `text`."""
    number = errno.ENOSPC if is_full(folder) else found_in(text)
    return describe(number, folder, SHARED_MEMORY) if number else None


def suspicions() -> list[str]:
    """Point out low limits, since Paddle's store aborts with no message when it reaches one."""
    limits = {"-n": resource.RLIMIT_NOFILE, "-u": resource.RLIMIT_NPROC}
    return [
        f"`ulimit {flag}` is only {soft}, which may be the cause."
        for flag, which in limits.items()
        if 0 <= (soft := resource.getrlimit(which)[0]) < USUAL_LIMIT
    ]


def is_full(folder: Path) -> bool:
    return _room(folder) < FULL_BYTES


def describe(number: int, *folders: Path) -> str:
    """Describe the shortage with this errno. If space ran out, name the fullest of `folders`."""
    if number == errno.EAGAIN:
        return (
            f"cannot start another process or thread: `ulimit -u` is "
            f"{_limit(resource.RLIMIT_NPROC)}, and a container may have a pids limit of its own"
        )
    if number == errno.EMFILE:
        return f"too many open files: `ulimit -n` is {_limit(resource.RLIMIT_NOFILE)}"
    if number == errno.ENFILE:
        return "too many open files on this machine: see /proc/sys/fs/file-max"
    if number == errno.ENOMEM:
        return f"out of memory: `ulimit -v` is {_limit(resource.RLIMIT_AS, 1024)}"
    where = _where(min(folders, key=_room) if number == errno.ENOSPC else folders[0])
    if number == errno.EFBIG:
        return (
            f"a file in {where} is too large: `ulimit -f` is {_limit(resource.RLIMIT_FSIZE, 1024)}"
        )
    quota = ": the disk quota is used up" if number == errno.EDQUOT else ""
    return f"no space is left in {where}{quota}"


def _where(folder: Path) -> str:
    """Name a folder. A scratch folder will be gone when the user looks, so name TMPDIR then."""
    with suppress(OSError):
        temporary = Path(tempfile.gettempdir()).resolve()
        inside = folder.resolve().is_relative_to(temporary)
        if inside and re.match(r"\.$|sameloss-", str(folder.resolve().relative_to(temporary))):
            return f"{temporary} (TMPDIR)"
    return str(folder)


def _room(folder: Path) -> float:
    for existing in (folder, *folder.parents):
        with suppress(OSError):
            disk = os.statvfs(existing)
            if disk.f_files and not disk.f_ffree:
                return 0
            blocks = disk.f_bavail if os.geteuid() else disk.f_bfree  # root has a reserve
            return blocks * disk.f_frsize if disk.f_blocks else float("inf")
    return float("inf")


def _limit(which: int, unit: int = 1) -> str:
    soft = resource.getrlimit(which)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft // unit)
