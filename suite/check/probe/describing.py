"""Describes a user's layer: where it was built, and its settings."""

import functools
import inspect
import os
import sys
from numbers import Real
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

from sameloss.suite.check.probe.trace import Layer
from sameloss.suite.live.protocol import Models, Settings

SITE = "_sameloss_site"  # an attribute, so that a copy of the layer has it too
UNSET = (SITE.lstrip("_"), "full_name")  # they tell layers apart, and are no settings


def note_sites(base: Any, framework: str) -> None:
    """Make each new layer remember the line outside the framework that built it."""
    original = base.__init__

    @functools.wraps(original)
    def build(layer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame and (_package(frame) == framework or _first_argument(frame) is layer):
            frame = frame.f_back
        if frame:
            vars(layer)[SITE] = _place(frame.f_code.co_filename, frame.f_lineno)

    base.__init__ = build


def described(layer: Any, models: Models) -> Layer:
    code = getattr(inspect.unwrap(inspect.getattr_static(layer, "forward")), "__code__", None)
    forward = _place(code.co_filename, code.co_firstlineno) if code else "no source"
    settings = plain({n: v for n, v in models.settings(layer).items() if n not in UNSET})
    return Layer(type(layer).__name__, vars(layer).get(SITE, forward), forward, settings)


def plain(settings: Settings) -> Settings:
    """Keep what can be printed and compared. A size of (3, 3) is the same as one of 3."""
    found: Settings = {}
    for name, value in settings.items():
        if isinstance(value, list | tuple) and all(type(each) is int for each in value):
            found[name] = value[0] if len(set(value)) == 1 else list(value)
        elif isinstance(value, FunctionType | BuiltinFunctionType):
            found[name] = value.__name__
        elif isinstance(value, bool | str | None):
            found[name] = value
        elif isinstance(value, Real):
            found[name] = float(value)
    return found


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    is_constructor = code.co_name == "__init__" and code.co_argcount
    return frame.f_locals.get(code.co_varnames[0]) if is_constructor else None


def _place(file: str, line: int) -> str:
    short = file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{short}:{line}"
