"""Real kills, a full disk, a slow writer and damaged files, for the crash scenarios.

Audit hooks find the moment to strike, so the code that saves has no test hooks of its own.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint import manifest
from sameloss.common.checkpoint.store import LATEST, Store
from sameloss.suite.backend.context import RankContext

Moment = Callable[[str, tuple[Any, ...]], bool]


def _writes(event: str, arguments: tuple[Any, ...]) -> bool:
    return event == "open" and ".partial/" in str(arguments[0]) and bool(arguments[2] & os.O_WRONLY)


# Each moment is just before the thing that it names.
MOMENTS: dict[str, Moment] = {
    "shards": _writes,
    "manifest": lambda event, args: _writes(event, args) and str(args[0]).endswith(manifest.NAME),
    "rename": lambda event, args: event == "os.rename" and str(args[0]).endswith(".partial"),
    "latest": lambda event, args: event == "os.rename" and str(args[1]).endswith(LATEST),
    "prune": lambda event, args: event == "shutil.rmtree" and str(args[0]).endswith(".partial"),
}
HOLD_SECONDS = 30  # in case the save itself waits for its writer


def kill(at: str, context: RankContext) -> None:
    """Kill one rank at the moment `at`. Every rank writes shards, so the last rank dies at "shards"
    and "now". Only rank 0 does the rest of a save, so it dies at the other moments."""
    if context.rank != (context.layout.world - 1 if at in ("now", "shards") else 0):
        return

    def strike(event: str, arguments: tuple[Any, ...]) -> None:
        if at == "now" or MOMENTS[at](event, arguments):
            os.kill(os.getpid(), signal.SIGKILL)

    if at == "now":
        strike("", ())
    sys.addaudithook(strike)


def fill_disk(context: RankContext) -> None:
    """Send the last rank's next checkpoint files to /dev/full, where writes fail with ENOSPC."""

    def redirect(event: str, arguments: tuple[Any, ...]) -> None:
        if _writes(event, arguments) and not os.path.lexists(arguments[0]):
            os.symlink("/dev/full", arguments[0])

    if context.rank == context.layout.world - 1:
        sys.addaudithook(redirect)


def hold_background_writes() -> Callable[[], None]:
    """Keep other threads from opening checkpoint files until the returned function is called.

    A tiny model's writer would often be done before the next update, and so hide a save that took
    no copy. Paddle's writer is a new interpreter, which starts long after that update.
    """
    released = threading.Event()

    def hold(event: str, arguments: tuple[Any, ...]) -> None:
        if _writes(event, arguments) and threading.current_thread() is not threading.main_thread():
            released.wait(HOLD_SECONDS)

    sys.addaudithook(hold)
    return released.set


def damage(how: str, store: Store, tag: str | None) -> None:
    folder = store.root / tag if tag else store.latest()
    shard = max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: (p.stat().st_size, p))
    content = bytearray(shard.read_bytes())
    if how == "dangling_latest":
        _replace(store.root / LATEST, b"step-404\n")
    elif how == "no_manifest":
        (folder / manifest.NAME).unlink()
    elif how == "missing":
        shard.unlink()
    elif how == "truncated":
        _replace(shard, content[: len(content) // 2])
    else:
        content[len(content) // 2] ^= 1
        _replace(shard, content)


def _replace(path: Path, content: bytes | bytearray) -> None:
    path.unlink()  # the file is a hard link that other phases share
    path.write_bytes(content)
