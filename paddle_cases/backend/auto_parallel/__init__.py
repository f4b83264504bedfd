"""What Paddle's auto-parallel API can run. This module imports no framework."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Phase

WORKAROUNDS: tuple[str, ...] = ()


def obstacle(phase: Phase, device: str) -> str | None:
    return "the Paddle backend has no auto-parallel trainer"


def needs(phase: Phase) -> list[str]:
    return []


def classes_asked_for(layout: Layout) -> dict[str, str]:
    return {}
