"""Ctrl-C, SIGTERM and SIGHUP interrupt the work, but never the writing or the clean-up."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_held = _waiting = _came = False


def listen() -> None:
    """Make each of `ENDINGS` raise KeyboardInterrupt, unless it is ignored or has a handler."""
    global _waiting, _came
    _waiting = _came = False
    for ending in ENDINGS:
        if signal.getsignal(ending) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(ending, _interrupt)


def came() -> bool:
    return _came


def ignore() -> None:
    """Ignore the signals while the process ends, since Python drops its handlers before exit."""
    for ending in ENDINGS:
        signal.signal(ending, signal.SIG_IGN)


@contextmanager
def held() -> Iterator[None]:
    """Delay any signal that arrives in this block until the next `allowed` block."""
    global _held
    before, _held = _held, True
    try:
        yield
    finally:
        _held = before


@contextmanager
def allowed() -> Iterator[None]:
    global _held, _waiting
    before = _held
    try:
        _held = False
        if _waiting:
            _waiting = False
            raise KeyboardInterrupt
        yield
    finally:
        _held = before


def _interrupt(*_: object) -> None:
    global _waiting, _came
    _came = True
    error = sys.exc_info()[1]
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error:
        return  # what runs now is the clean-up after an earlier signal
    if not _held:
        raise KeyboardInterrupt
    _waiting = True
