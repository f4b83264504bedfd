"""Gives the cases their pytest markers, and learns what only pytest knows: which of the loaded
tests it selected, and which it skipped itself."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from sameloss.common.spec.scenario import Case
from sameloss.suite.results import Result
from sameloss.suite.run import labels


class Watcher:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.skips: list[Result] = []
        for marker, meaning in {**labels.MEANINGS, "ranks(count)": labels.RANKS}.items():
            session.config.addinivalue_line("markers", f"{marker}: {meaning}")
        session.config.pluginmanager.register(self)

    @classmethod
    def attach(cls) -> Watcher | None:
        """Find pytest's session on the stack. Only a plugin is given the session, and a checkout
        that is not installed has no plugin."""
        if kind := getattr(sys.modules.get("pytest"), "Session", None):  # noqa: TID251
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if isinstance(session := frame.f_locals.get("session"), kind):
                    return cls(session)
        return None

    def selected(self) -> dict[str, Case]:
        """Return the selected cases, by pytest's node id."""
        return {item.nodeid: case for item in self._session.items if (case := _case_of(item))}

    def pytest_itemcollected(self, item: Any) -> None:
        import pytest  # only pytest calls this

        if case := _case_of(item):
            for label in labels.labels_of(case):
                item.add_marker(label)
            item.add_marker(pytest.mark.ranks(count=labels.ranks_of(case)))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and (case := self.selected().get(report.nodeid)):
            reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "by pytest"
            self.skips.append(Result.of(case, "skip", message=reason))


def _case_of(item: Any) -> Case | None:
    cases = getattr(getattr(item, "cls", None), "cases", None)
    case = cases.get(item.name) if isinstance(cases, dict) else None
    return case if isinstance(case, Case) else None
