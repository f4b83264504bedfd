"""Holds each system call that could harm a file until the supervisor has seen it.

A seccomp filter passes to every thread and child, so it does not matter which program or library
writes. See `man 2 seccomp_unotify`.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sameloss.common.errors import require


class _Machine(NamedTuple):
    architecture: int  # as the filter sees it
    seccomp: int
    calls: dict[int, str]


# fmt: off
_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, {
        2: "open", 76: "truncate", 82: "rename", 85: "creat", 86: "link", 87: "unlink",
        88: "symlink", 257: "openat", 263: "unlinkat", 264: "renameat", 265: "linkat",
        266: "symlinkat", 316: "renameat2", 437: "openat2",
    }),
    "aarch64": _Machine(0xC00000B7, 277, {
        35: "unlinkat", 36: "symlinkat", 37: "linkat", 38: "renameat", 45: "truncate",
        56: "openat", 276: "renameat2", 437: "openat2",
    }),
}
# fmt: on
OLDEST_KERNEL = (5, 5)
WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}  # the filter lets those through that only read

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
# Without the second flag, some kernels slow the whole process down to harden it.
_NEW_LISTENER, _SPECULATION_ALLOWED, _WAIT_KILLABLE = 8, 4, 32
_RECEIVE, _SEND, _IS_PENDING, _CONTINUE = 0xC0502100, 0xC0182101, 0x80082102, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_libc = ctypes.CDLL(None, use_errno=True)


class Call(NamedTuple):
    """A system call whose thread waits."""

    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


def require_support() -> None:
    """Raise UsageError, with the reason, if this machine cannot hold a call."""
    require(platform.machine() in _MACHINES, f"it does not know {platform.machine()} processors")
    require(_kernel() >= OLDEST_KERNEL, f"it needs Linux 5.5, and this is {platform.release()}")


def install() -> int:
    """Filter this process and all that it starts. Return the descriptor that gets the calls."""
    machine = _MACHINES[platform.machine()]
    instructions = _filter(machine)
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # With the last flag, a signal no longer interrupts a call that the supervisor is looking at.
    flags = _NEW_LISTENER | _SPECULATION_ALLOWED | (_WAIT_KILLABLE if _kernel() >= (5, 19) else 0)
    _libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    listener: int = _libc.syscall(machine.seccomp, _SET_FILTER, flags, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def calls(listener: int) -> Iterator[Call]:
    """Yield each call, until no filtered process is left."""
    names, poller = _MACHINES[platform.machine()].calls, select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):  # a signal has ended the call
            continue
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        yield Call(identity, thread, names[number], tuple(arguments))


def release(listener: int, call: Call) -> None:
    """Let the call take place."""
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, bytearray(_RESPONSE.pack(call.id, 0, 0, _CONTINUE)))


def is_pending(listener: int, call: Call) -> bool:
    """Whether its thread still waits, and has not been killed or interrupted."""
    try:
        fcntl.ioctl(listener, _IS_PENDING, bytearray(struct.pack("Q", call.id)))
    except OSError as error:
        return error.errno != errno.ENOENT
    return True


def _filter(machine: _Machine) -> list[bytes]:
    def instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)

    allow, notify = instruction(_RETURN, _ALLOW), instruction(_RETURN, _NOTIFY)
    program = [
        instruction(_LOAD, _ARCHITECTURE),
        instruction(_IF_EQUAL, machine.architecture, skip_if_true=1),
        allow,
        instruction(_LOAD, _NUMBER),
    ]
    for number, name in machine.calls.items():
        body = [notify]
        if name in _FLAGS_ARGUMENT:
            flags = instruction(_LOAD, _ARGUMENTS + 8 * _FLAGS_ARGUMENT[name])
            body = [flags, instruction(_IF_ANY_BIT, WRITING, skip_if_false=1), notify, allow]
        program += [instruction(_IF_EQUAL, number, skip_if_false=len(body)), *body]
    return [*program, allow]


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
