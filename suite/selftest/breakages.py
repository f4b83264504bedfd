"""Ways to break a framework's function without an error. `apis` says which gets which."""

import copy
from contextlib import nullcontext
from typing import Any

from sameloss.common.spec.phase import Phase
from sameloss.suite.selftest.planting import instead, skip


def does_nothing(phase: Phase, target: str) -> None:
    skip(target)


def returns_an_empty_dictionary(phase: Phase, target: str) -> None:
    instead(target, lambda *_, **__: {})


def returns_its_input(phase: Phase, target: str) -> None:
    is_method = "." in target.partition(":")[2]
    instead(target, lambda _, *arguments, **__: arguments[is_method])


def returns_zeros(phase: Phase, target: str) -> None:
    def zeros(value: Any) -> Any:
        if isinstance(value, list):
            return [zeros(each) for each in value]
        # Only a pipeline's last stage returns data. The others give None or freed tensors.
        has_data = value is not None and getattr(value, "_is_initialized", lambda: True)()
        return value * 0 if has_data else value

    instead(target, lambda original, *args, **options: zeros(original(*args, **options)))


def does_not_recompute(phase: Phase, target: str) -> None:
    instead(target, lambda _, function, *arguments, **__: function(*arguments))


def only_runs_its_block(phase: Phase, target: str) -> None:
    instead(target, lambda *_, **__: nullcontext())


def takes_no_copy(phase: Phase, target: str) -> None:
    """Make an asynchronous save hand the live tensors to its writer, in place of a copy."""

    def save(original: Any, state: dict[str, Any], **options: Any) -> Any:
        return original(state, async_stager=_NoStaging(), **options)

    instead(target, save)


class _NoStaging:
    should_synchronize_after_execute = False

    def stage(self, state: dict[str, Any]) -> dict[str, Any]:
        return copy.copy(state)
