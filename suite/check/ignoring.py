"""`--ignore`: the names that the user leaves out."""

import fnmatch
import re
from collections.abc import Sequence

BETWEEN = r"[./: ]"


class Ignoring:
    """A pattern matches a whole name, or a run of its parts between dots, slashes and spaces."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._expressions = {
            pattern: re.compile(
                rf"(^|{BETWEEN}){fnmatch.translate(pattern)[:-2]}($|{BETWEEN})"  # without its \Z
            )
            for pattern in patterns
        }
        self._names: dict[str, set[str]] = {pattern: set() for pattern in patterns}
        self._known: dict[str, bool] = {}

    def __call__(self, name: str) -> bool:
        if name not in self._known:
            matching = [p for p, expression in self._expressions.items() if expression.search(name)]
            for pattern in matching:
                self._names[pattern].add(name)
            self._known[name] = bool(matching)
        return self._known[name]

    def notes(self) -> list[str]:
        notes = []
        for pattern, names in self._names.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            what = f"left out {min(names)}{more}" if names else "matches no name"
            notes.append(f"--ignore {pattern} {what}.")
        return notes
