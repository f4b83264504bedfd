"""What a rank does about its framework's bugs, and what it cannot prove. Its result lists both."""

from collections.abc import Callable

from sameloss.common.recording.journal import Journal

_declare: Callable[[str, str], None] | None = None
_enabled = True


def start(journal: Journal, enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    declare_to(journal.declare)


def declare_to(declare: Callable[[str, str], None]) -> None:
    """Choose who is told the kind and the text of each declaration."""
    global _declare
    _declare = declare


def use(known_case: str) -> bool:
    """Whether to work around the bug that this scenario of `test_known` shows.

    Ask only where the workaround makes a difference, since asking puts it in the result.
    """
    if _declare:
        _declare("workarounds" if _enabled else "left_off", known_case)
    return _enabled


def unproven(what: str) -> None:
    """Declare that a stand-in did this for the framework, so that a pass says nothing of it."""
    if _declare:
        _declare("unproven", what)
