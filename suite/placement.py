"""Where a case runs, or why it cannot."""

from collections.abc import Mapping
from typing import NamedTuple

from sameloss.suite.backend import backend_for
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.pool import Pool, Task
from sameloss.suite.report.results import Result
from sameloss.suite.scenario import Case


class Placement(NamedTuple):
    device: str
    notes: tuple[str, ...] = ()


def place(
    case: Case, wanted: str, installations: Mapping[str, Installation], pool: Pool
) -> Placement | Result:
    found = [installations[name].findings for name in case.frameworks]
    if broken := next((each.broken for each in found if each.broken), None):
        return Result(case.id, "error", message=broken)
    if missing := next((each.missing for each in found if each.missing), None):
        return Result(case.id, "skip", message=missing)

    phases = case.scenario.phases
    counts = [(p.layout.world, len(pool.gpu_ids(p.framework)), p.framework) for p in phases]
    need, have, framework = max(counts, key=lambda count: count[0] - count[1])
    shortage = f"it needs {need} GPU{'s' * (need > 1)}, and {framework} sees {have}"
    device = "gpu" if need <= have else "cpu"
    if device == "cpu" and wanted == "gpu":
        return Result(case.id, "skip", message=shortage)
    for phase in phases:
        own = backend_for(phase.framework).obstacle(phase, device)
        if obstacle := own or pool.lacks_memory(Task(phase, device)):
            return Result(case.id, "skip", message=obstacle)
    passed_over = device == "cpu" and any(gpus for _, gpus, _ in counts)
    return Placement(device, (f"Ran on CPU: {shortage}.",) if passed_over else ())
