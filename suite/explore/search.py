"""Runs drawn scenarios until the time is up, and shrinks each failure that is new."""

import hashlib
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.common.spec.scenario import Case, Scenario
from sameloss.suite.explore.building import scenario_of
from sameloss.suite.explore.drawing import draws
from sameloss.suite.explore.features import Choices, describe
from sameloss.suite.explore.shrinking import explains, shrink, symptom
from sameloss.suite.explore.source import source_of
from sameloss.suite.launch.shortage import HEADING
from sameloss.suite.report import case_folders
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.text import one_line
from sameloss.suite.results import Result
from sameloss.suite.run.expectations import DRAWN
from sameloss.suite.run.runner import Runner

SHRINKING_SECONDS = 300  # how long shrinking may go on after the time is up
# Yields the cases that it needs, one at a time, and is sent each one's result.
Task = Generator[Case, Result, None]


@dataclass
class Finding:
    """A failure, and the others that look like it."""

    id: str
    symptom: tuple[str, ...]
    choices: Choices  # the smallest that are known to fail alike
    is_shrunk: bool = False
    file: Path | None = None
    others: list[str] = field(default_factory=list)


@dataclass
class Search:
    runner: Runner
    frameworks: list[str]
    seed: int
    out: Path
    report: Callable[[Result], None]  # called again when a result has more to say
    options: str = ""  # those that a repeat command needs
    findings: list[Finding] = field(default_factory=list)
    _give_up: float = float("inf")

    def run(self, goes_on: Callable[[int], bool]) -> None:
        """Draw scenarios while `goes_on(count)`, and then finish what has started."""
        drawn = enumerate(draws(self.seed, self.frameworks, self.build), 1)
        tasks: Iterator[Task] = (self._explore(*each) for each in drawn)
        width = self.runner.settings.jobs or 2 * len(os.sched_getaffinity(0))
        live: dict[str, tuple[Case, Task]] = {}

        def advance(task: Task, result: Result | None = None) -> None:
            with suppress(StopIteration):
                case = task.send(result) if result else next(task)
                self.runner.start(case)
                live[case.id] = case, task

        count = 0
        while True:
            while len(live) < width and (not count or goes_on(count)):
                count += 1
                advance(next(tasks))
            if not goes_on(count):
                self._give_up = min(self._give_up, time.monotonic() + SHRINKING_SECONDS)
            if not live:
                return
            for case in self.runner.ready([case for case, _ in live.values()]):
                is_a_try = "_try" in case.id
                advance(live.pop(case.id)[1], self.runner.result(case, keep=not is_a_try))

    def build(self, choices: Choices) -> Scenario | None:
        try:
            case = self.case("found", choices)
        except UsageError:
            return None
        if set(case.frameworks) <= set(self.frameworks):
            return None if isinstance(self.runner.place(case), Result) else case.scenario
        return None

    def case(self, name: str, choices: Choices) -> Case:
        return Case(f"{DRAWN}.{name}", scenario_of(name, choices), family=DRAWN)

    def _explore(self, number: int, choices: Choices) -> Task:
        name = f"seed_{self.seed}_{number:04}"
        result = yield self.case(name, choices)
        result = replace(result, notes=(describe(choices), *result.notes))
        self.report(result)
        if not result.red or HEADING in result.message:
            return
        finding = Finding(result.id, symptom(result), choices)
        if not (earlier := self._finding_like(finding)):
            self.findings.append(finding)
            failure = yield from self._shrink(finding, name, result)
            earlier = self._finding_like(finding)
        if earlier:
            self.findings[:] = [each for each in self.findings if each is not finding]
            earlier.others += [finding.id, *finding.others]
            case_folders.clear(self.out / result.id)
            finding, result = earlier, replace(result, folder="")
            note = f"It fails like {earlier.id}, whose files are kept."
        else:
            finding.file = self._write(finding.choices, failure)
            label = "The smallest that fails alike" if finding.is_shrunk else "Shrunk only to"
            note = f"{label}: {describe(finding.choices)}."
        repeat = command_line(["sameloss", "run", str(finding.file)]) + self.options
        self.report(replace(result, notes=(*result.notes, note), repeat=repeat))

    def _finding_like(self, finding: Finding) -> Finding | None:
        done = (each for each in self.findings if each.file and each.symptom == finding.symptom)
        return next((each for each in done if explains(each.choices, finding.choices)), None)

    def _shrink(
        self, finding: Finding, name: str, failure: Result
    ) -> Generator[Case, Result, Result]:
        """Make the finding smaller, and return the result of the smallest scenario that ran."""
        shrinking, alike = shrink(finding.choices, self.build), None
        for number in itertools.count(1):
            try:
                candidate = next(shrinking) if alike is None else shrinking.send(alike)
            except StopIteration as end:
                finding.choices, finding.is_shrunk = end.value, True
                break
            if time.monotonic() > self._give_up or self._finding_like(finding):
                break
            result = yield self.case(f"{name}_try{number}", candidate)
            if alike := result.red and symptom(result) == finding.symptom:
                finding.choices, failure = candidate, result
        return failure

    def _write(self, choices: Choices, failure: Result) -> Path:
        """The name comes from the scenario. A file that has it may be edited, so it stays."""
        scenario = scenario_of("found", choices)
        digest = hashlib.sha256(source_of(scenario, "").encode()).hexdigest()
        path = self.out / f"test_found_{digest[:8]}.py"
        with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(source_of(scenario, one_line(f"{failure.status}: {failure.message}")))
        return path
