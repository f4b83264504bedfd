"""Puts the hooks into each Python that the command starts, once it has imported a framework.

`check` puts this file first on PYTHONPATH. Any Python may run it, even a launcher's or an old one,
so it imports nothing of sameloss before a framework is there.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class Finder:
    """Adds a last step to a framework's import, and leaves the finding to the other finders."""

    def __init__(self) -> None:
        self._awaited = {"torch", "paddle"}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec and spec.loader and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                import random  # only now, since a launcher may never need it

                generator = random.getstate()
                execute(module)
                if module.__name__ == name:
                    _hook(generator)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _hook(generator: tuple[object, ...]) -> None:
    try:
        from sameloss.suite.check.probe.draws import skip_import
        from sameloss.suite.check.probe.watcher import install
    except (ImportError, SystemExit) as error:  # it has no NumPy, or is too old
        print(f"sameloss cannot watch {sys.executable}: {error}", file=sys.stderr)
    else:
        skip_import(generator)
        install()


def _run_the_users_own() -> None:
    """Python imports only the first module of this name, so this one imports the next."""
    here, modules = os.path.dirname(__file__), sys.modules  # noqa: TID251
    whole, ours = sys.path[:], modules.pop(__name__)
    sys.path[:] = [each for each in whole if each != here]
    spec = importlib.util.find_spec(__name__)
    sys.path[:] = whole
    modules[__name__] = ours
    if spec and spec.loader:
        modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, finder := Finder())
    try:
        _run_the_users_own()
    finally:  # it may have put a finder of its own first
        sys.meta_path.sort(key=lambda each: each is not finder)
