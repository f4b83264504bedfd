"""The results of a run, as `results.json` holds them. See docs/reports.md."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from sameloss.common.drafts import write_whole
from sameloss.common.recording.history import History
from sameloss.common.spec.scenario import Case

FORMAT = 1
NAME = "results.json"
MAX_SHARDS = 1000
LOG_LINES_GREEN, LOG_LINES_RED = 5, 200  # how much of each log a result has
BOTH = "both"  # as the framework of a case that needs two
GREEN = ("pass", "known", "fixed")
RED = ("fail", "error", "timeout", "crash")
STATUSES = (*GREEN, "skip", *RED)


def known_case(framework: str, workaround: str) -> str:
    """The id of the case that shows the bug which a workaround is for."""
    return f"{framework}_cases.test_known.TestKnown.test_{workaround}"


@dataclass(frozen=True)
class Curve:
    """The losses of one phase, and the steps after which it saved and loaded."""

    label: str
    steps: tuple[int, ...]
    losses: tuple[float, ...]
    saves: tuple[int, ...] = ()
    loads: tuple[int, ...] = ()
    role: str = ""  # its part in the case, such as "the uninterrupted run"

    @staticmethod
    def of(label: str, history: History, role: str = "") -> Curve:
        steps, losses = zip(*((step.number, step.loss) for step in history.steps), strict=True)
        loads = tuple(load.step for load in history.loads if load.tag)
        return Curve(label, steps, losses, tuple(history.saves), loads, role)


@dataclass(frozen=True)
class Gaps:
    """How far one comparison's losses are apart at each step. A bound of 0 means identical."""

    label: str
    steps: tuple[int, ...]
    gaps: tuple[float, ...]
    bounds: tuple[float, ...]


@dataclass(frozen=True)
class Difference:
    """The element of a value whose gap is largest relative to its bound. A gap that is not
    finite, with a bound of 0, says only that the value differs."""

    key: str
    step: int
    gap: float
    bound: float
    where: str = ""  # the rank that holds the element

    @property
    def ratio(self) -> float:
        if self.gap == 0:
            return 0.0
        return self.gap / self.bound if self.bound and math.isfinite(self.gap) else math.inf


@dataclass(frozen=True)
class Result:
    """The outcome of one case, with everything that the reports show about it."""

    id: str
    status: str
    seconds: float = 0.0
    message: str = ""
    lost: tuple[str, ...] = ()  # the kinds of state that were not restored
    device: str = ""
    transport: str = ""
    notes: tuple[str, ...] = ()
    closest: Difference | None = None  # the gap that is largest relative to its bound
    differences: tuple[Difference, ...] = ()
    curves: tuple[Curve, ...] = ()
    gaps: tuple[Gaps, ...] = ()
    logs: dict[str, str] = field(default_factory=dict)  # the end of each rank's output, by name
    folder: str = ""  # where its files were kept
    repeat: str = ""  # a command that runs it again
    workarounds: tuple[str, ...] = ()
    unproven: tuple[str, ...] = ()  # what a stand-in did for the framework, and so is not tested
    family: str = ""
    scenario: str = ""
    framework: str = ""  # or BOTH
    layouts: tuple[str, ...] = ()  # in the order in which its phases use them
    layers: tuple[Difference, ...] = ()  # of `check --against`: one step's places, in their order
    # For each workaround, the upstream address of the framework's bug.
    workaround_links: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(case: Case, status: str, **fields: Any) -> Result:
        framework = case.frameworks[0] if len(case.frameworks) == 1 else BOTH
        layouts = tuple(dict.fromkeys(str(phase.layout) for phase in case.scenario.phases))
        fields |= {"family": case.family, "scenario": case.scenario.name}
        return Result(case.id, status, framework=framework, layouts=layouts, **fields)

    @property
    def red(self) -> bool:
        return self.status in RED

    @property
    def explanation(self) -> str:
        """The message, with where to look and how to see it again."""
        extras = (("Logs:", self.folder), ("Repeat:", self.repeat if self.red else ""))
        lines = [f"{label:<14}{text}" for label, text in extras if text]
        # A known failure's note starts with the line of the message that has the figures.
        known = (
            [each.strip() for each in self.message.split("\n")] if self.status == "known" else []
        )
        notes = [
            next((note.removeprefix(f"{t} ") for t in known if note.startswith(f"{t} ")), note)
            for note in self.notes
        ]
        return "\n".join(filter(None, dict.fromkeys((self.message, *notes, *lines))))


@dataclass
class Run:
    """The results of one run, or of several that were merged."""

    environment: dict[str, str]
    results: list[Result] = field(default_factory=list)
    shard: tuple[int, int] | None = None  # (index, count), from --shard
    unfinished: list[str] = field(default_factory=list)  # the cases that have no result yet
    seconds: float = 0.0
    merged_shards: list[tuple[int, int]] = field(default_factory=list)  # one for each merged part
    selection: list[str] = field(default_factory=list)  # the ids of the cases of all shards
    work_seconds: float = 0.0  # the CPU time of the ranks' actions
    test_run: str = ""  # an id that the processes of one unittest or pytest run share

    @property
    def missing_shards(self) -> list[tuple[int, int]]:
        """The shards that a merged run lacks. Two selections may be split into the same number of
        shards, so each index is expected as many times as the most frequent one."""
        held = Counter(self.merged_shards)
        due = {count: times for (_, count), times in reversed(held.most_common())}
        return [
            (index, count)
            for count in sorted(due)
            for index in range(1, count + 1)
            if held[index, count] < due[count]
        ]

    @property
    def incomplete(self) -> bool:
        return bool(self.unfinished or self.missing_shards)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    @property
    def summary(self) -> str:
        counts = self.counts
        passed, failed = (sum(counts[status] for status in group) for group in (GREEN, RED))
        return f"{passed} passed, {failed} failed, {counts['skip']} skipped"

    @property
    def exit_status(self) -> int:
        if self.incomplete or any(result.red for result in self.results):
            return 1
        return 0 if any(result.status in GREEN for result in self.results) else 2

    def encoded(self) -> bytes:
        return json.dumps({"format": FORMAT, **as_json(self)}, indent=1).encode() + b"\n"

    def write(self, folder: Path) -> None:
        write_whole({folder / NAME: self.encoded()})


def as_json(value: Any) -> Any:
    """Convert a value for JSON, which has no NaN or infinity, so they are stored as null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return as_json(vars(value)) if is_dataclass(value) else value
