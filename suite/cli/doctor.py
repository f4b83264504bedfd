"""`sameloss doctor` says which cases will run on this machine, and why the others will not."""

import argparse
import os
from collections import Counter

from sameloss.common.spec.device import names_of
from sameloss.suite.backend import FRAMEWORK_OF, FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.cli.drivers import visible_gpus
from sameloss.suite.launch.installation import Installation
from sameloss.suite.report.text import count_of
from sameloss.suite.results import Result
from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    options.add_interpreters(parser)


def main(arguments: argparse.Namespace) -> int:
    with Runner(options.settings_from(arguments), FRAMEWORK_OF, None) as runner:
        environment, gpus = runner.environment(), visible_gpus()
        print(f"sameloss {environment['sameloss']}, Python {environment['python']}, ", end="")
        print(
            f"{environment['platform']}, {len(os.sched_getaffinity(0))} cores, {gpus} GPUs visible"
        )
        print(*dict.fromkeys(map(_describe, runner.installations.values())), sep="\n")
        outlooks: Counter[str] = Counter()
        cases = catalogue.all_cases()
        for case in cases:
            placement = runner.place(case)
            if isinstance(placement, Result):
                outlooks[f"will {placement.status}: {placement.message.splitlines()[0]}"] += 1
            else:
                outlooks[f"will run on {placement.device.upper()}"] += 1
        for outlook, count in sorted(outlooks.items()):
            print(f"{count:>4} cases {outlook}")
        if hint := runner.sharing_hint(cases):
            print(hint)
        found = [runner.installations[framework].findings for framework in FRAMEWORKS]
    if any(findings.broken for findings in found):
        return 1
    usable = any(each.version for each in found) and not any(each.outdated for each in found)
    return 0 if usable else 2


def _describe(installation: Installation) -> str:
    findings, devices = installation.findings, installation.devices
    if trouble := findings.missing or findings.broken or findings.outdated:
        return trouble
    if installation.package != installation.framework:
        return f"{installation.package} {findings.library_version} ({installation.python})"
    has = "sees no GPU" if findings.gpu_build else "a CPU build, so it uses no GPU"
    if devices:
        starts = "are forked" if findings.forks else "start ahead, as its import starts the driver"
        has = (
            f"{count_of(devices[0].kind, len(devices))} ({names_of(devices)}) over "
            f"{devices[0].collectives}, whose ranks {starts}"
        )
    return (
        f"{installation.framework} {findings.version}: {has}; on CPU it uses "
        f"{findings.cpu_transport} (Python {findings.python}, {installation.python})"
    )
