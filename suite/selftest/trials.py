"""A trial is one fault in one framework. This module lists the trials and judges their results."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import backend_for
from sameloss.suite.launch import shortage
from sameloss.suite.results import Result
from sameloss.suite.run.catalogue import all_cases
from sameloss.suite.run.runner import FAILED_SKIP
from sameloss.suite.scenarios import pipeline
from sameloss.suite.selftest.faults import KINDS, Fault

# A fault may hang its ranks. The timeout is a multiple of the clean case's time, plus a margin.
HANG_FACTOR, HANG_SECONDS = 4, 20.0


@dataclass(frozen=True)
class Trial:
    kind: str
    fault: Fault
    framework: str
    control: Case

    @property
    def id(self) -> str:
        return f"{self.framework}.{self.fault.name}"

    def planted(self, clean_seconds: float) -> Case:
        hangs = "timeout" in self.fault.statuses
        timeout = HANG_SECONDS + HANG_FACTOR * clean_seconds if hangs else None
        plant = self.fault.plant(self.framework)
        return Case(
            self.id, self.control.scenario, plant, f"sameloss selftest -k {self.id}", timeout
        )

    def upstream(self) -> Case:
        """Plant the fault in an upstream-style test: two stages, SGD, a reload into live
        objects."""
        scenario = pipeline.SCENARIOS[0].bound(self.framework)
        return Case(f"{self.id}.upstream", scenario, self.fault.plant(self.framework))

    def obstacle(self, control: Result) -> str | None:
        """Why the fault cannot be planted, given how its case went without it."""
        if control.status != "pass":
            skipped = control.status == "skip" or control.message.startswith(FAILED_SKIP)
            own = control.message.removeprefix(FAILED_SKIP)
            return own if skipped else "its control is not green"
        if self.fault.api and self.fault.api.cpu_only and control.device != "cpu":
            return "a device has a function of its own for that"
        return None

    def skipped(self, reason: str) -> Result:
        result = Result.of(self.planted(0), "skip", message=reason)
        return replace(result, family=self.kind, scenario=self.fault.name)

    def caught(self, result: Result) -> bool:
        if shortage.HEADING in result.message:
            return False
        return result.status in self.fault.statuses and bool(
            re.search(self.fault.message, result.message)
        )

    def named(self, result: Result) -> bool:
        return self.fault.lost is None or result.lost == self.fault.lost

    def judged(self, result: Result) -> Result:
        """Turn the case's result into the selftest's: it passes if the case failed as planned."""
        result = replace(result, family=self.kind, scenario=self.fault.name)
        if not self.caught(result):
            how = "Not caught." if result.status == "pass" else "It did not go as planted."
            return replace(result, status="fail", message=f"{how} {result.message}".strip())
        if not self.named(result):
            wanted = ", ".join(self.fault.lost or ["nothing"])
            return replace(
                result, status="fail", message=f"Should name {wanted}.\n{result.message}"
            )
        return replace(result, status="pass", folder="")


def trials(tier: str) -> Iterator[Trial]:
    cases = {case.id: case for case in all_cases()}
    for kind, faults in KINDS.items():
        for fault in faults[:1] if tier == "quick" else faults:
            for framework in fault.frameworks:
                sharding = backend_for(framework).full_sharding
                control = cases[fault.case.format(framework=framework, full_sharding=sharding)]
                yield Trial(kind, fault, framework, control)


def upstream_catches(result: Result) -> bool | None:
    """Whether `allclose` fails on the repeated losses. None if it did not get that far."""
    if result.status not in ("pass", "fail"):
        return None
    losses = result.curves[0].losses
    return not np.allclose(losses[-5:], losses[-10:-5])
