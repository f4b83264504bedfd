"""Lets ranks take turns at a folder. Any of them may come, so no collective can serve."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint import manifest


@dataclass
class Turn:
    number: int | None = None  # None if the process group's store does not answer
    note: Any = None  # from the turn before. What stands here at the end goes to the next


@contextmanager
def turn_at(target: Path, store: Any) -> Iterator[Turn]:
    """The store orders the ranks of all hosts. It may end with rank 0, and then a lock has to."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store may outlive a restart
    key, turn, ticket = f"sameloss/{manifest.digest([restart, str(target)])}", Turn(), None
    with suppress(Exception):  # each kind of store has its own errors
        ticket = store.add(f"{key}/turns", 1)
        turn = Turn(ticket, json.loads(store.get(f"{key}/{ticket - 1}")) if ticket > 1 else None)
    try:
        with _locked(target.with_name(f".{target.name}.turn")):
            yield turn
    finally:
        if ticket:
            with suppress(Exception):
                store.set(f"{key}/{ticket}", json.dumps(turn.note))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The holder removes the empty folder, so one who has waited may have to begin again."""
    while (descriptor := _lock(folder)) is None:
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
        os.close(descriptor)


def _lock(folder: Path) -> int | None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        folder.mkdir()
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    with suppress(OSError):  # some network file systems cannot lock a folder
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            return descriptor
    os.close(descriptor)
    return None
