"""`sameloss doctor`"""

import argparse
import os
import subprocess
from collections import Counter

from sameloss.suite import catalogue
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.launch.installation import Findings
from sameloss.suite.report.results import Result
from sameloss.suite.runner import Runner


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_interpreters(parser)


def main(arguments: argparse.Namespace) -> int:
    with Runner(options.settings_from(arguments), FRAMEWORKS, None) as runner:
        environment, gpus = runner.environment(), visible_gpus()
        print(f"sameloss {environment['sameloss']}, Python {environment['python']}, ", end="")
        print(
            f"{environment['platform']}, {len(os.sched_getaffinity(0))} cores, {gpus} GPUs visible"
        )
        for name, installation in runner.installations.items():
            print(_describe(name, installation.python, installation.findings))
        plans: Counter[str] = Counter()
        for case in catalogue.all_cases():
            plan = runner.place(case)
            if isinstance(plan, Result):
                plans[f"will {plan.status}: {plan.message.splitlines()[0]}"] += 1
            else:
                plans[f"will run on {plan.device.upper()}"] += 1
        for outlook, count in sorted(plans.items()):
            print(f"{count:>4} cases {outlook}")
        found = [installation.findings for installation in runner.installations.values()]
    if any(findings.broken for findings in found):
        return 1
    return 0 if any(findings.version for findings in found) else 2


def _describe(name: str, python: str, findings: Findings) -> str:
    if not findings.version:
        return findings.missing or findings.broken
    device = "a CPU build, so it uses no GPU"
    if findings.gpu_build:
        device = f"{len(findings.gpus)} GPUs over NCCL" if findings.gpus else "sees no GPU"
    return (
        f"{name} {findings.version}: {device}; on CPU it uses {findings.cpu_transport} "
        f"(Python {findings.python}, {python})"
    )


def visible_gpus() -> int:
    """What the driver shows, whether or not a framework can use it."""
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], text=True, timeout=20, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, sum(each.strip() not in ("", "-1") for each in visible.split(",")))
