"""The supervisor's thread that lets each of the command's calls through, or ends the run."""

import json
import os
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

import psutil

from sameloss.common.drafts import write_whole
from sameloss.common.errors import UsageError
from sameloss.suite.check.runner.guard import caches, seccomp
from sameloss.suite.check.runner.guard.operations import operation_of
from sameloss.suite.check.runner.guard.policy import Rules
from sameloss.suite.launch import processes

HARM = (
    "was stopped before it could {action} {file}, which was there before and is not in {{dir}}. "
    "The file is unchanged.\nMake the trainer save to {{dir}} ($SAMELOSS_DIR). If its folder is "
    "fixed in its configuration, set that to a new or empty one, and pass it as --dir"
)
UNGUARDED = (
    "was stopped, since sameloss cannot guard your files here: {reason}.\nIf the trainer saves "
    "only to {{dir}}, pass --no-guard"
)


class Guard:
    """Guards the user's files in one run. `journal` lists what earlier runs made outside `free`."""

    def __init__(self, free: Sequence[Path], journal: Path) -> None:
        self._rules, self._journal = Rules(free, made_files(journal)), journal
        self._refusal, self._noted = "", frozenset(self._rules.made)

    def fork(self, start: Callable[[], None], end_run: Callable[[], None]) -> int:
        """Call `start` in a guarded child. `end_run` is called while a harmful call waits."""
        ours, theirs = socket.socketpair()

        def enter() -> None:
            try:
                seccomp.require_support()
                socket.send_fds(theirs, [b"listener"], [listener := seccomp.install()])
            except (UsageError, OSError) as error:
                theirs.send(str(getattr(error, "strerror", error)).encode())
            else:
                os.close(listener)
                start()

        with ours:
            with theirs:
                child = processes.fork(enter)
            reason, listeners, _, _ = socket.recv_fds(ours, 1024, 1)
        if listeners:
            threading.Thread(target=self._serve, args=(listeners[0], end_run), daemon=True).start()
        else:
            self._refusal = UNGUARDED.format(reason=reason.decode())
        return child

    def note(self) -> None:
        """List what the command has made so far."""
        if (made := frozenset(self._rules.made)) != self._noted:
            _write(self._journal, filter(os.path.lexists, made))
            self._noted = made

    def close(self) -> str:
        """Once the command has ended, list what it has made. Return why it was ended, if it was."""
        if made := tuple(self._rules.made):
            _write(self._journal, filter(os.path.lexists, made))
        return self._refusal

    def _serve(self, listener: int, end_run: Callable[[], None]) -> None:
        for call in seccomp.calls(listener):
            try:
                operation = operation_of(call)
                harm = operation and self._rules.harm(operation, partial(_is_cached, call.thread))
                self._refusal = HARM.format(**harm._asdict()) if harm else ""
            except Exception as error:  # a call that was not judged must neither pass nor hang
                if seccomp.is_pending(listener, call):
                    reason = f"it cannot follow a call of process {call.thread} ({error})"
                    self._refusal = UNGUARDED.format(reason=reason)
            if self._refusal:
                return end_run()
            seccomp.release(listener, call)
        return None


def made_files(journal: Path) -> list[Path]:
    """List the files that the command has made outside the check's folders."""
    return list(map(Path, json.loads(journal.read_text()))) if journal.exists() else []


def note_made(journal: Path, paths: Collection[Path]) -> None:
    """Count these files as the command's own."""
    if paths:
        _write(journal, {*made_files(journal), *paths})


def _write(journal: Path, paths: Iterable[Path]) -> None:
    write_whole({journal: json.dumps(sorted(map(str, paths))).encode()})


def _is_cached(thread: int, path: Path) -> bool:
    process = psutil.Process(thread)
    return caches.is_cached(path, process.environ(), Path(process.cwd()))
