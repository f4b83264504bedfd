"""Changing a function from outside, as a bug in a library would."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def instead(target: str, replacement: Callable[..., Any]) -> None:
    """Turn each call of `module:name` into `replacement(original, *arguments)`."""
    original = pkgutil.resolve_name(target)
    owner, _, name = target.rpartition("." if "." in target.partition(":")[2] else ":")

    def broken(*arguments: Any, **options: Any) -> Any:
        return replacement(original, *arguments, **options)

    setattr(pkgutil.resolve_name(owner), name, broken)
    # Our own modules may have imported it by name already.
    ours = [each for key, each in sys.modules.items() if key.startswith("sameloss.")]  # noqa: TID251
    for module in ours:
        if owner.startswith(("torch", "paddle")) and vars(module).get(name) is original:
            setattr(module, name, broken)


def skip(target: str) -> None:
    instead(target, lambda *_, **__: None)


def after(target: str, consequence: Callable[..., object]) -> None:
    """Follow each call of `module:name` with `consequence(*arguments)`."""

    def followed(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        consequence(*arguments)
        return result

    instead(target, followed)


def at_first_batch_after_a_load(consequence: Callable[[], object]) -> None:
    due = False

    def loaded(*_: object) -> None:
        nonlocal due
        due = True

    def batch_taken(_: object) -> None:
        nonlocal due
        if due:
            due = False
            consequence()

    after("sameloss.common.data:Sampler.seek", loaded)
    after("sameloss.common.data:Sampler.next_batch", batch_taken)
