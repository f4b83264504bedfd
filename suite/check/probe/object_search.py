"""Finds a trainer's models, optimizers, schedulers, scalers and generators, by their variables.

The search starts from the frames that are running, and follows attributes and items. It reads only
dictionaries, so it runs none of the trainer's code.
"""

import functools
import logging
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from sameloss.suite.live.reader import Reader

MAX_DEPTH, MAX_ITEMS, MAX_OBJECTS = 8, 1000, 200_000
_PLAIN = (str, bytes, int, float, type(None), type, np.ndarray, np.generic, logging.Logger)
_STANDARD = os.path.dirname(random.__file__) + os.sep

Path = tuple[Any, ...]  # a frame's code, one of its variables, and then attributes and keys


class Found(NamedTuple):
    role: str  # "model", "optimizer", "scheduler", "scaler", "generator" or "wrapper"
    name: str
    value: Any


class _Node(NamedTuple):
    path: Path
    name: str
    value: Any
    layers: Container[int] = ()  # the ids of those of the model through which the path leads


class Search:
    """Finds a trainer's objects. A whole search is slow, so most follow the last one's paths."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._paths: dict[Path, dict[Any, None]] = {}
        self._role: Callable[[type], str | None] = functools.cache(self._role_of)

    def run(self, whole: bool) -> list[Found]:
        queue = deque(node for node in _variables() if whole or node.path in self._paths)
        found, seen = [], dict[int, Any]()
        while queue and len(seen) < MAX_OBJECTS:
            path, name, value, layers = node = queue.popleft()
            role = self._role(type(value))
            if id(value) in seen or role == "plain":
                continue
            seen[id(value)] = value  # held, so that its id stays its own
            # A model stands for its layers, so later searches need not follow the path to each.
            if role and not (role == "model" and id(value) in layers):
                found.append(Found(role, name, value))
                self._remember(path)
                node = node._replace(layers=self._layers(value)) if role == "model" else node
            if role in (None, "model", "optimizer", "wrapper") and len(path) < MAX_DEPTH + 2:
                queue += _children(node, None if whole else self._paths.get(path, {}))
        return found

    def _layers(self, model: Any) -> set[int]:
        named = (reader.models.layers(model) or {} for reader in self._readers)
        return {id(layer) for each in named for layer in each.values()}

    def _remember(self, path: Path) -> None:
        self._paths.setdefault(path, {})
        for length in range(2, len(path)):
            self._paths.setdefault(path[:length], {})[path[length]] = None

    def _role_of(self, kind: type) -> str | None:
        if issubclass(kind, (*_PLAIN, random.SystemRandom)):
            return "plain"
        if issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
            return "generator"
        return next(filter(None, (reader.models.role(kind) for reader in self._readers)), None)


def _variables() -> Iterator[_Node]:
    """The outermost frames come first, since their names are the user's."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not str(frame.f_globals.get("__name__")).startswith("sameloss."):
            frames.append(frame)
    for frame in reversed(frames):
        own = frame.f_globals if _is_the_users(frame.f_globals) else {}
        for key, value in {**own, **frame.f_locals}.items():
            if isinstance(key, str) and not key.startswith("__"):
                name = type(value).__name__ if key == "self" else key
                yield _Node((frame.f_code, key), name, value)


def _children(node: _Node, only: Mapping[Any, None] | None) -> Iterator[_Node]:
    path, name, value, layers = node
    items, attributes = _items(value), _attributes(value)
    for members, is_item in ((items, True), (attributes, False)):
        for key in list(members) if only is None else [key for key in only if key in members]:
            if isinstance(key, str | int) and not str(key).startswith("__"):
                label = f"{name}[{key!r}]" if is_item else f"{name}.{key}"
                if name.endswith("._modules"):
                    label = f"{name.removesuffix('_modules')}{key}"
                yield _Node((*path, key), label, members[key], layers)


def _items(value: Any) -> Mapping[Any, Any]:
    kind = type(value)
    with suppress(RuntimeError):  # another thread is changing it
        if issubclass(kind, dict):
            return dict(islice(dict.items(value), MAX_ITEMS))
        for base in (list, tuple):
            if issubclass(kind, base):
                return dict(enumerate(islice(base.__iter__(value), MAX_ITEMS)))
    return {}


def _attributes(value: Any) -> Mapping[Any, Any]:
    kind = type(value)
    if kind is MethodType:
        return {"self": value.__self__}
    if kind is GeneratorType:
        frame = value.gi_frame
        return dict(frame.f_locals) if frame and _is_the_users(frame.f_globals) else {}
    if kind is FunctionType:
        return _used_by(value) if _is_the_users(value.__globals__) else {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    if issubclass(kind, ModuleType) and not _is_the_users(attributes):
        return {}
    return attributes if type(attributes) is dict else {}


def _used_by(function: FunctionType) -> dict[str, Any]:
    code, known = function.__code__, function.__globals__
    used = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            used[name] = cell.cell_contents
    return used


def _is_the_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the program, and not those of an installed library."""
    file = namespace.get("__file__")
    if namespace.get("__name__") == "__main__":
        return True
    if not isinstance(file, str) or str(namespace.get("__name__")).startswith("sameloss"):
        return False
    return not file.startswith(_STANDARD) and "-packages" + os.sep not in file
