"""What a rank does about its framework's bugs, and what it cannot prove. Its result lists both."""

from sameloss.common.recording.journal import Journal

_journal: Journal | None = None
_enabled = True


def start(journal: Journal, enabled: bool) -> None:
    global _journal, _enabled
    _journal, _enabled = journal, enabled


def use(known_case: str) -> bool:
    """Whether to work around the bug that this scenario of `test_known` shows.

    Ask only where the workaround makes a difference, since asking puts it in the result.
    """
    if _journal:
        _journal.declare("workarounds" if _enabled else "left_off", known_case)
    return _enabled


def unproven(what: str) -> None:
    """Declare that a stand-in did this for the framework, so that a pass says nothing of it."""
    if _journal:
        _journal.declare("unproven", what)
