"""Wording that the messages of all tools share."""

from collections.abc import Sequence


def abridged(items: Sequence[object], most: int = 1, joint: str = " and") -> str:
    """List the first items and count the others, as in `a, b and 3 more`."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown}{joint} {len(items) - most:,} more" if len(items) > most else shown
